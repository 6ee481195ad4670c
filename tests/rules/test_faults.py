"""Zero, non-finite, complex and half-precision inputs give the correct result for every rule."""

import dataclasses
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lessons as jl
from tests.support import (
    DISTINCT_RULES,
    FIRST_UPDATE_IS_ZERO,
    PRECISIONS,
    REAL_ONLY,
    RULES,
    apply_step,
    collect_updates,
    compute_first_update,
    every_rule,
    flatten_to_float64,
    generate_normal,
    mark_slow_rules,
    repeat_gradient,
)

pytestmark = pytest.mark.contract

HALF_PRECISION_RULES = [
    *("adafactor", "lamb", "lars", "schedule_free_sgd", "schedule_free_adamw", "prodigy"),
    *("ademamix", "adan", "rprop", "lazy"),
]


@pytest.mark.parametrize("name", mark_slow_rules(sorted(REAL_ONLY)))
def test_a_real_only_rule_rejects_a_complex_leaf_at_init(name):
    with pytest.raises(TypeError, match=r"'layer\.phase' is complex64"):
        DISTINCT_RULES[name](0.1).init({"layer": {"phase": jnp.ones((2, 2), complex)}})


@pytest.mark.parametrize(
    "name", mark_slow_rules([name for name in DISTINCT_RULES if name not in REAL_ONLY])
)
def test_rotating_complex_gradients_rotates_the_updates(name):
    rule = DISTINCT_RULES[name]
    real, phase = jnp.array([[2.0, -0.5], [1.0, 3.0], [-4.0, 0.25]]), np.exp(0.7j)
    rotated = collect_updates(rule(0.1), jnp.asarray(np.asarray(real) * phase))
    np.testing.assert_allclose(
        rotated, np.asarray(collect_updates(rule(0.1), real)) * phase, rtol=1e-4
    )


@every_rule
def test_zero_gradients_give_zero_updates_and_nonfinite_ones_propagate(rule):
    grads = jnp.array([[0.0, 1.0, np.nan, np.inf]])
    if rule in [DISTINCT_RULES[name] for name in FIRST_UPDATE_IS_ZERO]:
        grads = jnp.concatenate([jnp.zeros_like(grads), grads])
    for state_dtype in (None, "bfloat16"):
        tree = {dtype: grads.astype(dtype) for dtype, _ in PRECISIONS.values()}
        for update in collect_updates(rule(0.01, state_dtype=state_dtype), tree).values():
            zero, ordinary, from_nan, from_inf = flatten_to_float64(update[-1])
            assert zero == 0 > ordinary
            assert np.isnan(from_nan)
            assert not np.isfinite(from_inf)


@pytest.mark.parametrize(
    "name", mark_slow_rules(["adagrad", "rmsprop", "adadelta", "adam", "adamax", "radam"])
)
def test_zero_over_zero_is_zero_even_without_eps(name):
    options = {"initial_accumulator_value": 0.0} if name == "adagrad" else {}
    assert not collect_updates(jl.OPTIMIZERS[name](0.1, eps=0.0, **options), jnp.zeros(10)).any()


@every_rule
def test_integer_and_frozen_leaves_are_unchanged(rule):
    tx = rule(0.1, weight_decay=0.5)
    params = {"ids": jnp.array([100, 2**24 + 1]), "frozen": jnp.ones(2), "live": jnp.ones(2)}
    grads = jax.grad(lambda p: p["live"].sum() + p["frozen"].sum(), allow_int=True)(params)
    before, state_before = apply_step(tx, params, tx.init(params), grads)
    after, state = apply_step(tx, before, state_before, grads | {"frozen": None})
    assert after["ids"].tolist() == [100, 2**24 + 1]
    assert (after["live"] < before["live"]).all()
    for old, new in zip((before, *state_before), (after, *state), strict=True):
        if isinstance(old, dict):
            chex.assert_trees_all_equal(old | {"live": 0}, new | {"live": 0}, strict=False)


@every_rule
@pytest.mark.parametrize("x64", [False, True])
def test_state_keeps_its_type_for_any_param_and_gradient_dtypes(rule, x64):
    def get_types(tree):
        return jax.tree.map(lambda x: (x.shape, x.dtype, x.weak_type), tree)

    dtypes = ["float16", "bfloat16", "float32", *x64 * ["float64"]]
    with jax.enable_x64(x64):
        params = [1.0, *(jnp.ones(2, dtype) for dtype in dtypes for _ in dtypes)]
        grads = [1.0, *(jnp.ones(2, dtype) for _ in dtypes for dtype in dtypes)]
        tx = rule(optax.linear_schedule(0.1, 0.0, 10))
        state = jax.eval_shape(tx.init, params)
        updates, new_state = jax.eval_shape(tx.update, grads, state, params)
    assert get_types(new_state) == get_types(state)
    for update, grad, param in list(zip(updates, grads, params, strict=True))[1:]:
        assert update.dtype == max(grad.dtype, param.dtype, key=lambda dtype: dtype.itemsize)
    assert all(x.dtype.itemsize >= 4 for x in jax.tree.leaves(state))


@every_rule
def test_python_scalars_with_jit_disabled(rule):
    tx = rule(0.1)
    expected = apply_step(tx, 1.0, tx.init(1.0), 0.5)[0]
    with jax.disable_jit():
        np.testing.assert_allclose(apply_step(tx, 1.0, tx.init(1.0), 0.5)[0], expected, rtol=1e-6)


@pytest.mark.parametrize("name", mark_slow_rules(jl.OPTIMIZERS))
def test_a_rule_and_its_factory_have_the_same_defaults(name):
    (configured,) = jax.tree.leaves(
        jl.OPTIMIZERS[name](0.1).init, lambda x: isinstance(x, jl.Rule)
    )[:1]
    (default,) = jax.tree.leaves(
        jl.from_rule(type(configured)(0.1)).init, lambda x: isinstance(x, jl.Rule)
    )
    assert default == (
        dataclasses.replace(configured, fallback_rule=None) if name == "muon" else configured
    )


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("name", HALF_PRECISION_RULES)
def test_half_precision_updates_match_float32(name):
    """Weights and gradients that are exact in float16, but whose sum of squares overflows it."""
    tx = RULES[name](10.0 if name in ("lars", "prodigy") else 0.01, stochastic_rounding=False)
    weights = np.sign(generate_normal(0, 256, 512))
    for size in (2.0**-13, 3.0):
        params = [jnp.asarray(weights, dtype) for dtype in ("float32", "bfloat16", "float16")]
        expected, *half_precision_updates = compute_first_update(
            tx, params, [size * x for x in params]
        )
        assert (flatten_to_float64(expected) * flatten_to_float64(weights) < 0).all()
        for update in half_precision_updates:
            np.testing.assert_allclose(
                flatten_to_float64(update), flatten_to_float64(expected), rtol=2**-8, atol=2**-25
            )


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("name", HALF_PRECISION_RULES)
def test_zero_gradients_leave_weights_of_any_dtype_and_rank_unchanged(name):
    shapes = itertools.cycle([(), (5,), (128, 128), (2, 3, 2, 2)])
    dtypes = ["float32", "float16", "bfloat16", "bfloat16"]
    params = [jnp.asarray(generate_normal(0, *next(shapes)), dtype) for dtype in dtypes]
    with jax.numpy_dtype_promotion("standard"):  # `apply_updates` adds float32 to the weights
        end, state = repeat_gradient(
            RULES[name](0.1), params, [jnp.zeros(x.shape) for x in params], 1000
        )
    chex.assert_trees_all_equal(end, params)
    assert np.isfinite(flatten_to_float64(state)).all()
