"""`weight_ema`: the exponential moving average of the weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxopt_lessons as jl
from tests.support import flatten_to_float64, half_dtypes, run_steps
from tests.transforms.recipes import assert_close, generate_run, run_unit_gradients

pytestmark = [pytest.mark.contract, pytest.mark.usefixtures("quick_compiles")]


@settings(max_examples=10)
@given(st.floats(0, 0.999), st.integers(0, 99))
def test_the_average_matches_its_closed_form(decay, seed):
    gradients = np.random.default_rng(seed).normal(size=(20, 3)).astype("float32")
    weights = -gradients.cumsum(0)
    coefficients = (1 - decay) * decay ** np.arange(19.0, -1, -1)
    coefficients[0] = decay**19  # the weights after the first update initialize it
    tx = jl.chain(jl.sgd(1.0), jl.weight_ema(decay))
    params, state = jax.jit(run_steps)(tx, jnp.zeros(3), gradients)
    np.testing.assert_allclose(jl.eval_params(state, params), coefficients @ weights, atol=1e-5)


def test_the_average_is_found_in_wrappers_and_frozen_leaves_have_none():
    averaged = jl.chain(jl.sgd(1.0), jl.weight_ema(lambda count: count / (count + 1.0)))
    groups = optax.partition({0: optax.set_to_zero(), 1: averaged}, {"bias": 0, "kernel": 1})
    (start, gradients), mean = generate_run(), {}
    for name in start:
        mean[name] = (start[name] - gradients[name].cumsum(0)).mean(0)
    params, state = run_steps(jl.apply_if_finite(groups, 1), start, gradients)
    assert_close(jl.eval_params(state, params), mean | {"bias": start["bias"]})
    params, state = run_steps(jl.packed(averaged), start, gradients)
    assert_close(jl.eval_params(state, params), mean)


@pytest.mark.usefixtures("standard_promotion")
@half_dtypes
def test_the_average_of_half_precision_weights_does_not_stall(dtype):
    params, state = run_unit_gradients(
        jl.chain(jl.sgd(1e-4), jl.weight_ema(0.999)), dtype, steps=3000
    )
    average = jl.eval_params(state, params)
    assert average.dtype == dtype
    assert flatten_to_float64(average).mean() == pytest.approx(0.795, abs=0.002)
