"""The Keras presets, schedules and resuming against the real Keras."""

import inspect
import json

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

from jaxopt_lessons import eval_params, presets
from tests.presets import peers

NAMES = ["SGD", "Adagrad", "RMSprop", "Adadelta", "Adam", "AdamW", "Adamax", "Nadam", "Lion"]
NAMES += ["Adafactor", "Lamb", "Ftrl", "ScheduleFreeAdamW"]
WITH_OPTIONS = [
    ("SGD", {"momentum": 0.9, "weight_decay": 0.05, "clipvalue": 0.5}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "clipnorm": 2.0}),
    ("Adagrad", {"initial_accumulator_value": 0.0, "weight_decay": 0.05, "global_clipnorm": 3.0}),
    ("RMSprop", {"momentum": 0.9, "centered": True, "rho": 0.95, "weight_decay": 0.05}),
    ("Adadelta", {"rho": 0.8, "epsilon": 1e-4, "clipnorm": 0.0}),
    ("Adam", {"amsgrad": True, "beta_2": 0.9, "global_clipnorm": 3e-4}),
    ("Adamax", {"beta_1": 0.5, "epsilon": 1e-4, "clipnorm": 2e-4}),
    ("Nadam", {"beta_1": 0.8, "weight_decay": 0.05}),
    ("Lion", {"beta_1": 0.95, "beta_2": 0.9, "weight_decay": 0.5}),
    ("Adam", {"gradient_accumulation_steps": 3, "global_clipnorm": 1.0, "weight_decay": 0.05}),
    ("SGD", {"momentum": 0.9, "use_ema": True, "ema_momentum": 0.9, "ema_overwrite_frequency": 7}),
    ("Nadam", {"gradient_accumulation_steps": 3, "use_ema": True, "ema_overwrite_frequency": 4}),
    (
        "Adafactor",
        {"weight_decay": 0.5, "clip_threshold": 0.8, "epsilon_1": 1e-9, "epsilon_2": 0.9},
    ),
    ("Adafactor", {"beta_2_decay": -0.5, "relative_step": False, "use_ema": True}),
    ("Lamb", {"beta_1": 0.8, "weight_decay": 0.5, "global_clipnorm": 1.0}),
    ("Ftrl", {"l1_regularization_strength": 0.5, "l2_regularization_strength": 9.0, "beta": 0.3}),
    (
        "Ftrl",
        {
            "learning_rate_power": -0.3,
            "l2_shrinkage_regularization_strength": 0.1,
            "weight_decay": 0.5,
        },
    ),
    ("ScheduleFreeAdamW", {"warmup_steps": 30, "beta_1": 0.8, "weight_decay": 0.05}),
    ("ScheduleFreeAdamW", {"warmup_steps": 5, "gradient_accumulation_steps": 3}),
]
CASES = [*((name, {}) for name in NAMES), *WITH_OPTIONS]
SCHEDULES = [
    ("ExponentialDecay", (0.1, 30, 0.7), {}),
    ("ExponentialDecay", (0.1, 7, 0.9), {"staircase": True}),
    ("InverseTimeDecay", (0.1, 30, 0.7), {}),
    ("InverseTimeDecay", (0.1, 7, 0.7), {"staircase": True}),
    ("PiecewiseConstantDecay", ([0, 10, 50], [0.3, 0.1, 0.0, 0.2]), {}),
    ("PolynomialDecay", (0.1, 90), {"power": 2.5}),
    ("PolynomialDecay", (0.1, 49), {"end_learning_rate": 0.01, "cycle": True}),
    ("CosineDecay", (0.1, 90), {"alpha": 0.1, "warmup_steps": 10}),
    ("CosineDecay", (0.0, 90), {"alpha": 0.1, "warmup_target": 0.2, "warmup_steps": 10}),
    ("CosineDecayRestarts", (0.1, 30), {}),
    ("CosineDecayRestarts", (0.1, 7), {"t_mul": 1.0, "m_mul": 0.9, "alpha": 0.1}),
    ("CosineDecayRestarts", (0.1, 8), {"t_mul": 1.5, "m_mul": 0.8}),
    ("CosineDecayRestarts", (0.1, 5), {"t_mul": 3.0}),
]


def compare(keras, name, ours, theirs):
    origin, tx = peers.start(), getattr(presets.keras, name)(**ours)
    optimizer = getattr(keras.optimizers, name)(**theirs)
    run = peers.keras_runner(optimizer, peers.as_variables(keras, origin))
    for gradients in map(peers.gradients, peers.SCALES):
        end = dict(zip(origin, map(np.asarray, run(gradients)[0]), strict=True))
        peers.assert_follows(peers.follow(tx, origin, gradients)[0], end, origin)


