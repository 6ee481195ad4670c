"""`convert_state` continues a run from optax's state or another format, or raises an error."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxopt_lessons as jl
from jaxopt_lessons.rules.sgd import SGD
from tests.checkpoint.round_trips import restore_untyped_with_flax, restore_untyped_with_orbax
from tests.support import (
    RULES,
    compute_relative_distance,
    flatten_to_float64,
    generate_tree,
    get_factory,
    run_steps,
)

pytestmark = pytest.mark.usefixtures("quick_compiles", "standard_promotion")

START, GRADIENTS = generate_tree(0), generate_tree(1, steps=7)
SCHEDULE = optax.linear_schedule(0.1, 0.01, 20)
MASK = {"bias": False, "kernel": True}
# Each recipe is a function of the library that provides its optimizers.
RECIPES = {
    **{
        name: lambda library, name=name: get_factory(library, name)(SCHEDULE)
        for name in jl.OPTIMIZERS
        if name not in ("adan", "rprop", "soap")  # optax's take other steps, or do not exist
    },
    # With a schedule, optax weights the average by the next update's learning rate.
    "schedule_free_sgd": lambda library: get_factory(library, "schedule_free_sgd")(
        0.1, weight_decay=0.1
    ),
    "schedule_free_adamw": lambda library: get_factory(library, "schedule_free_adamw")(0.1),
    "prodigy": lambda library: get_factory(library, "prodigy")(SCHEDULE, estim_lr0=0.1),
    "factored": lambda library: library.adafactor(
        SCHEDULE, 2, momentum=0.9, weight_decay_rate=0.01
    ),
    "constant lars": lambda library: library.lars(1.0, 0.1, MASK, trust_ratio_mask=MASK),
    "adadelta": lambda library: library.adadelta(SCHEDULE, rho=0.9),
    # At b2=0.999, optax's RAdam loses precision in float32.
    "radam": lambda library: library.radam(SCHEDULE, b2=0.9),
    "constant": lambda library: library.rmsprop(0.1, centered=True, momentum=0.9),
    "no state": lambda library: library.sgd(0.1),
    "scheduled decay": lambda library: library.adamw(SCHEDULE, weight_decay=SCHEDULE, mask=MASK),
    "chain": lambda library: optax.chain(
        optax.clip_by_global_norm(1.0),
        library.adamw(SCHEDULE),
        optax.ema(0.5),
        optax.scale_by_schedule(SCHEDULE),
    ),
    "twice": lambda library: optax.chain(library.trace(0.5), library.sgd(SCHEDULE, 0.9)),
    "named_chain": lambda library: optax.named_chain(
        ("clip", optax.clip(1)), ("adam", library.adam(SCHEDULE))
    ),
    "wrappers": lambda library: optax.MultiSteps(
        optax.apply_if_finite(library.adam(SCHEDULE), 3), 2
    ),
    "wrapped sgd": lambda library: optax.MultiSteps(library.sgd(0.1), 3),
    "partition": lambda library: optax.partition(
        {True: library.adam(SCHEDULE), False: library.sgd(0.1)}, MASK
    ),
    "inject": lambda library: optax.inject_hyperparams(library.yogi)(SCHEDULE),
    "noise": lambda library: optax.chain(optax.add_noise(0.1, 0.5, key=0), library.adam(0.1)),
}


@functools.cache
def run_optax(name):
    tx = RECIPES[name](optax)
    middle, state = run_steps(tx, START, GRADIENTS)
    return middle, state, run_steps(tx, middle, GRADIENTS, state)[0]


@pytest.fixture(scope="module")
def restored_by_orbax(tmp_path_factory):
    with jax.numpy_dtype_promotion("standard"):
        states = {name: run_optax(name)[1] for name in RECIPES}
    return restore_untyped_with_orbax(states, tmp_path_factory.mktemp("orbax"))


@pytest.mark.parametrize("name", RECIPES)
def test_a_run_of_optax_continues(name, restored_by_orbax):
    tx, (middle, old, end) = RECIPES[name](jl), run_optax(name)
    state = jl.convert_state(old, tx, middle)
    assert compute_relative_distance(run_steps(tx, middle, GRADIENTS, state)[0], end, middle) < 1e-4
    for untyped in (restored_by_orbax[name], restore_untyped_with_flax(old)):
        both = optax.tree.unwrap_random_key_data((jl.convert_state(untyped, tx, middle), state))
        chex.assert_trees_all_equal(*both, strict=True)


@pytest.mark.parametrize(
    "restore", [lambda state: state, restore_untyped_with_flax], ids=["typed", "untyped"]
)
def test_rprop_continues_from_the_step_sizes_of_optax(restore):
    tx, (_, old) = jl.rprop(0.1), run_steps(optax.rprop(0.1), START, GRADIENTS)
    middle, own = run_steps(tx, START, GRADIENTS)
    state = jl.convert_state(restore(old), tx, middle)
    ends = (run_steps(tx, middle, GRADIENTS, each)[0] for each in (state, own))
    assert compute_relative_distance(*ends, middle) < 1e-5


def test_a_chain_of_the_components_of_adamw_converts():
    transforms = (
        optax.scale_by_adam(),
        optax.add_decayed_weights(1e-4),
        optax.scale_by_learning_rate(SCHEDULE),
    )
    _, old = run_steps(optax.chain(optax.clip(9), *transforms), START, GRADIENTS)
    state = jl.convert_state(old, optax.chain(optax.clip(9), jl.adamw(SCHEDULE)), START)
    chex.assert_trees_all_equal(tuple(state[1]), tuple(old[1]))


@pytest.mark.parametrize("name", ["adamw", "centered", "momentum", "nadam_decay"])
@pytest.mark.parametrize(
    "restore", [lambda state: state, restore_untyped_with_flax], ids=["typed", "untyped"]
)
def test_conversion_between_dtypes_and_packings(name, restore):
    variants = [
        wrap(RULES[name](0.01, state_dtype=dtype))
        for dtype in (None, "bfloat16")
        for wrap in (lambda tx: tx, jl.packed)
    ]
    middle, state = run_steps(variants[0], START, GRADIENTS)
    end, _ = run_steps(variants[0], middle, GRADIENTS, state)
    for tx in (variants[index] for index in (3, 1, 2, 0, 1, 3, 0)):
        state = jl.convert_state(restore(state), tx, middle)
        chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(middle))
    assert compute_relative_distance(run_steps(tx, middle, GRADIENTS, state)[0], end, middle) < 0.01


@settings(max_examples=8)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([(), (3,), (2, 2), (1025,)]),
            st.sampled_from(["float32", "bfloat16", "complex64"]),
        ),
        min_size=1,
        max_size=20,
    )
)
def test_packing_is_lossless(leaves):
    params = [jnp.full(shape, index + 1, dtype) for index, (shape, dtype) in enumerate(leaves)]
    tx = optax.chain(optax.clip(9), jl.adam(0.1))
    state = jax.tree.map(lambda x: x + 1, tx.init(params))
    state = state[0], state[1]._replace(mu=jax.tree.map(jnp.add, state[1].mu, params))
    packed = jl.convert_state(state, optax.chain(optax.clip(9), jl.packed(jl.adam(0.1))), params)
    chex.assert_trees_all_equal(
        jl.convert_state(restore_untyped_with_flax(packed), tx, params), state
    )


def test_the_state_of_an_nnx_optimizer(tmp_path):
    model = nnx.Dict(value=nnx.Linear(2, 3, rngs=nnx.Rngs(0)))
    optimizer, tx = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param), jl.adam(0.1)
    optimizer.update(model, nnx.state(model))
    for old in (
        optimizer.opt_state,
        restore_untyped_with_orbax(nnx.state(optimizer), tmp_path)["opt_state"],
    ):
        state = jl.convert_state(old, tx, nnx.state(model))
        np.testing.assert_array_equal(
            flatten_to_float64(state), flatten_to_float64(optimizer.opt_state)
        )


def test_a_layer_may_be_named_value():
    params = {"value": {"w": jnp.ones(2)}, "w": jnp.zeros(2)}
    _, old = optax.trace(0.5).update(params, optax.trace(0.5).init(params))
    chex.assert_trees_all_equal(jl.convert_state(old, jl.trace(0.5), params).trace, params)


def test_half_precision_state_of_optax_converts_to_a_chain():
    params, transforms = generate_tree(0, "bfloat16"), (optax.clip(9), optax.adam(0.1))
    _, old = run_steps(optax.chain(*transforms), params, generate_tree(1, "bfloat16", steps=3))
    state = jl.convert_state(old, jl.chain(*transforms), params)
    np.testing.assert_array_equal(flatten_to_float64(state[:2]), flatten_to_float64(old))
    assert (state[1][0].nu["bias"].dtype, state[2].roundings) == ("float32", 3)


def test_the_result_is_a_sharded_copy():
    mesh = jax.make_mesh(
        (4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:4]
    )
    params = jax.device_put(jnp.ones(8), jax.NamedSharding(mesh, jax.P("x")))
    tx = jl.adam(0.1)
    _, old = tx.update(params, tx.init(params), params)
    for source in (restore_untyped_with_flax(old), old):
        state = jl.convert_state(source, tx, params)
        assert state.mu.sharding.is_equivalent_to(params.sharding, 1)
        jax.jit(tx.update, donate_argnums=1)(params, state)
    np.testing.assert_allclose(old.mu, 0.1)


ADAM_STATE = optax.adam(SCHEDULE).init(START)
OTHER_PARAMS = {"bias": START["bias"], "weight": START["kernel"]}


@pytest.mark.parametrize(
    ("old", "tx", "message"),
    [
        (ADAM_STATE, jl.amsgrad(0.1), r"nothing for state.nu_max"),
        (ADAM_STATE, jl.rmsprop(0.1), "has 'mu', which `tx` does not store"),
        (ADAM_STATE, jl.rmsprop(0.1, centered=True), "mu and nu are those of ScaleByAdamState"),
        (jl.yogi(0.1).init(START), jl.adam(0.1), "mu and nu are those of YogiState"),
        ({"mu": START, "nu": START}, jl.adam(0.1), r"nothing for state.count"),
        (ADAM_STATE, optax.chain(jl.adam(0.1), optax.ema(0.9)), r"nothing for state\[1\].ema"),
        (
            (ADAM_STATE, optax.ema(0.9).init(START)),
            jl.adam(0.1),
            "has 'ema', which `tx` does not store",
        ),
        (
            optax.MultiSteps(optax.adam(1), 2).init(START),
            jl.adam(0.1),
            "remaining fields are 'acc_grads'",
        ),
        (
            optax.adam(1).init(OTHER_PARAMS),
            jl.adam(0.1),
            "state.mu does not fit: only the old .* 'weight'",
        ),
        (optax.adam(1).init(START | {"bias": 1.0}), jl.adam(0.1), r"state.mu.bias has shape \(\)"),
        (optax.adam(1).init(optax.tree.cast(START, complex)), jl.adam(0.1), "mu.bias is complex64"),
        (
            jl.packed(jl.adam(1)).init(OTHER_PARAMS),
            jl.adam(0.1),
            "state.mu was packed for other names",
        ),
        (
            (ADAM_STATE[0], ADAM_STATE[1]._replace(count=9)),
            jl.adam(SCHEDULE),
            "the old counts differ: '0', '9'",
        ),
        (optax.adan(1).init(START), jl.adan(0.1), "cannot continue optax's Adan"),
        (
            optax.adafactor(1, 2).init(START),
            jl.adafactor(1),
            "has 'v_col', 'v_row', which `tx` does not store",
        ),
        (optax.adafactor(1).init(START), jl.adafactor(1, 2), r"state.v_row.kernel has shape"),
        (
            optax.contrib.schedule_free_adamw().init(START),
            jl.schedule_free_sgd(),
            "has 'nu', which `tx` does not store",
        ),
        (jl.adam(0.1), ADAM_STATE, r"Call convert_state\(old, tx, params\)"),
    ],
)
def test_a_mismatch_is_named_in_the_error(old, tx, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jl.convert_state(old, tx, START)


@pytest.mark.parametrize(
    "restore", [lambda state: state, restore_untyped_with_flax], ids=["typed", "untyped"]
)
def test_a_subclass_of_a_rule_converts_from_the_state_of_optax(restore):
    class MySGD(SGD):
        pass

    tx, optax_tx = jl.from_rule(MySGD(0.1, momentum=0.9)), optax.sgd(0.1, momentum=0.9)
    middle, old = run_steps(optax_tx, START, GRADIENTS)
    actual, _ = run_steps(tx, middle, GRADIENTS, jl.convert_state(restore(old), tx, middle))
    expected, _ = run_steps(optax_tx, middle, GRADIENTS, old)
    assert compute_relative_distance(actual, expected, middle) < 1e-5
