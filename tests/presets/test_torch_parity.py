"""The torch and timm presets against the real optimizers."""

import inspect

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from jaxopt_lessons import presets
from tests.presets import peers

NAMES = ["SGD", "Adagrad", "RMSprop", "Adadelta", "Adam", "AdamW", "Adamax", "NAdam", "RAdam"]
OTHERS = ["Adafactor", "Rprop", "ASGD"]  # each lacks some of the keywords that the rest share
DECAY = {"weight_decay": 0.05}
CASES = [
    *((name, {}) for name in [*NAMES, *OTHERS, "RMSpropTF"]),
    ("Adafactor", {"beta2_decay": -0.5, "eps": (1e-4, 0.9), "d": 1.1, "maximize": True, **DECAY}),
    ("Rprop", {"etas": (0.7, 1.5), "step_sizes": (1e-3, 0.05), "maximize": True}),
    ("ASGD", {"lambd": 0.5, "alpha": 0.6, "t0": 20, **DECAY}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "maximize": True, **DECAY}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "foreach": True}),
    ("SGD", {"dampening": 0.5, **DECAY}),
    ("Adagrad", {"lr_decay": 0.02, "initial_accumulator_value": 1e-7, "eps": 1e-5, **DECAY}),
    ("RMSprop", {"momentum": 0.9, "alpha": 0.9, "maximize": True, **DECAY}),
    ("RMSprop", {"centered": True, "momentum": 0.5, "eps": 1e-5}),
    ("Adadelta", {"rho": 0.8, "eps": 1e-8, **DECAY}),
    ("Adam", {"betas": (0.8, 0.9), "amsgrad": True, **DECAY}),
    ("Adam", {"decoupled_weight_decay": True, "maximize": True, "fused": True, **DECAY}),
    ("AdamW", {"amsgrad": True, "eps": 1e-5}),
    ("Adamax", {"betas": (0.5, 0.9), "eps": 1e-5, **DECAY}),
    ("NAdam", {"momentum_decay": 0.02, **DECAY}),
    ("NAdam", {"decoupled_weight_decay": True, **DECAY}),
    ("RAdam", {"betas": (0.8, 0.9), "eps": 1e-5, **DECAY}),
    ("RAdam", {"decoupled_weight_decay": True, **DECAY}),
    ("RMSpropTF", {"momentum": 0.9, "centered": True, "eps": 1e-3, **DECAY}),
    ("RMSpropTF", {"momentum": 0.9, "lr_in_momentum": False, "caution": True}),
    ("RMSpropTF", {"momentum": 0.7, "caution": True, "decoupled_decay": True, **DECAY}),
    ("RMSpropTF", {"decoupled_decay": True, "corrected_weight_decay": True, **DECAY}),
]


@pytest.fixture(scope="module")
def classes(torch, timm):
    """Each name's real class and preset."""
    names = [*NAMES, *OTHERS, "SparseAdam"]
    pairs = {name: (getattr(torch.optim, name), getattr(presets.torch, name)) for name in names}
    return {**pairs, "RMSpropTF": (timm.RMSpropTF, presets.timm.RMSpropTF)}


def compare(torch, real, tx, settings, gradients, origin=None, schedule=lambda optimizer: None):
    origin = origin or peers.start()
    tensors = peers.as_tensors(torch, origin)
    optimizer = real(tensors.values(), **settings)
    theirs = peers.follow_torch(optimizer, tensors, gradients, schedule(optimizer))
    peers.assert_follows(peers.follow(tx, origin, gradients)[0], theirs, origin)


@pytest.mark.parametrize(("name", "settings"), CASES, ids=peers.label)
def test_constant_rate(torch, classes, name, settings):
    real, preset = classes[name]
    for scale in peers.SCALES:
        compare(torch, real, preset(**settings), settings, peers.gradients(scale))


@pytest.mark.parametrize(("name", "settings"), CASES, ids=peers.label)
def test_changing_rate(torch, classes, name, settings):
    real, preset = classes[name]
    peak = {"max_lr_snapshot": 0.02} if "corrected_weight_decay" in settings else {}
    tx = preset(lr=presets.torch.StepLR(0.02, 30, 0.6), **settings, **peak)
    for scale in peers.SCALES:
        compare(
            torch,
            real,
            tx,
            {"lr": 0.02, **settings},
            peers.gradients(scale),
            schedule=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 30, 0.6),
        )


