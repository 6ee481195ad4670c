"""Masks that select the leaves for weight decay."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxopt_lessons as jl
from tests.support import generate_tree, run_steps


@pytest.mark.contract
def test_a_mask_may_be_unhashable_and_return_arrays():
    @dataclasses.dataclass
    class AtLeast:
        ndim: int

        def __call__(self, params):
            return jax.tree.map(lambda leaf: jnp.array(leaf.ndim >= self.ndim), params)

    data = generate_tree(0), generate_tree(1, steps=2)
    with jax.numpy_dtype_promotion("standard"):
        expected, _ = run_steps(
            optax.adamw(0.1, weight_decay=1, mask={"bias": 0, "kernel": 1}), *data
        )
    actual, _ = run_steps(jl.adamw(0.1, weight_decay=1, mask=AtLeast(2)), *data)
    chex.assert_trees_all_close(actual, expected, atol=1e-5)


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("wrap", [lambda tx: tx, jl.packed])
def test_a_mask_made_from_an_nnx_model(wrap):
    model = nnx.Linear(2, 2, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    kernel, weights = np.array(model.kernel[...]), nnx.state(model, nnx.Param)
    tx = jl.adamw(0.5, weight_decay=1.0, mask=jax.tree.map(lambda x: x.ndim > 1, weights))
    nnx.Optimizer(model, wrap(tx), wrt=nnx.Param).update(model, optax.tree.zeros_like(weights))
    np.testing.assert_allclose(model.kernel[...], kernel / 2)
    assert model.bias[...].tolist() == [1, 1]
