"""Stochastic rounding of half-precision weights is unbiased, so small steps are not lost."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_lessons as jl
from tests.support import apply_step, flatten_to_float64, half_dtypes


@half_dtypes
@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("grad_dtype", [None, "float32"])
def test_half_precision_weights_keep_small_steps(dtype, jitted, grad_dtype):
    tx, params = jl.sgd(1e-3), jnp.ones(4096, dtype)
    state, grads = tx.init(params), jnp.ones(4096, grad_dtype or dtype)
    step_fn = jax.jit(apply_step) if jitted else apply_step
    with jax.numpy_dtype_promotion("standard"):  # `apply_updates` adds float32 to the weights
        for _ in range(100):
            params, state = step_fn(tx, params, state, grads)
    assert params.dtype == dtype
    assert flatten_to_float64(params).mean() == pytest.approx(0.9, abs=0.002)


@half_dtypes
def test_weights_at_the_limits_of_the_dtype_are_unchanged(dtype):
    tx, params = jl.sgd(10.0), jnp.tile(jnp.array([-np.inf, jnp.finfo(dtype).max], dtype), 64)
    end, _ = apply_step(tx, params, tx.init(params), -jnp.ones_like(params))
    np.testing.assert_array_equal(flatten_to_float64(end), flatten_to_float64(params))


def test_stochastic_rounding_can_be_disabled():
    tx, params = jl.sgd(1e-3, stochastic_rounding=False), jnp.ones(64, "bfloat16")
    updates, _ = tx.update(params, tx.init(params))
    assert (updates == jnp.bfloat16(-1e-3)).all()


@half_dtypes
@given(start=st.floats(-100, 100), exponent=st.floats(-7, 1), sign=st.sampled_from([-1, 1]))
def test_rounding_is_unbiased_and_adjacent_to_the_target(dtype, start, exponent, sign):
    tx, params = jl.sgd(10**exponent), jnp.full(2**16, start, dtype)
    ends = flatten_to_float64(
        apply_step(tx, params, tx.init(params), jnp.full_like(params, sign))[0]
    )
    target = float(params[0]) - sign * 10**exponent
    info = jnp.finfo(dtype)
    spacing = float(info.eps) * max(abs(target), 10**exponent, float(info.smallest_normal))
    assert np.abs(ends - target).max() <= 1.5 * spacing
    # An update that is larger than the weight is itself rounded to the nearest.
    assert abs(ends.mean() - target) <= (0.01 if 10**exponent < abs(target) / 2 else 0.5) * spacing
