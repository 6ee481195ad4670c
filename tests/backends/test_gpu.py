"""The GPU backend on a card. `test_agreement.py` has more tests with the `gpu` marker."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lessons as jl
from tests.support import apply_step, flatten_to_float64, run_steps

pytestmark = pytest.mark.gpu

CLIPPED_INT8 = jl.chain(jl.clip_by_global_norm(1.0), jl.adamw(1e-3, state_dtype="int8"))


@pytest.fixture(autouse=True)
def _use_card():
    with jax.default_device(jax.devices("gpu")[0]):
        yield


@pytest.mark.parametrize(
    "tx",
    [jl.apply_if_finite(CLIPPED_INT8, 5), jl.lamb(1e-3), jl.adafactor(1e-3), jl.prodigy()],
    ids=["recipe", "lamb", "adafactor", "prodigy"],
)
def test_a_default_step_has_no_branch_and_no_temporary(tx):
    params = [jax.ShapeDtypeStruct(x, "bfloat16") for x in 2 * [(8192, 2048), (2048,)]]
    step = jax.jit(functools.partial(apply_step, tx), donate_argnums=(0, 1))
    compiled = step.lower(params, jax.eval_shape(tx.init, params), params).compile()
    assert " conditional(" not in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.5 * 2 * 8192 * 2048


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_small_steps_are_kept_on_average(dtype):
    tx = jl.chain(jl.clip_by_global_norm(1.0), jl.adam(1e-4, state_dtype="int8"))
    params, _ = jax.jit(run_steps)(tx, jnp.ones(8192, dtype), jnp.ones((400, 8192), dtype))
    assert 1 - flatten_to_float64(params).mean() == pytest.approx(400 * 1e-4, rel=0.02)


@pytest.mark.parametrize("nonfinite", [np.nan, np.inf])
def test_a_nonfinite_gradient_is_skipped_or_visible(nonfinite):
    tx, params = jl.apply_if_finite(CLIPPED_INT8, 1), jnp.ones((256, 256), "bfloat16")
    step, grads = jax.jit(apply_step), params.at[100, 7].set(nonfinite)
    params, state = step(tx, params, tx.init(params), params)
    new_params, new_state = step(tx, params, state, grads)
    chex.assert_trees_all_equal((new_params, new_state.inner_state), (params, state.inner_state))
    assert np.isnan(flatten_to_float64(step(tx, params, new_state, grads)[0])).all()


def test_state_from_a_cpu_continues_on_the_card():
    gradients = np.random.default_rng(0).normal(size=(4, 128, 128)).astype("float32")
    with jax.default_device(jax.devices("cpu")[0]):
        params, state = jax.device_get(run_steps(CLIPPED_INT8, gradients[0], gradients))
        expected, _ = run_steps(CLIPPED_INT8, params, gradients, state)
    actual, _ = run_steps(CLIPPED_INT8, params, gradients, state)
    assert actual.device.platform == "gpu"
    assert np.mean(np.abs(np.asarray(actual) - np.asarray(expected)) < 1e-6) > 0.99
