"""Prodigy: against optax, and its estimate of the learning rate."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
import pytest

import jaxopt_lessons as jl
from tests.support import (
    apply_step,
    compute_relative_distance,
    flatten_to_float64,
    generate_normal,
    generate_tree,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")


def minimize_quadratic(tx, start, steps):
    """Minimize |θ|² / 2."""
    start = start, tx.init(start)
    return jax.lax.fori_loop(0, steps, lambda _, carry: apply_step(tx, *carry, carry[0]), start)


@pytest.mark.parametrize(
    "options",
    [{}, {"weight_decay": 0.1, "safeguard_warmup": True, "beta3": 0.9, "estim_lr_coef": 0.5}],
)
def test_prodigy_follows_optax_while_its_estimate_grows(options):
    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
        start = generate_tree(0, "float64")
        actual, expected = (
            minimize_quadratic(x.prodigy(**options), start, 60) for x in (jl, optax.contrib)
        )
        assert compute_relative_distance(actual[0], expected[0], start) < 1e-10
        assert float(actual[1].estim_lr) > 50 * 1e-6


def test_prodigy_without_bias_correction_is_optax_with_it_divided_out():
    def cancel_bias_correction(count):
        return (1 - 0.9 ** (count + 1)) / (1 - 0.999 ** (count + 1)) ** 0.5

    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
        start, pair = (
            generate_normal(0, 5),
            (jl.prodigy(bias_correction=False), optax.contrib.prodigy(cancel_bias_correction)),
        )
        assert (
            compute_relative_distance(*(minimize_quadratic(tx, start, 60)[0] for tx in pair), start)
            < 1e-10
        )


@pytest.mark.contract
@pytest.mark.parametrize("first", ["zero gradient", "warm-up"])
def test_prodigy_converges_after_a_first_step_without_progress(first):
    tx = jl.prodigy(optax.linear_schedule(0.0, 1.0, 5) if first == "warm-up" else 1.0)
    start = jnp.array([3.0, -4.0])
    params, state = apply_step(tx, start, tx.init(start), start * float(first == "warm-up"))
    assert (params.tolist(), state.estim_lr) == ([3, -4], np.float32(1e-6))
    end, _ = jax.lax.fori_loop(0, 300, lambda _, c: apply_step(tx, *c, c[0]), (params, state))
    assert np.abs(end).max() < 1e-3


@pytest.mark.contract
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_prodigy_estimates_its_learning_rate_on_half_precision_weights(dtype):
    # At a constant learning rate the weights oscillate, so compare the means of eight runs.
    def run_ensemble(dtype):
        starts = jnp.asarray(generate_normal(0, 8, 1024), dtype)
        return jax.vmap(lambda start: minimize_quadratic(jl.prodigy(), start, 500))(starts)

    (ends, state), (float32_ends, _) = run_ensemble(dtype), run_ensemble("float32")
    assert (
        np.mean(flatten_to_float64(ends) ** 2)
        < 2 * np.mean(flatten_to_float64(float32_ends) ** 2)
        < 2e-4
    )
    assert (state.estim_lr > 1e-2).all()


@pytest.mark.contract
def test_prodigy_accepts_donated_params_with_an_initial_state():
    tx, params = jl.prodigy(), jnp.ones(3)
    _, state = jax.jit(apply_step, donate_argnums=(1, 2))(tx, params, tx.init(params), jnp.ones(3))
    assert state.params0.tolist() == [1, 1, 1]
