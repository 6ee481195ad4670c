"""The Muon presets against torch's and Keras's, from the start and resumed."""

import inspect
import json

import numpy as np
import pytest

from jaxopt_lessons import presets
from tests.presets import peers

SHAPES = {"tall": (12, 5), "wide": (4, 9), "square": (6, 6)}
TORCH_CASES = [
    {},
    {"lr": 0.02, "nesterov": False, "momentum": 0.8, "adjust_lr_fn": "match_rms_adamw"},
    {"ns_steps": 3, "ns_coefficients": (2.0, -1.5, 0.5), "weight_decay": 0.0, "eps": 1e-3},
    {"adjust_lr_fn": "spectral_unclamped"},
]
KERAS_CASES = [
    {},
    {"nesterov": False, "momentum": 0.8, "rms_rate": None, "exclude_layers": ["^wi"]},
    {"adam_lr_ratio": 0.1, "adam_weight_decay": 0.3, "weight_decay": None, "clipnorm": 1.0},
    {"exclude_embeddings": False, "adam_weight_decay": None, "gradient_accumulation_steps": 3},
]


def arrays(shapes, seed, *steps, scale=1.0):
    rng = np.random.default_rng(seed)
    return {name: scale * rng.normal(size=(*steps, *shape)) for name, shape in shapes.items()}


@pytest.fixture
def exact_torch(torch, monkeypatch):
    """torch with its cast to bfloat16 taken out, so that all else can be compared closely."""
    convert = torch.Tensor.to

    def convert_without_rounding(tensor, *args, **kwargs):
        if kwargs.get("dtype") is torch.bfloat16:
            kwargs["dtype"] = tensor.dtype
        return convert(tensor, *args, **kwargs)

    monkeypatch.setattr(torch.Tensor, "to", convert_without_rounding)
    return torch


def compare_with_torch(torch, settings, scale, tolerance):
    origin, gradients = arrays(SHAPES, 0), arrays(SHAPES, 1, 30, scale=scale)
    tensors = peers.as_tensors(torch, origin)
    theirs = peers.follow_torch(torch.optim.Muon(tensors.values(), **settings), tensors, gradients)
    ours, _ = peers.follow(presets.torch.Muon(**settings), origin, gradients)
    peers.assert_follows(ours, theirs, origin, tolerance)


@pytest.mark.parametrize("settings", TORCH_CASES, ids=peers.label)
def test_torch_within_its_own_rounding(torch, settings):
    compare_with_torch(torch, settings, 1.0, 0.02)


@pytest.mark.parametrize("settings", TORCH_CASES, ids=peers.label)
@pytest.mark.parametrize("scale", [1.0, 1e-4, 1e-8])
def test_torch_in_float64(exact_torch, settings, scale):
    compare_with_torch(exact_torch, settings, scale, peers.TOLERANCE)


@pytest.mark.parametrize("settings", TORCH_CASES, ids=peers.label)
def test_torch_there_and_back_with_transposed_leaves(exact_torch, settings):
    torch, gradients = exact_torch, arrays(SHAPES, 1, 5)
    shared = {"mapping": {"tall": ("tall", presets.kernel)}, "steps_per_epoch": 1}

    def turned(tree):
        return {**tree, "tall": np.asarray(tree["tall"]).swapaxes(-1, -2)}

    def start(weights):
        tensors = peers.as_tensors(torch, weights)
        optimizer = torch.optim.Muon(tensors.items(), **settings)
        return optimizer, tensors, gradients, torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.7)

    run = start(arrays(SHAPES, 0))
    half = peers.follow_torch(*run)
    tx, state = presets.torch.from_optimizer(run[0], turned(half), scheduler=run[3], **shared)
    saved = presets.torch.from_state_dict(
        run[0].state_dict(), turned(half), scheduler=run[3].state_dict(), **shared
    )
    assert saved[0] == tx
    params, state = peers.follow(tx, turned(half), turned(gradients), state)
    theirs = peers.follow_torch(*run)
    peers.assert_follows(turned(params), theirs, half)

    again = start(theirs)
    presets.torch.to_optimizer(again[0], params, state, scheduler=again[3], **shared)
    peers.assert_follows(peers.follow_torch(*again), peers.follow_torch(*run), theirs)


def test_torch_takes_matrices_only():
    with pytest.raises(ValueError, match=r"matrices only, but 'bias' has shape \(3,\)"):
        presets.torch.Muon().init({"bias": np.ones(3)})


KERAS_SHAPES = {**SHAPES, "bias": (3,), "conv": (2, 3, 4), "embeddings": (7, 3)}


@pytest.mark.parametrize("settings", KERAS_CASES, ids=peers.label)
def test_keras_from_the_start_and_resumed_under_other_names(keras, settings):
    ours, theirs = (
        {"learning_rate": module.ExponentialDecay(0.02, 10, 0.6), **settings}
        for module in (presets.keras, keras.optimizers.schedules)
    )
    origin, gradients = arrays(KERAS_SHAPES, 0), arrays(KERAS_SHAPES, 1, 20, scale=1e-4)
    optimizer, variables = keras.optimizers.Muon(**theirs), peers.as_variables(keras, origin)
    half = peers.follow_keras(optimizer, variables, gradients)
    whole, _ = peers.follow(presets.keras.Muon(**ours), origin, gradients)
    peers.assert_follows(whole, half, origin)

    def renamed(tree):
        return {f"leaf{index}": tree[name] for index, name in enumerate(KERAS_SHAPES)}

    mapping = renamed({name: (name, presets.same) for name in KERAS_SHAPES})
    serialized, store = json.loads(json.dumps(keras.optimizers.serialize(optimizer))), {}
    optimizer.save_own_variables(store)
    resumed = [
        presets.keras.from_optimizer(optimizer, renamed(half), mapping=mapping),
        presets.keras.from_config(serialized, store, renamed(half), names=[*half], mapping=mapping),
    ]
    end = peers.follow_keras(optimizer, variables, gradients)
    for tx, state in resumed:
        params, _ = peers.follow(tx, renamed(half), renamed(gradients), state)
        peers.assert_follows(params, renamed(end), renamed(half))


def test_keywords_and_defaults_are_the_sources(torch, keras):
    def keywords(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]

    assert keywords(presets.torch.Muon) == keywords(torch.optim.Muon)[1:]
    assert keywords(presets.keras.Muon) == keywords(keras.optimizers.Muon.__init__)[1:]