@pytest.mark.parametrize(("name", "settings"), CASES, ids=peers.label)
def test_constant_rate(keras, name, settings):
    compare(keras, name, settings, settings)


@pytest.mark.parametrize(("name", "settings"), [*WITH_OPTIONS, ("AdamW", {})], ids=peers.label)
def test_changing_rate(keras, name, settings):
    ours, theirs = (
        {"learning_rate": module.ExponentialDecay(0.02, 30, 0.6), **settings}
        for module in (presets.keras, keras.optimizers.schedules)
    )
    compare(keras, name, ours, theirs)


@hypothesis.settings(max_examples=6)
@hypothesis.given(data=st.data(), name=st.sampled_from(NAMES))
def test_random_settings(keras, data, name):
    choices = {
        **dict.fromkeys(["learning_rate", "weight_decay"], st.floats(1e-3, 0.1)),
        **dict.fromkeys(["momentum", "rho", "beta_1", "beta_2"], st.floats(0.1, 0.99)),
        **dict.fromkeys(["nesterov", "amsgrad"], st.booleans()),
        "epsilon": st.floats(1e-9, 1e-3),
        data.draw(st.sampled_from(["clipnorm", "clipvalue", "global_clipnorm"])): st.floats(0.1, 4),
    }
    keywords = inspect.signature(getattr(keras.optimizers, name)).parameters
    settings = data.draw(st.fixed_dictionaries({k: v for k, v in choices.items() if k in keywords}))
    compare(keras, name, settings, settings)


@pytest.mark.parametrize("name", [*NAMES, *dict.fromkeys(case[0] for case in SCHEDULES)])
def test_keywords_and_defaults_are_the_sources(keras, name):
    real = getattr(keras.optimizers, name, None) or getattr(keras.optimizers.schedules, name)
    theirs, ours = (
        [(p.name, p.default) for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
        for parameters in (
            inspect.signature(f).parameters.values()
            for f in (real.__init__, getattr(presets.keras, name))
        )
    )
    assert ours == theirs[1:]


@pytest.mark.parametrize(("name", "arguments", "settings"), SCHEDULES, ids=peers.label)
def test_schedule(keras, name, arguments, settings):
    real = getattr(keras.optimizers.schedules, name)(*arguments, **settings)
    ours = getattr(presets.keras, name)(*arguments, **settings)
    steps = np.arange(peers.STEPS, dtype=np.int32)
    np.testing.assert_allclose(ours(steps), jax.vmap(real)(steps), rtol=1e-12, atol=1e-16)


@pytest.mark.parametrize("growth", [1, 2, 3])
def test_restarts_fall_on_the_step(keras, growth):
    """In float32, since in float64 Keras's own rounding puts off some restarts by a step."""
    with jax.enable_x64(False):
        real = keras.optimizers.schedules.CosineDecayRestarts(np.float32(1), 49, float(growth))
        ours, real = presets.keras.CosineDecayRestarts(1.0, 49, growth), jax.jit(real)
        for step in np.cumsum(49 * growth ** np.arange(8)).tolist():
            assert float(ours(step)) == pytest.approx(float(real(step))) == 1


def test_adafactor_caps_its_rate(keras):
    compare(keras, "Adafactor", *2 * [{"learning_rate": 0.2, "weight_decay": 0.1}])


def test_exclusion_from_weight_decay(keras):
    origin, gradients = peers.start(), peers.gradients()
    optimizer = keras.optimizers.AdamW(weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["^bi"])
    theirs = peers.follow_keras(optimizer, peers.as_variables(keras, origin), gradients)
    mask = presets.keras.exclude_from_weight_decay(["^bi"])
    tx = presets.keras.AdamW(weight_decay=0.5, mask=mask)
    peers.assert_follows(peers.follow(tx, origin, gradients)[0], theirs, origin)


@pytest.mark.parametrize(("name", "settings"), WITH_OPTIONS, ids=peers.label)
def test_resume_live_and_saved(keras, name, settings):
    if "weight_decay" in settings:
        rate = keras.optimizers.schedules.CosineDecay(0.02, 40)
        settings = {"learning_rate": rate, **settings}
    optimizer = getattr(keras.optimizers, name)(**settings)
    variables, gradients = peers.as_variables(keras, peers.start()), peers.gradients(steps=40)
    half = peers.follow_keras(optimizer, variables, peers.window(gradients, 0, 20))
    serialized, store = json.loads(json.dumps(keras.optimizers.serialize(optimizer))), {}
    optimizer.save_own_variables(store)
    resumed = [
        presets.keras.from_optimizer(optimizer, half),
        presets.keras.from_config(serialized, store, half, names=list(variables)),
    ]
    late = peers.window(gradients, 20)
    theirs = peers.follow_keras(optimizer, variables, late)
    for tx, state in resumed:
        peers.assert_follows(peers.follow(tx, half, late, state)[0], theirs, half)


def test_resume_a_model_with_a_mapping_exclusions_and_a_frozen_leaf(keras):
    layers = [keras.layers.Dense(3, name="hidden", dtype="float64")]
    model = keras.Sequential([keras.Input((4,), dtype="float64"), *layers], name="net")
    variables = {variable.name: variable for variable in model.trainable_variables}
    optimizer = keras.optimizers.AdamW(0.1, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_list=[variables["bias"]])
    gradients = peers.gradients(steps=10)
    half = peers.follow_keras(optimizer, variables, gradients)

    mapping = {"bias": "net/hidden/bias", "kernel": "net/hidden/kernel"}
    params = {**presets.keras.import_weights(model, peers.start(), mapping), "table": np.ones(2)}
    with pytest.raises(ValueError, match=r"no 'table'.*frozen"):
        presets.keras.from_optimizer(optimizer, params, mapping=mapping)
    tx, state = presets.keras.from_optimizer(optimizer, params, mapping=mapping, frozen="table")
    listed = presets.keras.from_optimizer(optimizer, [half[name] for name in variables])
    theirs = peers.follow_keras(optimizer, variables, gradients)

    ours, _ = peers.follow(tx, params, {**gradients, "table": np.ones((10, 2))}, state)
    np.testing.assert_array_equal(ours.pop("table"), 1)
    peers.assert_follows(ours, theirs, half)
    in_order = [[tree[name] for name in variables] for tree in (half, gradients)]
    ours, _ = peers.follow(listed[0], *in_order, listed[1])
    peers.assert_follows(dict(zip(variables, ours, strict=True)), theirs, half)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda optimizers: type("Mine", (optimizers.SGD,), {})(), r"has no .*\.Mine\."),
        (lambda optimizers: optimizers.Adam(loss_scale_factor=8.0), "factor is not supported"),
        (lambda optimizers: optimizers.Adam(lambda: 0.1), "none of Keras's own schedules"),
    ],
)
def test_resume_refuses_by_name(keras, make, message):
    optimizer = make(keras.optimizers)
    optimizer.build(list(peers.as_variables(keras, peers.start()).values()))
    with pytest.raises(ValueError, match=message):
        presets.keras.from_optimizer(optimizer, peers.start())