@pytest.mark.parametrize(
    ("name", "scheduler", "settings"),
    [
        ("SGD", "OneCycleLR", {"max_lr": 0.1, "total_steps": 200}),
        ("AdamW", "OneCycleLR", {"max_lr": 0.1, "total_steps": 200, "three_phase": True}),
        ("NAdam", "OneCycleLR", {"max_lr": 0.1, "total_steps": 200}),
        ("RMSprop", "CyclicLR", {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 17}),
        ("RAdam", "CyclicLR", {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 17}),
    ],
    ids=peers.label,
)
def test_cycled_momentum_replaces_the_optimizers_own(torch, classes, name, scheduler, settings):
    real, preset = classes[name]
    tx = preset(lr=getattr(presets.torch, scheduler)(**settings))
    theirs = getattr(torch.optim.lr_scheduler, scheduler)
    compare(torch, real, tx, {}, peers.gradients(), schedule=lambda o: theirs(o, **settings))


@pytest.mark.parametrize("name", [*NAMES, "Rprop", "ASGD"])
def test_complex_parts_are_separate_coordinates(torch, classes, name):
    real, preset = classes[name]
    origin, gradients = peers.start(), peers.gradients(steps=30)
    origin["kernel"] = origin["kernel"] + 1j * origin["kernel"][::-1]
    gradients["kernel"] = gradients["kernel"] + 0.1j * gradients["kernel"][::-1]
    settings = {**DECAY, **({"initial_accumulator_value": 0.3} if name == "Adagrad" else {})}
    settings = {} if name == "Rprop" else settings
    compare(torch, real, preset(**settings), settings, gradients, origin)


@pytest.mark.parametrize("name", [*NAMES, *OTHERS, "SparseAdam", "RMSpropTF"])
def test_keywords_and_defaults_are_the_sources(classes, name):
    def keywords(function):
        return [
            (p.name, p.default, p.kind) for p in inspect.signature(function).parameters.values()
        ]

    theirs, ours = map(keywords, classes[name])
    assert ours[: len(theirs) - 1] == theirs[1:]


def test_a_group_without_gradients_does_not_count_while_its_schedule_moves_on(torch):
    origin, gradients = peers.start(), peers.gradients(steps=40)
    tensors = peers.as_tensors(torch, origin)
    groups = [{"params": [tensors["bias"]], "weight_decay": 0.0}, {"params": [tensors["kernel"]]}]
    optimizer = torch.optim.AdamW(groups, lr=0.1, weight_decay=0.3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    early, late = {"kernel": gradients["kernel"][:15]}, peers.window(gradients, 15)
    peers.follow_torch(optimizer, tensors, early, scheduler)
    theirs = peers.follow_torch(optimizer, tensors, late, scheduler)

    tx = presets.torch.param_groups(
        presets.torch.AdamW,
        [{"params": lambda name, leaf: leaf.ndim < 2, "weight_decay": 0.0}, {}],
        lr=presets.torch.ExponentialLR(0.1, 0.9),
        weight_decay=0.3,
    )
    params, state = peers.follow(tx, origin, {**early, "bias": None})
    np.testing.assert_array_equal(params["bias"], origin["bias"])
    peers.assert_follows(peers.follow(tx, params, late, state)[0], theirs, origin)


def test_corrected_decay_in_a_group_divides_by_the_default_rate(torch, timm):
    settings = {"lr": 0.1, "decoupled_decay": True, "corrected_weight_decay": True, **DECAY}
    tx = presets.torch.param_groups(presets.timm.RMSpropTF, [{"lr": 0.02}], **settings)

    def real(tensors, **settings):
        return timm.RMSpropTF([{"params": list(tensors), "lr": 0.02}], **settings)

    compare(torch, real, tx, settings, peers.gradients(steps=30))


FRACTION = st.floats(0.05, 0.99)
NUMBERS = {
    "lr": st.floats(1e-4, 0.02),
    "eps": st.floats(1e-9, 1e-3),
    "weight_decay": st.floats(1e-4, 0.1),
    "betas": st.tuples(FRACTION, st.floats(0.8, 0.9999)),
    **dict.fromkeys(["momentum", "dampening", "lr_decay", "momentum_decay"], FRACTION),
    **dict.fromkeys(["alpha", "rho"], st.floats(0.8, 0.999)),
}


@hypothesis.settings(max_examples=15)
@hypothesis.given(data=st.data(), name=st.sampled_from([*NAMES, "RMSpropTF"]))
def test_random_settings(torch, classes, data, name):
    real, preset = classes[name]
    switches = [
        "maximize",
        "amsgrad",
        "decoupled_weight_decay",
        "decoupled_decay",
        "lr_in_momentum",
    ]
    choices = {**NUMBERS, **dict.fromkeys(switches, st.booleans())}
    keywords = inspect.signature(real).parameters
    settings = data.draw(st.fixed_dictionaries({k: v for k, v in choices.items() if k in keywords}))
    scale = data.draw(st.sampled_from(peers.SCALES))
    compare(torch, real, preset(**settings), settings, peers.gradients(scale))
