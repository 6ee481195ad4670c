"""Every transform under JAX's transformations, on meshes, in frameworks and in checkpoints."""

import functools
import pickle

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import jaxopt_lessons as jl
from tests.checkpoint.round_trips import restore_with_flax, restore_with_orbax
from tests.support import apply_step, run_steps
from tests.transforms.recipes import LEARNING_RATE, RECIPES, assert_close, generate_run

pytestmark = [pytest.mark.contract, pytest.mark.usefixtures("quick_compiles")]


@pytest.fixture(
    params=[
        pytest.param(x, marks=() if x in ("clip", "all") else pytest.mark.slow) for x in RECIPES
    ],
    scope="module",
)
def recipe(request):
    return functools.partial(RECIPES[request.param], jl)


def run_python_loop(step_fn, tx, params, gradients, state=None):
    params = jax.tree.map(jnp.copy, params)
    state = tx.init(params) if state is None else state
    for k in range(len(gradients["bias"])):
        params, state = step_fn(tx, params, state, {name: x[k] for name, x in gradients.items()})
    return params, state


@pytest.mark.parametrize("name", RECIPES)
def test_float32_follows_optax_and_continues_its_run(name, standard_promotion):
    (start, gradients), tx, optax_tx = (
        generate_run(),
        *(RECIPES[name](library, LEARNING_RATE) for library in (jl, optax)),
    )
    if name in ("skip", "all"):
        gradients["bias"] = gradients["bias"].at[np.array([1, 4, 5]), 0].set(np.inf)
    middle, old = run_steps(optax_tx, start, gradients)
    assert_close(run_steps(tx, start, gradients)[0], middle)
    resumed = run_steps(tx, middle, gradients, jl.convert_state(old, tx, middle))
    assert_close(resumed[0], run_steps(optax_tx, middle, gradients, old)[0])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_eager_scanned_vmapped_and_donated_runs_agree(recipe, dtype):
    traces = []

    @functools.partial(jax.jit, donate_argnums=(1, 2))
    def count_and_step(*arguments):
        traces.append(1)
        return apply_step(*arguments)

    expected, _ = run_python_loop(apply_step, recipe(LEARNING_RATE), *generate_run(dtype))
    for learning_rate in (1.0, LEARNING_RATE):
        end, _ = run_python_loop(count_and_step, recipe(learning_rate), *generate_run(dtype))
    ends = jax.vmap(
        lambda learning_rate: run_steps(recipe(learning_rate), *generate_run(dtype))[0]
    )(jnp.array([LEARNING_RATE, 1.0]))
    assert len(traces) == 1
    for actual in (
        end,
        run_steps(recipe(LEARNING_RATE), *generate_run(dtype))[0],
        {k: x[0] for k, x in ends.items()},
    ):
        chex.assert_trees_all_equal_dtypes(actual, expected)
        assert_close(actual, expected)


def test_a_transform_is_hashable_picklable_and_equal_by_value(recipe):
    tx = recipe(LEARNING_RATE)
    assert tx == pickle.loads(pickle.dumps(tx)) != recipe(0.5)
    assert len({tx, recipe(LEARNING_RATE), recipe(0.5)}) == 2


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_state_is_sharded_like_the_params_on_a_mesh(recipe, axis_type):
    mesh = jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices("cpu")[:4])
    rows, tx = jax.NamedSharding(mesh, jax.P("x")), recipe(LEARNING_RATE)
    unsharded = jnp.asarray(np.random.default_rng(0).normal(size=(8, 4)), "bfloat16")

    @jax.jit
    def run_training(params, state):
        return jax.lax.fori_loop(0, 3, lambda _, c: apply_step(tx, *c, params), (params, state))

    params = jax.device_put(unsharded, rows)
    state = jax.jit(tx.init)(params)
    end = run_training(params, state)
    assert "all-gather" not in run_training.lower(params, state).compile().as_text()
    for leaf in jax.tree.leaves((tx.init(params), state, end)):
        assert not leaf.ndim or leaf.sharding.is_equivalent_to(rows, 2)
    assert_close(end, run_training(unsharded, tx.init(unsharded)))


