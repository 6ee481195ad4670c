"""The calls that a torch user writes first: each follows torch, or says what to write instead."""

import jax
import numpy as np
import optax
import pytest

import jaxopt_lessons as jl
from jaxopt_lessons.transforms.layout import is_packed
from tests import support
from tests.presets import peers

ours = jl.presets.torch
CYCLES = {
    "OneCycleLR": {"max_lr": 0.1, "total_steps": 12},
    "CyclicLR": {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 3},
}


@pytest.mark.parametrize("name", CYCLES)
@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [("SGD", {}), ("SGD", {"nesterov": True}), ("SGD", {"dampening": 0.3}), ("RMSprop", {})],
)
def test_a_momentum_that_cycles_down_to_zero(torch, name, optimizer, settings):
    cycle = CYCLES[name] | {"base_momentum": 0.0}
    cycle |= {"pct_start": 0.25, "anneal_strategy": "linear"} if name == "OneCycleLR" else {}
    origin, gradients = peers.start(), peers.gradients(steps=10)
    tensors = peers.as_tensors(torch, origin)
    theirs = getattr(torch.optim, optimizer)(tensors.values(), momentum=0.5, **settings)
    scheduler = getattr(torch.optim.lr_scheduler, name)(theirs, **cycle)
    end = peers.follow_torch(theirs, tensors, gradients, scheduler)

    tx = getattr(ours, optimizer)(getattr(ours, name)(**cycle), momentum=0.5, **settings)
    assert (
        support.compute_relative_distance(peers.follow(tx, origin, gradients)[0], end, origin)
        < 1e-10
    )


@pytest.mark.parametrize("name", CYCLES)
def test_inject_hyperparams_cannot_drop_a_cycled_momentum(torch, name):
    origin, gradients = peers.start(), peers.gradients(steps=10)
    tensors = peers.as_tensors(torch, origin)
    optimizer = torch.optim.SGD(tensors.values(), momentum=0.5)
    scheduler = getattr(torch.optim.lr_scheduler, name)(optimizer, **CYCLES[name])
    theirs = peers.follow_torch(optimizer, tensors, gradients, scheduler)

    cycle, injected = getattr(ours, name)(**CYCLES[name]), optax.inject_hyperparams(ours.SGD)
    with pytest.raises(TypeError, match=r"schedule\.rate .* schedule\.momentum"):
        injected(cycle, momentum=0.5).init(origin)
    tx = injected(cycle.rate, momentum=cycle.momentum)
    peers.assert_follows(support.run_steps(tx, origin, gradients)[0], theirs, origin)
    injected(getattr(ours, name)(**CYCLES[name], cycle_momentum=False)).init(origin)


def test_a_group_is_not_left_out_of_the_schedule(torch):
    origin, gradients = peers.start(), peers.gradients(steps=6)
    tensors = peers.as_tensors(torch, origin)
    groups = [{"params": [tensors["bias"]], "lr": 1.0}, {"params": [tensors["kernel"]]}]
    optimizer = torch.optim.SGD(groups, lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    theirs = peers.follow_torch(optimizer, tensors, gradients, scheduler)

    def grouped(rate):
        groups = [{"params": "bias", "lr": rate, "name": "head"}, {}]
        return ours.param_groups(ours.SGD, groups, lr=ours.StepLR(0.1, 2))

    with pytest.raises(ValueError, match=r"group 0 has lr=1\.0"):
        grouped(1.0)
    tx = grouped(ours.StepLR(1.0, 2))
    peers.assert_follows(peers.follow(tx, origin, gradients)[0], theirs, origin)
    with pytest.raises(ValueError, match=r"one entry per group.*\[1\.0, 0\.1\]"):
        ours.from_optimizer(optimizer, theirs, lr=ours.StepLR(0.1, 2), step=6)


def test_state_from_before_the_first_step_is_kept(torch):
    """torch starts Adagrad's sum from the constructor's value, whatever the group says."""
    origin, gradients = peers.start(), peers.gradients(steps=3)
    tensors = peers.as_tensors(torch, origin)
    group = {"params": tensors.values(), "initial_accumulator_value": 0.5}
    optimizer = torch.optim.Adagrad([group], initial_accumulator_value=2.0)
    tx, state = ours.from_optimizer(optimizer, origin)
    theirs = peers.follow_torch(optimizer, tensors, gradients)
    peers.assert_follows(peers.follow(tx, origin, gradients, state)[0], theirs, origin)


def test_a_run_with_a_fractional_milestone_resumes(torch):
    tensors, gradients = peers.as_tensors(torch, peers.start()), peers.gradients(steps=4)
    optimizer = torch.optim.Adam(tensors.values())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2.5, 6.0, 6.5])
    half = peers.follow_torch(optimizer, tensors, gradients, scheduler)
    tx, state = ours.from_optimizer(optimizer, half, scheduler=scheduler)
    theirs = peers.follow_torch(optimizer, tensors, gradients, scheduler)
    peers.assert_follows(peers.follow(tx, half, gradients, state)[0], theirs, half)


