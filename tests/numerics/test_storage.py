"""The dtypes in which slots are stored, and the accuracy of bfloat16 state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lessons as jl
from tests.support import (
    DISTINCT_RULES,
    EXACT_SLOTS,
    RULES,
    apply_step,
    every_rule_name,
    get_rule_marks,
)


@every_rule_name
def test_bfloat16_state_follows_float64_through_a_hundredfold_drop(name):
    @jax.jit
    def compute_mean_updates(tx, params):
        def body(state, k):
            noise = jax.random.normal(jax.random.key(k), params.shape, "float32")
            grads = jnp.where(k < 3000, 1, 0.01) * (1 + noise)
            updates, state = tx.update(grads.astype(params.dtype), state, params)
            return state, updates.mean()

        return jax.lax.scan(body, tx.init(params), jnp.arange(10_000))[1].reshape(20, -1).mean(1)

    rule = DISTINCT_RULES[name]
    tx, params = rule(1e-3, state_dtype="bfloat16"), jnp.zeros(512)
    actual = compute_mean_updates(tx, params)
    with jax.enable_x64():
        expected = compute_mean_updates(rule(1e-3), params.astype("float64"))
    np.testing.assert_allclose(actual, expected, rtol=0.05)
    float32_slots = [
        x for x in jax.tree.leaves(tx.init(params)) if x.ndim and x.dtype != "bfloat16"
    ]
    assert len(float32_slots) == (name in EXACT_SLOTS)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("name", "keyword", "slot"),
    [
        *(
            pytest.param(name, "mu_dtype", "mu", marks=get_rule_marks(name))
            for name in ("adam", "adamw", "nadamw", "amsgrad", "lion")
        ),
        ("momentum", "accumulator_dtype", "trace"),
    ],
)
def test_the_dtype_keywords_of_optax_apply_to_one_slot(name, keyword, slot, dtype):
    rule, params = RULES[name], jnp.ones(3)
    tx = rule(0.1, **{keyword: jnp.dtype(dtype).type})
    end, state = apply_step(tx, params, tx.init(params), params)
    dtypes = {field: x.dtype for field, x in state._asdict().items() if field != "count"}
    assert dtypes == dict.fromkeys(dtypes, "float32") | {slot: dtype}
    assert rule(0.1, **{keyword: None}) == rule(0.1)
    np.testing.assert_allclose(
        end, apply_step(rule(0.1), params, rule(0.1).init(params), params)[0], 2e-3
    )


def test_complex_state_is_at_least_complex64():
    state = jl.adam(0.1, state_dtype="bfloat16").init(jnp.ones(2, "complex64"))
    assert (state.mu.dtype, state.nu.dtype) == ("complex64", "bfloat16")
