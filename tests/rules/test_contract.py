"""What every rule in `tests.support.RULES` must do under JAX's transforms and optax's wrappers."""

import copy
import functools
import inspect
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.support import (
    FIRST_UPDATE_IS_ZERO,
    MATRIX_RULES,
    OTHER_SLOTS,
    RULES,
    apply_step,
    flatten_to_float64,
    generate_tree,
    mark_slow_rules,
    run_steps,
)

pytestmark = [pytest.mark.contract, pytest.mark.usefixtures("quick_compiles")]

LEARNING_RATE, STEPS = 0.01, 8
START, GRADIENTS = generate_tree(0), generate_tree(1, steps=STEPS)


@pytest.fixture(params=mark_slow_rules(RULES), scope="module")
def rule(request):
    return RULES[request.param]


@pytest.fixture(scope="module")
def expected(rule):
    """The final params of un-jitted calls in a Python loop."""
    return run_python_loop(functools.partial(apply_step, rule(LEARNING_RATE)), rule(LEARNING_RATE))[
        0
    ]


def run_python_loop(step_fn, tx):
    params = jax.tree.map(jnp.copy, START)
    state = tx.init(params)
    for k in range(STEPS):
        params, state = step_fn(params, state, {name: x[k] for name, x in GRADIENTS.items()})
    return params, state


def assert_same_displacement(params, expected):
    np.testing.assert_allclose(
        flatten_to_float64(params) - flatten_to_float64(START),
        flatten_to_float64(expected) - flatten_to_float64(START),
        atol=1e-6,
    )


def test_a_rule_is_an_optax_transform_that_descends(rule):
    tx = rule(LEARNING_RATE)
    updates, state = tx.update(START, tx.init(START), params=START, value=1.0)
    if rule in [RULES[name] for name in FIRST_UPDATE_IS_ZERO]:
        updates, _ = tx.update(START, state, START)
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    inner_products = flatten_to_float64(updates) * flatten_to_float64(START)
    assert inner_products.sum() < 0
    assert (inner_products < 0).all() or rule in [RULES[name] for name in MATRIX_RULES]


def test_a_transform_is_hashable_picklable_and_equal_by_value(rule):
    tx = rule(LEARNING_RATE)
    assert (
        tx
        == rule(LEARNING_RATE)
        == pickle.loads(pickle.dumps(tx))
        == copy.deepcopy(tx)
        != rule(0.5)
    )
    assert len({tx, rule(LEARNING_RATE), rule(0.5)}) == 2
    state = tx.init(START)
    chex.assert_trees_all_equal(pickle.loads(pickle.dumps(state)), state)


def test_a_transform_passed_to_jit_with_donated_buffers_is_traced_once(rule, expected):
    traces = []

    @functools.partial(jax.jit, donate_argnums=(1, 2))
    def count_and_step(*arguments):
        traces.append(1)
        return apply_step(*arguments)

    for learning_rate in (1, np.float32(0.5), LEARNING_RATE):
        params, _ = run_python_loop(
            functools.partial(count_and_step, rule(learning_rate)), rule(learning_rate)
        )
    assert len(traces) == 1
    assert_same_displacement(params, expected)


def test_scan_and_vmap_over_the_learning_rate(rule, expected):
    ends = jax.vmap(lambda learning_rate: run_steps(rule(learning_rate), START, GRADIENTS)[0])(
        jnp.array([LEARNING_RATE, 0.0])
    )
    assert_same_displacement({name: x[0] for name, x in ends.items()}, expected)
    assert_same_displacement({name: x[1] for name, x in ends.items()}, START)


def test_the_wrappers_of_optax(rule, expected):
    tx, labels = rule(LEARNING_RATE), {"bias": 0, "kernel": 1}
    repeated_gradients = jax.tree.map(lambda x: jnp.repeat(x, 2, axis=0), GRADIENTS)
    with_nans = jax.tree.map(lambda x: x.at[::2].set(jnp.nan), repeated_gradients)
    # Integers that determine shapes cannot be traced, here or in optax.
    static = [p.name for p in inspect.signature(rule).parameters.values() if p.annotation is int]
    injected = optax.inject_hyperparams(rule, static_args=static)
    wrapped = {
        "chain": (optax.chain(optax.clip_by_global_norm(1e9), tx), GRADIENTS),
        "inject": (injected(learning_rate=lambda count: LEARNING_RATE), GRADIENTS),
        "partition": (optax.partition({0: tx, 1: tx, 2: tx}, labels), GRADIENTS),
        "MultiSteps": (optax.MultiSteps(tx, 2), repeated_gradients),
        "apply_if_finite": (optax.apply_if_finite(tx, 5), with_nans),
    }
    with jax.numpy_dtype_promotion("standard"):  # the wrappers need it
        ends = jax.jit(lambda: {k: run_steps(w, START, g)[0] for k, (w, g) in wrapped.items()})()
    for end in ends.values():
        assert_same_displacement(end, expected)


def test_the_tree_tools_of_optax_find_the_state(rule):
    tx = rule(LEARNING_RATE)
    state = optax.tree.set(tx.init(START), count=7)
    assert optax.tree.get(state, "count") == 7
    if rule in [RULES[name] for name in OTHER_SLOTS]:
        marked = optax.tree.map_params(tx, lambda leaf: "found", state)
        assert set(jax.tree.leaves(marked._replace(count=None))) == {"found"}
        return
    marked = optax.tree.map_params(tx, lambda leaf, param: param.shape, state, START)
    for name, field in state._asdict().items():
        if isinstance(field, dict):
            assert getattr(marked, name) == {"bias": (3,), "kernel": (4, 3)}


@pytest.mark.parametrize("tree", [{}, None, {"frozen": None, "empty": ()}])
def test_a_tree_with_no_leaves(rule, tree):
    tx = rule(LEARNING_RATE)
    updates, state = tx.update(tree, tx.init(tree), tree)
    assert (updates, state.count) == (tree, 1)
