"""Adam: bias correction in float32, and lazy updates."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lessons as jl
from tests.support import apply_step, collect_updates, generate_tree, run_steps_jitted


@pytest.mark.contract
@pytest.mark.parametrize("b2", [0.999, 0.99999, 0.9999999])
def test_bias_correction_does_not_cancel_in_float32(b2):
    updates = collect_updates(jl.adam(1.0, b2=b2, eps=0.0), jnp.ones(10))
    np.testing.assert_allclose(updates, -1, rtol=4e-7)


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("factory", [jl.adam, jl.adamw])
def test_lazy_adam_updates_only_the_rows_with_a_gradient(factory):
    start, gradients = generate_tree(0), generate_tree(1, steps=6)
    lazy, dense = (factory(0.1, weight_decay=0.5, lazy=flag) for flag in (True, False))
    params, state = run_steps_jitted(lazy, start, gradients)
    chex.assert_trees_all_close(params, run_steps_jitted(dense, start, gradients)[0], rtol=1e-5)
    grads = {"bias": jnp.array([0.0, 1, 0]), "kernel": jnp.zeros((4, 3)).at[1, 2].set(1e-30)}
    actual, expected = (
        apply_step(lazy, params, state, grads),
        apply_step(dense, params, jl.convert_state(state, dense, params), grads),
    )
    trees = ((run[0], run[1].mu, run[1].nu) for run in (actual, expected, (params, state)))
    for new, updated, old in zip(*map(jax.tree.leaves, trees), strict=True):
        np.testing.assert_allclose(new[1], updated[1], rtol=1e-6)
        np.testing.assert_array_equal(np.delete(new, 1, 0), np.delete(old, 1, 0))
