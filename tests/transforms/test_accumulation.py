"""Gradient accumulation with `MultiSteps`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lessons as jl
from tests.support import INT8_ADAM, apply_step, half_dtypes, run_steps
from tests.transforms.recipes import measure_displacement

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_the_accumulator_cannot_be_quantized():
    with pytest.raises(ValueError, match="accumulator_dtype must be one of"):
        jl.MultiSteps(INT8_ADAM, 2, accumulator_dtype="int8")


@pytest.mark.contract
@pytest.mark.parametrize("step_fn", [apply_step, jax.jit(apply_step)])
def test_the_inner_transform_runs_only_on_the_last_micro_step(step_fn):
    recorded = []

    def record_updates(updates, params):
        jax.debug.callback(lambda x: recorded.append(x.item()), updates, ordered=True)
        return updates

    tx = jl.MultiSteps(
        optax.stateless(record_updates), lambda update_count: 2 + update_count, use_grad_mean=False
    )
    carry = jnp.zeros((), "bfloat16"), tx.init(jnp.zeros((), "bfloat16"))
    for gradient in (256, 1, 256, 1, 1, 9):  # bfloat16 cannot represent 257
        carry = step_fn(tx, *carry, jnp.bfloat16(gradient))
    jax.effects_barrier()
    assert recorded == [257, 258]


@pytest.mark.contract
@pytest.mark.usefixtures("standard_promotion")
@half_dtypes
@pytest.mark.parametrize("inner", [optax.adam(4e-4), jl.adam(4e-4), optax.sgd(4e-4)])
def test_any_accumulated_transform_keeps_small_steps(inner, dtype):
    assert measure_displacement(jl.MultiSteps(inner, 4), dtype) == pytest.approx(0.04, rel=0.02)


@pytest.mark.contract
@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("nonfinite", [np.nan, np.inf])
@pytest.mark.parametrize("library", [jl, optax])
def test_one_nonfinite_micro_step_skips_one_update(library, nonfinite):
    tx = jl.MultiSteps(library.apply_if_finite(jl.sgd(1.0), 5), 2)
    end, _ = run_steps(tx, jnp.zeros(()), jnp.array([1, 3, nonfinite, 9, 5, 7]))
    assert end == -(2 + 6)
