"""Ways in which a moved run once went wrong in silence, or was refused though it was sound."""

import itertools

import hypothesis
import jax
import numpy as np
import optax
import pytest
from hypothesis import strategies as st

from jaxopt_lessons import presets
from tests.presets import peers
from tests.presets.network import random_gradients

ours = presets.torch


def trained(torch, model, groups=None, real=None):
    """An optimizer after three steps, and a check that a `(tx, state)` goes on as it does."""
    tensors = dict(model.named_parameters())
    optimizer = (real or torch.optim.AdamW)(groups or tensors.values())
    gradients = random_gradients(tensors, 0, 3)
    half = peers.follow_torch(optimizer, tensors, gradients)
    saved = jax.tree.map(lambda x: x.clone() if hasattr(x, "clone") else x, optimizer.state_dict())
    weights = model.state_dict()
    weights.update({name: tensor.clone() for name, tensor in weights.items()})
    end = peers.follow_torch(optimizer, tensors, gradients)

    def check(**given):
        tx, state = ours.from_state_dict(saved, half, **given)
        peers.assert_follows(peers.follow(tx, half, gradients, state)[0], end, half)

    return weights, check


def decay_groups(model, decays):
    named = list(model.named_parameters())
    names = [[name for name, x in named if decays(name, x) == flag] for flag in (True, False)]
    first, second = ([model.get_parameter(name) for name in group] for group in names)
    return names, [{"params": first, "weight_decay": 0.3}, {"params": second, "weight_decay": 0.0}]


def test_layers_in_a_files_order(torch):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(12)))
    weights, check = trained(torch, model)
    file = dict(sorted(weights.items()))
    for given in ({"weights": file}, {}):
        with pytest.raises(ValueError, match=r"'11\.weight' before '2\.weight'.*model="):
            check(names=list(file), **given)
    check(model=model, weights=file)
    check(model=model.named_parameters())
    check(names=list(weights), weights=file)


def test_words_in_a_files_order(torch):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2, bias=False) for name in "qkv"})
    weights, check = trained(torch, model)
    file = dict(sorted(weights.items()))
    with pytest.raises(ValueError, match=r"alphabetical order.*model="):
        check(names=list(file), weights=file)
    check(model=model, weights=file)


@pytest.mark.parametrize("with_weights", [True, False])
def test_a_no_decay_group_with_names_in_the_models_order(torch, with_weights):
    nn = torch.nn
    model = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.Linear(3, 3), nn.Linear(3, 1))
    names, groups = decay_groups(model, lambda name, x: x.ndim > 1)
    weights, check = trained(torch, model, groups)
    known = {"weights": weights} if with_weights else {}
    for order in (list(weights), names, names[0] + names[1]):
        check(names=order, **known)
    check(model=model, **known)


def test_groups_that_shapes_cannot_tell_need_a_list_each(torch):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.LayerNorm(3))
    names, groups = decay_groups(model, lambda name, x: "bias" not in name)
    weights, check = trained(torch, model, groups)
    for given in ({"names": list(weights)}, {"model": model}):
        with pytest.raises(ValueError, match=r"could be '.*' or '.*'\. Give names=\[\["):
            check(weights=weights, **given)
    check(names=names, weights=weights)


@hypothesis.given(
    layers=st.lists(st.tuples(st.integers(1, 3), st.integers(0, 2)), min_size=1, max_size=6)
)
def test_a_models_order_is_taken_exactly_if_no_other_fits(torch, layers):
    """Each layer has a size and a group. Group 2 is outside the optimizer."""
    model = torch.nn.ParameterList(torch.zeros(size) for size, _ in layers)
    members = [[i for i, (_, group) in enumerate(layers) if group == g] for g in (0, 1)]
    hypothesis.assume(all(members))
    optimizer = torch.optim.SGD([{"params": [model[i] for i in m]} for m in members], momentum=0.5)
    for index, tensor in enumerate(model):
        tensor.grad = torch.full_like(tensor, index)
    optimizer.step()

    def sizes(groups):
        return [[n for (n, _), at in zip(layers, groups, strict=True) if at == g] for g in (0, 1)]

    right = sizes([group for _, group in layers])
    ways = sum(sizes(way) == right for way in itertools.product(range(3), repeat=len(layers)))
    arguments = optimizer.state_dict(), ours.import_weights(model)
    if ways > 1:
        with pytest.raises(ValueError, match="could be"):
            ours.from_state_dict(*arguments, model=model)
        return
    _, state = ours.from_state_dict(*arguments, model=model)
    for group, indices in zip(state.groups, members, strict=True):
        assert [float(group.trace[str(i)][0]) for i in indices] == indices


