"""Over random trees, shapes, dtypes and hyperparameters, finite input keeps the state finite."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import jaxopt_lessons as jl
from tests.support import (
    DISTINCT_RULES,
    collect_updates,
    every_rule_name,
    flatten_to_float64,
    mark_slow_rules,
)

DTYPES = ["float16", "bfloat16", "float32"]


def generate_extreme_values(seed, shape, dtype):
    """Finite numbers from the whole range of a dtype, including its limits and zero."""
    rng, info = np.random.default_rng(seed), jnp.finfo(dtype)
    spread = 2.0 ** rng.uniform(info.minexp - 2, info.maxexp - 1, shape)
    size = np.choose(rng.integers(4, size=shape), [spread, spread, float(info.max), 0])
    return np.asarray(size * rng.choice([-1, 1], shape)).astype(jnp.dtype(dtype))


leaves = st.builds(
    generate_extreme_values,
    st.integers(0, 99),
    arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
    st.sampled_from(DTYPES),
)
trees = st.recursive(
    leaves | st.none(),
    lambda inner: st.tuples(inner, inner) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=4,
)
state_dtypes = st.sampled_from([None, "bfloat16"])


@settings(max_examples=40)
@given(st.sampled_from(sorted(DISTINCT_RULES)), trees, state_dtypes)
def test_types_never_change_and_inputs_are_never_modified(name, params, state_dtype):
    tx = DISTINCT_RULES[name](0.1, state_dtype=state_dtype)
    state = jax.tree.map(np.array, tx.init(params))
    before = jax.tree.map(np.copy, (params, state))
    updates, new_state = tx.update(params, state, params)
    chex.assert_trees_all_equal((params, state), before)
    chex.assert_trees_all_equal_shapes_and_dtypes((updates, new_state), before)
    assert all(np.isfinite(flatten_to_float64(x)).all() for x in jax.tree.leaves(new_state))


@jax.jit
def compute_final_state(tx, params, gradients):
    return jax.lax.scan(
        lambda s, g: (tx.update(g, s, params)[1], None), tx.init(params), gradients
    )[0]


DECAYS = st.sampled_from([0.0, 0.9999999]) | st.floats(0, 0.999)
EPSILONS = st.sampled_from([0.0, 1e-30, 1e-8, 1.0])
HYPERPARAMETERS = {
    "momentum": {"momentum": st.floats(0, 1)},
    "adagrad": {"eps": EPSILONS, "initial_accumulator_value": EPSILONS},
    "rmsprop": {"decay": DECAYS, "eps": EPSILONS},
    "centered": {"decay": DECAYS, "eps": EPSILONS, "momentum": st.floats(0, 1)},
    "adadelta": {"rho": DECAYS, "eps": EPSILONS},
    "lion": {"b1": DECAYS, "b2": DECAYS},
    "adafactor": {"decay_rate": st.floats(0, 1), "eps": EPSILONS, "momentum": DECAYS},
    "lars": {"momentum": st.floats(0, 1), "eps": EPSILONS},
    "schedule_free_sgd": {"b1": st.floats(0.1, 1)},
    "schedule_free_adamw": {"b1": st.floats(0.1, 1), "b2": DECAYS, "eps": EPSILONS},
    "prodigy": {"betas": st.tuples(DECAYS, DECAYS), "eps": EPSILONS},
    "rprop": {"eta_minus": st.floats(0, 1), "eta_plus": st.floats(1, 10)},
    "muon": {"beta": DECAYS, "adam_b2": DECAYS, "eps": EPSILONS},
    "sgd": {},
    "textbook": {},
}


@every_rule_name
@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
@given(data=st.data())
def test_extreme_gradients_leave_the_state_finite(name, state_dtype, data):
    hyperparameters = HYPERPARAMETERS.get(name, {"b1": DECAYS, "b2": DECAYS, "eps": EPSILONS})
    hyperparameters = hyperparameters | {
        "learning_rate": st.floats(0, 10),
        "weight_decay": st.floats(1e-6, 10),
    }
    tx = DISTINCT_RULES[name](
        **data.draw(st.fixed_dictionaries(hyperparameters)), state_dtype=state_dtype
    )
    seed = data.draw(st.integers(0, 999))
    params = [generate_extreme_values(seed + 1, 32, dtype) for dtype in DTYPES]
    gradients = [generate_extreme_values(seed, (40, 32), dtype) for dtype in DTYPES]
    assert np.isfinite(flatten_to_float64(compute_final_state(tx, params, gradients))).all()


@pytest.mark.parametrize(
    "name", mark_slow_rules(["adagrad", "rmsprop", "adam", "amsgrad", "adamax", "nadam"])
)
@given(exponent=st.integers(-40, 55))
def test_without_eps_adaptive_steps_ignore_the_scale_of_gradients(name, exponent):
    options = {"initial_accumulator_value": 0.0} if name == "adagrad" else {}
    tx, gradients = jl.OPTIMIZERS[name](1.0, eps=0.0, **options), jnp.array([1.0, -2.0, 0.5, 3.0])
    scaled = collect_updates(tx, gradients * 2.0**exponent)
    np.testing.assert_allclose(scaled, collect_updates(tx, gradients), rtol=1e-5)