def test_resume_from_keras_variables_with_a_layer_frozen_since(keras):
    layers = [keras.layers.Dense(2, name=name, dtype="float64") for name in ("base", "head")]
    model = keras.Sequential([keras.Input((2,), dtype="float64"), *layers], name="net")
    optimizer, variables = keras.optimizers.Adam(0.1), model.trainable_variables
    gradients = [np.full(variable.shape, 0.5) for variable in variables]
    optimizer.apply(gradients, variables)
    by_path = presets.keras.import_weights(model)
    assert len(presets.keras.from_optimizer(optimizer, by_path)[1].mu) == 4
    with pytest.raises(TypeError, match=r"model\.optimizer"):
        presets.keras.from_optimizer(model, variables)

    layers[0].trainable = False
    with pytest.raises(ValueError, match="'net/base/kernel' is not trainable"):
        presets.keras.from_optimizer(optimizer, by_path)
    tx, state = presets.keras.from_optimizer(optimizer, variables, frozen=["0", "1"])
    before = [variable.numpy() for variable in variables]
    updates, _ = tx.update(gradients, state, before)
    optimizer.apply(gradients[2:], model.trainable_variables)
    for old, update, variable in zip(before, updates, variables, strict=True):
        np.testing.assert_allclose(old + update, variable.numpy(), rtol=1e-12)


def test_exclusion_by_name_is_refused_where_leaves_have_none():
    with pytest.raises(ValueError, match="cannot find 'bias' in a list"):
        presets.keras.exclude_from_weight_decay(["bias"])([np.ones(2), np.ones(2)])


@pytest.mark.parametrize("steps", [None, 3])
def test_eval_params_is_the_average_that_keras_ends_on(keras, steps):
    settings = {"use_ema": True, "ema_momentum": 0.98, "gradient_accumulation_steps": steps}
    origin, gradients = peers.start(), peers.gradients(steps=20)
    optimizer, variables = keras.optimizers.Adam(**settings), peers.as_variables(keras, origin)
    peers.follow_keras(optimizer, variables, gradients)
    optimizer.finalize_variable_values(list(variables.values()))
    params, state = peers.follow(presets.keras.Adam(**settings), origin, gradients)
    theirs = {name: variable.numpy() for name, variable in variables.items()}
    peers.assert_follows(eval_params(state, params), theirs, origin)