def test_a_schedule_must_give_the_saved_rate(torch):
    tensors = peers.as_tensors(torch, peers.start())
    optimizer = torch.optim.Adam(tensors.values(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda k: 0.5**k)
    half = peers.follow_torch(optimizer, tensors, peers.gradients(steps=3), scheduler)
    with pytest.raises(ValueError, match=r"gives 0\.125 after 3 .* is 0\.000125.*new_rate=True"):
        ours.from_optimizer(optimizer, half, lr=lambda k: 0.5**k)
    ours.from_optimizer(optimizer, half, lr=lambda k: 0.5**k, new_rate=True)
    ours.from_optimizer(optimizer, half, lr=optax.exponential_decay(1e-3, 1, 0.5))
    assert ours.from_optimizer(optimizer, half, lr=0.25)[0] == ours.Adam(0.25)


def test_a_float32_schedule_still_fits_near_its_end(torch):
    optimizer = torch.optim.SGD(peers.as_tensors(torch, peers.start()).items())
    optimizer.param_groups[0]["lr"] = 0.5 * (1 + np.cos(np.pi * 0.9999))
    ours.from_optimizer(
        optimizer, peers.start(), lr=optax.cosine_decay_schedule(1, 10_000), step=9999
    )


@pytest.mark.parametrize("scheduled", [False, True])
def test_a_schedule_must_give_kerass_rate(keras, scheduled):
    rate = keras.optimizers.schedules.ExponentialDecay(1e-3, 1, 0.5) if scheduled else 1.25e-4
    optimizer, variables = keras.optimizers.Adam(rate), peers.as_variables(keras, peers.start())
    half = list(peers.follow_keras(optimizer, variables, peers.gradients(steps=3)).values())
    saved = keras.optimizers.serialize(optimizer), [x.numpy() for x in optimizer.variables]
    for resume, source in [
        (presets.keras.from_optimizer, [optimizer]),
        (presets.keras.from_config, saved),
    ]:
        with pytest.raises(ValueError, match=r"gives 0\.125 after 3 .* is 0\.000125"):
            resume(*source, half, learning_rate=lambda k: 0.5**k)
        resume(*source, half, learning_rate=lambda k: 0.5**k, new_rate=True)
        resume(*source, half, learning_rate=lambda k: 1e-3 * 0.5**k)


PARTS = [
    ("StepLR", {"step_size": 3, "gamma": 0.8}),
    ("ExponentialLR", {"gamma": 0.95}),
    ("MultiStepLR", {"milestones": [2, 9], "gamma": 0.5}),
    ("ConstantLR", {"factor": 0.4, "total_iters": 4}),
    ("LinearLR", {"start_factor": 0.1, "total_iters": 8}),
    ("PolynomialLR", {"total_iters": 30, "power": 2.0}),
    ("CosineAnnealingLR", {"T_max": 11}),
    ("CosineAnnealingLR", {"T_max": 7, "eta_min": 0.01}),
]


@pytest.mark.slow
@hypothesis.settings(max_examples=3)
@hypothesis.example(parts=PARTS[:2], chained=False)
@hypothesis.example(parts=[PARTS[4], PARTS[6]], chained=True)
@hypothesis.example(parts=[PARTS[7], PARTS[0]], chained=False)
@hypothesis.given(
    parts=st.lists(st.sampled_from(PARTS), min_size=2, max_size=3), chained=st.booleans()
)
def test_several_schedulers_on_one_optimizer(torch, parts, chained):
    real, gradients = torch.optim.lr_scheduler, peers.gradients(steps=12)

    def start(weights):
        tensors = peers.as_tensors(torch, weights)
        optimizer = torch.optim.Adam(tensors.items(), lr=0.1)
        schedulers = [getattr(real, name)(optimizer, **settings) for name, settings in parts]
        both = real.ChainedScheduler(schedulers)
        return (optimizer, tensors, gradients, both), both if chained else schedulers

    origin = peers.start()
    run, scheduler = start(origin)
    half = peers.follow_torch(*run)
    rate = ours.ChainedScheduler([getattr(ours, name)(0.1, **settings) for name, settings in parts])
    tx, state = ours.from_optimizer(run[0], half, scheduler=scheduler)
    saved = scheduler.state_dict() if chained else [each.state_dict() for each in scheduler]
    assert ours.from_state_dict(run[0].state_dict(), half, scheduler=saved)[0] == tx
    peers.assert_follows(peers.follow(ours.Adam(rate), origin, gradients)[0], half, origin)
    params, state = peers.follow(tx, half, gradients, state)
    end = peers.follow_torch(*run)
    peers.assert_follows(params, end, origin)

    again, scheduler = start(end)
    ours.to_optimizer(again[0], params, state, scheduler=scheduler, steps_per_epoch=1)
    assert again[0].param_groups[0]["lr"] == pytest.approx(run[0].param_groups[0]["lr"])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda real, o: real.CosineAnnealingWarmRestarts(o, 5), "overwrite the rate"),
        (lambda real, o: real.ReduceLROnPlateau(o), "must be the only scheduler"),
        (lambda real, o: real.StepLR(o, 5, last_epoch=3), "must step together"),
    ],
)
def test_schedulers_that_cannot_be_joined_are_named(torch, second, message):
    real, optimizer = (
        torch.optim.lr_scheduler,
        torch.optim.Adam(peers.as_tensors(torch, peers.start()).items()),
    )
    schedulers = [real.ExponentialLR(optimizer, 0.9), second(real, optimizer)]
    with pytest.raises(ValueError, match=message):
        ours.from_optimizer(optimizer, peers.start(), scheduler=schedulers, steps_per_epoch=1)


