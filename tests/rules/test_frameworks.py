"""Every rule and precision in real frameworks, against a reference loop that uses none of them.

Compiling takes nearly all the time, so weights of each dtype are leaves of one tree, and one jitted
step advances every case. Noise depends on a leaf's path, so the reference loop gets the same paths.
"""

import collections
import functools
from collections.abc import Callable

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import jaxopt_lessons as jl
from tests import support
from tests.checkpoint.round_trips import restore_with_flax, restore_with_orbax

pytestmark = pytest.mark.usefixtures("quick_compiles")

STEPS = 8
Case = collections.namedtuple("Case", "tx weights")


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(support.TYPICAL_RULES, id="typical"),
        pytest.param(support.OTHER_RULES, id="others", marks=pytest.mark.slow),
    ],
)
def cases(request):
    """Each rule with each state dtype, and weights in the dtypes of `PRECISIONS` for it."""
    weights = collections.defaultdict(dict)
    for name, (dtype, state_dtype) in support.PRECISIONS.items():
        weights[state_dtype][name] = support.generate_tree(0, dtype)["kernel"]
    # Weight decay shows whether a framework's params reach the rule.
    # Prodigy's first steps would by default be too small to detect.
    rules = support.RULES | {"prodigy": functools.partial(jl.prodigy, estim_lr0=1.0)}
    return {
        f"{name} {state_dtype}": Case(
            rules[name](0.02, weight_decay=0.1, state_dtype=state_dtype), tree
        )
        for name in request.param
        for state_dtype, tree in weights.items()
    }


def compute_loss(weights):
    """Its gradient, 2w, is exact in every dtype."""
    return sum(jnp.sum(w.astype("float32") ** 2) for w in jax.tree.leaves(weights))


def compute_norm(weights):
    return np.linalg.norm(support.flatten_to_float64(weights))


def repeat_step(step_fn, runs, step_count=STEPS):
    for _ in range(step_count):
        runs = step_fn(runs)
    return runs


@jax.jit
def apply_reference_step(cases, runs):
    return {
        name: support.apply_step(
            cases[name].tx, params, state, jax.tree.map(lambda w: 2 * w, params)
        )
        for name, (params, state) in runs.items()
    }


def init_reference_runs(cases, wrap=dict):
    return {name: (wrap(weights), tx.init(wrap(weights))) for name, (tx, weights) in cases.items()}


def run_reference_loop(cases, runs, steps=STEPS):
    # Restored arrays are committed to a device. Committing all saves a second compilation.
    runs = jax.device_put(runs, jax.devices()[0])
    return repeat_step(lambda runs: apply_reference_step(cases, runs), runs, steps)


def assert_follows_reference_loop(runs, cases, wrap=dict):
    """Compare (params, state) within float32 rounding, so half precision must agree bitwise."""
    for name, expected_run in run_reference_loop(cases, init_reference_runs(cases, wrap)).items():
        for actual, expected in zip(*map(jax.tree.leaves, (runs[name], expected_run)), strict=True):
            assert actual.dtype == expected.dtype, name
            np.testing.assert_allclose(
                support.flatten_to_float64(actual),
                support.flatten_to_float64(expected),
                1e-5,
                err_msg=name,
            )
        sizes = [
            list(map(compute_norm, jax.tree.leaves(w)))
            for w in (runs[name][0], cases[name].weights)
        ]
        assert np.less(*sizes).all(), f"{name} did not descend"


def test_flax_nnx(cases):
    runs = {}
    for name, (tx, weights) in cases.items():
        model = nnx.Dict({key: nnx.Param(w) for key, w in weights.items()})
        model.statistic = nnx.BatchStat(jnp.ones(2))
        runs[name] = model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step_fn(runs):
        for model, optimizer in runs.values():
            optimizer.update(model, nnx.grad(lambda model: compute_loss(nnx.state(model)))(model))

    for _ in range(STEPS):
        step_fn(runs)
    actual = {name: (nnx.state(m, nnx.Param), opt.opt_state) for name, (m, opt) in runs.items()}
    assert_follows_reference_loop(actual, cases)
    assert all(model.statistic[...].tolist() == [1, 1] for model, _ in runs.values())


def test_flax_train_state(cases):
    create = TrainState.create

    @jax.jit
    def step_fn(runs):
        return {
            name: s.apply_gradients(grads=jax.grad(compute_loss)(s.params))
            for name, s in runs.items()
        }

    runs = {name: create(apply_fn=compute_loss, params=w, tx=tx) for name, (tx, w) in cases.items()}
    actual = {name: (run.params, run.opt_state) for name, run in repeat_step(step_fn, runs).items()}
    assert_follows_reference_loop(actual, cases)


class Model(eqx.Module):
    weights: dict
    bias: None
    activation: Callable
    indices: jax.Array


def test_equinox_with_none_and_non_array_leaves(cases):
    def step_model(tx, model, state):
        grads = eqx.filter_grad(lambda model: compute_loss(model.weights))(model)
        updates, state = tx.update(grads, state, model)
        return eqx.apply_updates(model, updates), state

    runs = {}
    for name, (tx, weights) in cases.items():
        model = Model(weights, None, jax.nn.relu, jnp.arange(3))
        runs[name] = model, tx.init(eqx.filter(model, eqx.is_inexact_array))
    step_fn = eqx.filter_jit(
        lambda runs: {n: step_model(cases[n].tx, *run) for n, run in runs.items()}
    )
    runs = repeat_step(step_fn, runs)

    actual = {name: (model.weights, state) for name, (model, state) in runs.items()}
    assert_follows_reference_loop(actual, cases, wrap=collections.namedtuple("Bare", "weights"))
    for model, _ in runs.values():
        assert (model.bias, model.activation) == (None, jax.nn.relu)
        assert model.indices.tolist() == [0, 1, 2]


def test_optimistix(cases):
    def run_solver(tx, weights):
        solver = optimistix.OptaxMinimiser(tx, rtol=0, atol=0)
        end = optimistix.minimise(
            lambda y, _: compute_loss(y), solver, weights, max_steps=STEPS, throw=False
        )
        return end.value, end.state.opt_state

    with jax.numpy_dtype_promotion("standard"):  # its norm concatenates leaves of all dtypes
        actual = jax.jit(lambda cases: {name: run_solver(*case) for name, case in cases.items()})(
            cases
        )
    assert_follows_reference_loop(actual, cases)


@pytest.mark.parametrize("round_trip", [restore_with_orbax, restore_with_flax])
def test_a_restored_run_resumes_bit_for_bit(cases, round_trip, tmp_path):
    starts = init_reference_runs(cases)
    restored = round_trip(run_reference_loop(cases, starts, STEPS // 2), starts, tmp_path)
    resumed = run_reference_loop(cases, restored, STEPS // 2)
    chex.assert_trees_all_equal(resumed, run_reference_loop(cases, starts), strict=True)