@pytest.mark.parametrize("pending", [True, False])
def test_a_scheduler_one_step_behind_is_ambiguous(torch, pending):
    tensors, gradients = peers.as_tensors(torch, peers.start()), peers.gradients(steps=3)
    optimizer = torch.optim.Adam(tensors.values())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    peers.follow_torch(optimizer, tensors, gradients, scheduler)
    half = peers.follow_torch(optimizer, tensors, peers.window(gradients, 0, 1))
    known = {"scheduler": scheduler, "steps_per_epoch": 1}
    with pytest.raises(ValueError, match=r"step=4 if that call is still to come, or step=3"):
        ours.from_optimizer(optimizer, half, **known)
    tx, state = ours.from_optimizer(optimizer, half, **known, step=3 + pending)
    if pending:
        scheduler.step()
    theirs = peers.follow_torch(optimizer, tensors, gradients, scheduler)
    peers.assert_follows(peers.follow(tx, half, gradients, state)[0], theirs, half)


def test_imported_weights_keep_the_order_that_names_needs(torch):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(11)))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    saved, weights = optimizer.state_dict(), model.state_dict()
    params = ours.import_weights(weights)
    _, state = ours.from_state_dict(saved, params, names=list(params), weights=weights)
    for name, tensor in model.named_parameters():
        np.testing.assert_array_equal(state.mu[name], optimizer.state[tensor]["exp_avg"].numpy())
    with pytest.raises(ValueError, match="names must be in the order"):
        ours.from_state_dict(saved, params, names=sorted(params), weights=weights)


def test_tied_weights_are_one_leaf_and_are_not_overwritten_by_a_twin(torch):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(2)))
    model[1].weight = model[0].weight
    params = ours.import_weights(model.state_dict())
    assert list(params) == [name for name, _ in model.named_parameters()]

    ours.export_weights(model, {"0.weight": np.eye(2), "1.weight": np.eye(2)})
    with pytest.raises(ValueError, match=r"torch ties '0\.weight' and '1\.weight'"):
        ours.export_weights(model, {"0.weight": np.ones((2, 2)), "1.weight": np.zeros((2, 2))})
    np.testing.assert_array_equal(model[0].weight.detach().numpy(), np.eye(2))


@pytest.mark.parametrize("grouped", [False, True])
def test_packed_state_goes_back_to_torch(torch, grouped):
    origin = {**peers.start(), "scale": np.ones(3), "shift": np.zeros(3)}
    gradients = jax.tree.map(lambda x: np.stack([x + 1, x - 2]), origin)
    groups = [["bias", "kernel"], ["scale", "shift"]] if grouped else [list(origin)]
    tx = ours.param_groups(ours.Adam, [{"params": names} for names in groups])
    params, state = peers.follow(jl.packed(tx if grouped else ours.Adam()), origin, gradients)
    assert any(map(is_packed, jax.tree.leaves(state, is_packed)))

    def adam(tensors):
        return torch.optim.Adam([{"params": [(x, tensors[x]) for x in names]} for names in groups])

    tensors = peers.as_tensors(torch, origin)
    optimizer, again = adam(tensors), adam(peers.as_tensors(torch, jax.tree.map(np.array, params)))
    peers.follow_torch(optimizer, tensors, gradients)
    ours.to_optimizer(again, params, state)
    torch.testing.assert_close(again.state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize(
    "call",
    [
        lambda: ours.Adam({"w": jax.numpy.ones(2)}),
        lambda: ours.Adam(iter([jax.numpy.ones(2)])),
        lambda: ours.StepLR(ours.SGD(), 3),
    ],
)
def test_torchs_first_argument_gets_a_short_answer(call):
    with pytest.raises(TypeError, match="Presets take no parameters"):
        call()
