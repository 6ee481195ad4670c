"""Mistakes in resuming that would pass in silence by hand, and must be refused by name."""

import copy

import jax
import numpy as np
import pytest

from jaxopt_lessons import presets
from tests.presets import peers
from tests.presets.network import (
    GROUPS,
    MAPPING,
    QKV,
    half_way,
    like,
    network,
)

ours = presets.torch


def remapped(**entries):
    return {"mapping": MAPPING | {f"{name}.kernel": entry for name, entry in entries.items()}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (remapped(square="square.weight"), r"'square\.kernel' does not hold the values"),
        (remapped(late="late.weight"), r"'late\.kernel' has shape \(3, 2\).*\(2, 3\)"),
        (remapped(late="lat.weight"), r"no 'lat\.weight'.*No leaf takes.*'late\.weight'"),
        (remapped(k=QKV["q.kernel"]), r"each entry of 'qkv\.weight' once"),
        (remapped(typo="x"), r"mapping has 'typo\.kernel'"),
        ({"frozen": "nothing.*"}, r"frozen: 'nothing\.\*' matches none"),
        ({"model": None}, r"no 'outside\.weight'.*frozen"),
        ({"scheduler": None}, "initial_lr, so a scheduler drives it"),
        ({"steps_per_epoch": 5}, "20 updates at steps_per_epoch=5 are not in .* epoch 20"),
        ({"lr": 0.1}, "scheduler or lr, not both"),
    ],
)
def test_live_mistakes_are_named(torch, changes, message):
    model, optimizer, scheduler, params = half_way(torch)
    right = {"model": model, "mapping": MAPPING, "scheduler": scheduler}
    with pytest.raises(ValueError, match=message):
        ours.from_optimizer(optimizer, params, **right | changes)


@pytest.mark.parametrize(
    ("spoil", "changes", "message"),
    [
        (None, {"names": None}, "does not name its parameters"),
        (None, {"names": ["a"]}, "one distinct name for each of the optimizer's 6"),
        (None, {"frozen": "outside.*", "optimizer": "RMSprop"}, "'amsgrad', 'betas'"),
        (None, {"optimizer": "LBFGS"}, r"Use optax\.lbfgs"),
        (None, remapped(square="square.weight"), "whether transposed or not"),
        (lambda saved: saved["state"][0].pop("step"), {}, "keeps .*'step' for 'square.bias'"),
        (lambda saved: saved["state"][0].update(extra=1), {}, "state has .*'extra'"),
        (lambda saved: saved["param_groups"][1].update(lr_scale=2), {}, "'lr_scale'"),
        (lambda saved: saved["param_groups"][1].update(lr=0.01), {}, "Group 1 has lr=0.01, but"),
        (lambda saved: saved["param_groups"][0].pop("decoupled_weight_decay"), {}, "optimizer="),
    ],
)
def test_saved_mistakes_are_named(torch, spoil, changes, message):
    _, optimizer, scheduler, params = half_way(torch)
    saved = copy.deepcopy(optimizer.state_dict())
    if spoil:
        spoil(saved)
    right = {"names": GROUPS[0] + GROUPS[1], "mapping": MAPPING, "scheduler": scheduler}
    with pytest.raises(ValueError, match=message):
        ours.from_state_dict(
            saved, params, **right | {"frozen": ["still.*", "outside.*"]} | changes
        )


def test_a_saved_parameter_without_updates_is_ambiguous(torch):
    model, optimizer, scheduler, params = half_way(torch)
    known = {"names": GROUPS[0] + GROUPS[1], "weights": model.state_dict(), "mapping": MAPPING}
    with pytest.raises(ValueError, match=r"'still\.weight' have had no update"):
        ours.from_state_dict(optimizer.state_dict(), params, scheduler=scheduler, **known)


def test_weights_that_are_ambiguous_or_left_behind_are_refused(torch):
    model, _ = network(torch)
    with pytest.raises(ValueError, match="whether transposed or not"):
        ours.import_weights(model, like(), **remapped(square="square.weight"))
    fewer = {name: leaves for name, leaves in like().items() if name != "late"}
    with pytest.raises(ValueError, match=r"No leaf takes the source's 'late\.weight'"):
        ours.import_weights(model, fewer, MAPPING)
    assert ours.import_weights(model, fewer, MAPPING, unused="late.*").keys() == fewer.keys()


def test_an_unsupported_scheduler_is_refused_and_replaced_by_a_schedule(torch):
    tensors, gradients = peers.as_tensors(torch, peers.start()), peers.gradients(steps=10)
    optimizer = torch.optim.SGD(tensors.values(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda k: 0.9**k)
    half = peers.follow_torch(optimizer, tensors, gradients, scheduler)
    for form in (scheduler, scheduler.state_dict()):
        with pytest.raises(ValueError, match=r"no LambdaLR.*give lr="):
            ours.from_optimizer(optimizer, half, scheduler=form)
    with pytest.raises(ValueError, match="SGD does not count updates"):
        ours.from_optimizer(optimizer, half, lr=ours.ExponentialLR(0.1, 0.9))
    tx, state = ours.from_optimizer(optimizer, half, lr=ours.ExponentialLR(0.1, 0.9), step=10)
    theirs = peers.follow_torch(optimizer, tensors, gradients, scheduler)
    peers.assert_follows(peers.follow(tx, half, gradients, state)[0], theirs, half)


def test_export_refuses_other_settings_and_stale_weights(torch):
    params = peers.start()
    tensors, state = peers.as_tensors(torch, params), ours.Adam().init(params)
    with pytest.raises(ValueError, match=r"needs AMSGradState.*has 'AdamState"):
        ours.to_optimizer(torch.optim.Adam(tensors.items(), amsgrad=True), params, state)
    with pytest.raises(ValueError, match="call export_weights first"):
        ours.to_optimizer(torch.optim.Adam(tensors.items()), jax.tree.map(np.square, params), state)