def test_replicas_under_shard_map(recipe):
    mesh = jax.make_mesh(
        (4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:4]
    )
    (start, gradients), tx = generate_run("bfloat16"), recipe(LEARNING_RATE)

    def run_training(copy):
        copy = jax.lax.pcast(copy, "x", to="varying")
        return jax.tree.map(lambda x: x[None], run_python_loop(apply_step, tx, copy, gradients)[0])

    ends = jax.jit(jax.shard_map(run_training, mesh=mesh, in_specs=jax.P(), out_specs=jax.P("x")))(
        start
    )
    expected = jax.jit(lambda start: run_python_loop(apply_step, tx, start, gradients)[0])(start)
    assert_close(ends, jax.tree.map(lambda x: jnp.stack(4 * [x]), expected))


@pytest.mark.parametrize("round_trip", [restore_with_orbax, restore_with_flax])
def test_a_restored_run_resumes_bit_for_bit(recipe, round_trip, tmp_path):
    (start, gradients), tx = generate_run("bfloat16"), recipe(LEARNING_RATE)
    first = {name: x[:5] for name, x in gradients.items()}
    middle, state = run_python_loop(jax.jit(apply_step), tx, start, first)
    restored = round_trip(state, tx.init(start), tmp_path)
    ends = (
        run_python_loop(jax.jit(apply_step), tx, middle, first, each) for each in (state, restored)
    )
    chex.assert_trees_all_equal(*ends)


def compute_loss(weights):
    return sum(jnp.sum(w.astype("float32") ** 2) for w in jax.tree.leaves(weights))


def run_reference_loop(tx, weights):
    carry = weights, tx.init(weights)
    for _ in range(3):
        carry = jax.jit(apply_step)(tx, *carry, jax.grad(compute_loss)(carry[0]))
    return carry[0]


def test_flax(recipe):
    (weights, _), tx = generate_run("bfloat16"), recipe(LEARNING_RATE)
    model = nnx.Dict({name: nnx.Param(w) for name, w in weights.items()})
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    create = TrainState.create
    run = create(apply_fn=compute_loss, params=weights, tx=tx)

    @nnx.jit
    def step_fn(model, optimizer, run):
        optimizer.update(model, nnx.grad(lambda model: compute_loss(nnx.state(model)))(model))
        return run.apply_gradients(grads=jax.grad(compute_loss)(run.params))

    for _ in range(3):
        run = step_fn(model, optimizer, run)
    assert_close((nnx.state(model), run.params), 2 * [run_reference_loop(tx, weights)])


def test_equinox_with_non_trainable_leaves(recipe):
    (weights, _), tx = generate_run("bfloat16"), recipe(LEARNING_RATE)
    model = weights | {"activation": jnp.tanh, "ids": jnp.arange(3), "dropout": 0.5, "none": None}
    model["dtype"] = jnp.bfloat16
    state = tx.init(eqx.filter(model, eqx.is_inexact_array))

    @eqx.filter_jit
    def step_fn(model, state):
        grads = eqx.filter_grad(lambda model: compute_loss([model[name] for name in weights]))(
            model
        )
        updates, state = tx.update(grads, state, model)
        return eqx.apply_updates(model, updates), state

    for _ in range(3):
        model, state = step_fn(model, state)
    chex.assert_trees_all_equal(
        {name: model[name] for name in weights}, run_reference_loop(tx, weights)
    )
    assert (model["activation"], model["ids"].tolist()) == (jnp.tanh, [0, 1, 2])


def test_integer_and_frozen_leaves_are_unchanged(recipe):
    tx, params = (
        recipe(LEARNING_RATE),
        {"ids": jnp.arange(3), "frozen": jnp.ones(2), "live": jnp.ones(2)},
    )
    grads = {"ids": np.zeros(3, jax.dtypes.float0), "frozen": None, "live": jnp.ones(2)}
    end = jax.lax.fori_loop(
        0, 3, lambda _, c: apply_step(tx, *c, grads), (params, tx.init(params))
    )[0]
    assert (end["ids"].tolist(), end["frozen"].tolist()) == ([0, 1, 2], [1, 1])
    assert (end["live"] != 1).all()