def test_an_extra_or_a_missing_attribute_of_a_scheduler_is_named(torch):
    optimizer = torch.optim.Adam(peers.as_tensors(torch, peers.start()).items())
    saved = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10).state_dict()
    with pytest.raises(ValueError, match="OneCycleLR's keys, but also 'note'"):
        ours.from_optimizer(optimizer, peers.start(), scheduler={**saved, "note": 1})
    del saved["_schedule_phases"]
    with pytest.raises(ValueError, match=r"OneCycleLR's phases, .* _schedule_phases"):
        ours.from_optimizer(optimizer, peers.start(), scheduler=saved, steps_per_epoch=1)


def test_a_step_hook_is_not_left_behind_in_silence(torch):
    optimizer = torch.optim.Adam(peers.as_tensors(torch, peers.start()).items())
    with optimizer.register_step_post_hook(print), pytest.raises(ValueError, match="step hook"):
        ours.from_optimizer(optimizer, peers.start())
    ours.from_optimizer(optimizer, peers.start())


def test_a_weight_that_keras_clips_as_a_whole_cannot_be_split(keras):
    optimizer, weight = keras.optimizers.Adam(clipnorm=1.0), np.arange(4.0)
    optimizer.build([keras.Variable(weight, name="w")])
    mapping = {"a": ("w", lambda x: x[:2]), "b": ("w", lambda x: x[2:])}
    with pytest.raises(ValueError, match="clipnorm works on 'w' as a whole"):
        presets.keras.from_optimizer(optimizer, {"a": weight[:2], "b": weight[2:]}, mapping=mapping)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Adadelta", {"rho": 1.0}),
        ("RMSprop", {"alpha": 1.0, "lr": 1e-10}),
        ("RMSprop", {"momentum": 1.1}),
        ("SGD", {"momentum": 1.1, "nesterov": True}),
        ("SGD", {"momentum": 0.9, "dampening": 0.0}),
        ("SGD", {"momentum": 0.9, "dampening": 1.0}),
        ("ASGD", {"t0": -1}),
    ],
    ids=peers.label,
)
def test_ranges_are_torchs(torch, name, settings):
    origin, gradients = peers.start(), peers.gradients(steps=20)
    tensors = peers.as_tensors(torch, origin)
    theirs = peers.follow_torch(
        getattr(torch.optim, name)(tensors.values(), **settings), tensors, gradients
    )
    peers.assert_follows(
        peers.follow(getattr(ours, name)(**settings), origin, gradients)[0], theirs, origin
    )


@pytest.mark.parametrize("dampening", [-0.5, 1.5])
def test_dampening_out_of_range_is_rejected_as_in_torch(torch, dampening):
    with pytest.raises(ValueError, match="dampening"):
        torch.optim.SGD([torch.zeros(1)], momentum=0.9, dampening=dampening)
    with pytest.raises(ValueError, match=r"torch\.SGD: dampening must be in \[0, 1\]"):
        ours.SGD(momentum=0.9, dampening=dampening)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Adadelta", {"rho": 1.0}),
        ("RMSprop", {"rho": 1.0, "momentum": 1.0, "centered": True}),
        ("Adamax", {"beta_2": 1.0}),
        ("Lion", {"beta_2": 1.0}),
    ],
    ids=peers.label,
)
def test_ranges_are_kerass(keras, name, settings):
    origin, gradients = peers.start(), peers.gradients(steps=20)
    optimizer, tx = (
        getattr(module, name)(**settings) for module in (keras.optimizers, presets.keras)
    )
    theirs = peers.follow_keras(optimizer, peers.as_variables(keras, origin), gradients)
    peers.assert_follows(peers.follow(tx, origin, gradients)[0], theirs, origin)