def test_derivatives_match_optax(recipe, standard_promotion):
    def compute_derivative(library):
        return jax.grad(
            lambda learning_rate: compute_loss(
                run_steps(recipe.func(library, learning_rate), *generate_run())[0]
            )
        )(LEARNING_RATE)

    np.testing.assert_allclose(compute_derivative(jl), compute_derivative(optax), rtol=1e-4)


@pytest.mark.parametrize(
    "wrap",
    [jl.chain, lambda tx: jl.MultiSteps(tx, 1), lambda tx: jl.apply_if_finite(jl.chain(tx), 1)],
)
def test_extra_arguments_reach_the_inner_transforms(wrap):
    tx = wrap(optax.polyak_sgd(max_learning_rate=10.0))
    updates, _ = jax.jit(tx.update)(jnp.array(2.0), tx.init(0.0), 0.0, value=6.0, go=0, other=1)
    assert updates == -3


ONES, HALF, SGD = jnp.ones(3), jnp.ones(3, "bfloat16"), jl.sgd(0.1)


def call_update(tx, gradients=ONES, params=ONES, state=None):
    return tx.update(gradients, tx.init(ONES) if state is None else state, params)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jl.chain(SGD, jl.adam), "chain: transform 1 must be an optax transform"),
        (lambda: jl.chain([SGD]), "chain: transform 0 must be an optax transform"),
        (lambda: jl.clip_by_global_norm(-1), r"max_norm must be in \[0, inf\), got -1"),
        (lambda: jl.clip_by_global_norm(np.nan), "max_norm must be in"),
        (lambda: jl.MultiSteps(SGD, 0), r"every_k_schedule must be in \[1, inf\), got 0"),
        (lambda: jl.MultiSteps(SGD, 2.5), "every_k_schedule must be an integer"),
        (lambda: jl.MultiSteps(4, SGD), "every_k_schedule must be a real number"),
        (lambda: jl.MultiSteps(SGD, 2, "yes"), "use_grad_mean must be True or False"),
        (lambda: jl.MultiSteps(SGD, 2, accumulator_dtype="int8"), "accumulator_dtype must be"),
        (lambda: jl.apply_if_finite(SGD, -1), "max_consecutive_errors must be in"),
        (lambda: jl.weight_ema(1.5), r"weight_ema: decay must be in \[0, 1\), got 1.5"),
        (lambda: call_update(jl.weight_ema(0.9), params=None), "weight_ema needs `params`"),
        (lambda: call_update(jl.chain(SGD), HALF, None), "needs `params`"),
        (lambda: call_update(jl.MultiSteps(SGD, 2), HALF, None), "needs `params`"),
        (
            lambda: call_update(jl.MultiSteps(SGD, 2), jnp.ones((3, 1))),
            r"gradient has shape \(3, 1\)",
        ),
        (lambda: call_update(jl.chain(optax.sgd(1.0)), HALF, HALF), "not made for such weights"),
        (
            lambda: call_update(jl.chain(SGD), state=SGD.init(ONES)),
            "must be a tuple of 1 transforms' states",
        ),
        (lambda: call_update(jl.apply_if_finite(SGD, 1), state=()), "must be ApplyIfFiniteState"),
        (lambda: jl.eval_params(SGD.init(ONES), ONES), "holds no weights to evaluate"),
        (lambda: jl.eval_params(2 * [jl.weight_ema(0).init(ONES)], ONES), "more than one average"),
        (
            lambda: jl.eval_params(jl.weight_ema(0).init({"w": ONES}), {}),
            "'w', which `params` lacks",
        ),
    ],
)
def test_invalid_input_is_named_in_the_error(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
