"""torch's schedulers against ours: from the start, and picked up from the middle."""

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

from jaxopt_lessons import presets
from tests.presets import peers

RATE = 0.1
CYCLE = {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 7}
CASES = [
    ("StepLR", {"step_size": 7}),
    ("MultiStepLR", {"milestones": [30, 0, 9, 9], "gamma": 0.5}),
    ("ExponentialLR", {"gamma": 0.97}),
    ("ExponentialLR", {"gamma": 0.0}),
    ("ConstantLR", {}),
    ("ConstantLR", {"total_iters": 0}),
    ("LinearLR", {}),
    ("LinearLR", {"start_factor": 1.0, "end_factor": 0.1, "total_iters": 45}),
    ("PolynomialLR", {"total_iters": 49, "power": 0.9}),
    ("CosineAnnealingLR", {"T_max": 17, "eta_min": 0.01}),
    ("CosineAnnealingWarmRestarts", {"T_0": 7}),
    ("CosineAnnealingWarmRestarts", {"T_0": 1, "T_mult": 3, "eta_min": 0.01}),
    ("OneCycleLR", {"max_lr": 0.5, "total_steps": 61}),
    ("OneCycleLR", {"max_lr": 0.5, "total_steps": 60, "pct_start": 0.0, "cycle_momentum": False}),
    ("OneCycleLR", {"max_lr": 0.5, "epochs": 6, "steps_per_epoch": 10, "three_phase": True}),
    ("OneCycleLR", {"max_lr": 0.5, "total_steps": 63, "anneal_strategy": "linear"}),
    ("CyclicLR", CYCLE),
    ("CyclicLR", {**CYCLE, "mode": "triangular2", "step_size_down": 4}),
    ("CyclicLR", {**CYCLE, "mode": "exp_range", "gamma": 0.98, "cycle_momentum": False}),
    ("CyclicLR", {**CYCLE, "scale_fn": lambda cycle: 1 / cycle}),
]
EPOCHS = 60


def ours(name, settings):
    base = () if "max_lr" in settings else (RATE,)
    return getattr(presets.torch, name)(*base, **settings)


def sgd(torch):
    tensors = peers.as_tensors(torch, peers.start())
    return torch.optim.SGD(tensors.items(), lr=RATE, momentum=0.5), tensors


def assert_same_rates(schedule, optimizer, scheduler):
    rates, momenta = [], []
    for _ in range(EPOCHS):
        rates.append(optimizer.param_groups[0]["lr"])
        momenta.append(optimizer.param_groups[0]["momentum"])
        optimizer.step()
        scheduler.step()
    steps = np.arange(EPOCHS, dtype=np.int32)
    np.testing.assert_allclose(schedule(steps), rates, rtol=1e-11, atol=1e-16)
    np.testing.assert_allclose(momenta, getattr(schedule, "momentum", lambda _: 0.5)(steps))
    with jax.enable_x64(False):
        np.testing.assert_allclose(schedule(steps), rates, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(("name", "settings"), CASES, ids=lambda x: x if isinstance(x, str) else "")
def test_rate_and_momentum_at_every_step(torch, name, settings):
    optimizer, _ = sgd(torch)
    scheduler = getattr(torch.optim.lr_scheduler, name)(optimizer, **settings)
    assert_same_rates(ours(name, settings), optimizer, scheduler)


def assert_resumes(optimizer, tensors, scheduler, saved=True):
    """Stop in the middle of an epoch of three updates."""
    gradients, timing = peers.gradients(steps=120), {"steps_per_epoch": 3}
    half = peers.follow_torch(optimizer, tensors, peers.window(gradients, 0, 20), scheduler, 3)
    resumed = presets.torch.from_optimizer(optimizer, half, scheduler=scheduler, step=20, **timing)
    if saved:
        tx, _ = presets.torch.from_state_dict(
            optimizer.state_dict(), half, scheduler=scheduler.state_dict(), step=20, **timing
        )
        assert tx == resumed[0]
    late = peers.window(gradients, 20)
    theirs = peers.follow_torch(optimizer, tensors, late, scheduler, 3, done=20)
    peers.assert_follows(peers.follow(resumed[0], half, late, resumed[1])[0], theirs, half)


@pytest.mark.parametrize(("name", "settings"), CASES, ids=lambda x: x if isinstance(x, str) else "")
def test_resume_with_epochs(torch, name, settings):
    optimizer, tensors = sgd(torch)
    scheduler = getattr(torch.optim.lr_scheduler, name)(optimizer, **settings)
    assert_resumes(optimizer, tensors, scheduler, saved="scale_fn" not in settings)


SEQUENCE = [
    ("LinearLR", {"start_factor": 0.01, "total_iters": 5}),
    ("CosineAnnealingLR", {"T_max": 12}),
    ("StepLR", {"step_size": 4, "gamma": 0.5}),
    ("CosineAnnealingWarmRestarts", {"T_0": 3, "T_mult": 2}),
]


@pytest.mark.parametrize("milestones", [[5, 15, 25], [0, 3, 30]])
def test_sequence(torch, milestones):
    def make():
        optimizer, tensors = sgd(torch)
        real = torch.optim.lr_scheduler
        parts = [getattr(real, name)(optimizer, **settings) for name, settings in SEQUENCE]
        return optimizer, tensors, real.SequentialLR(optimizer, parts, milestones)

    optimizer, _, scheduler = make()
    schedule = presets.torch.SequentialLR([ours(*case) for case in SEQUENCE], milestones)
    assert_same_rates(schedule, optimizer, scheduler)
    assert_resumes(*make())


@hypothesis.given(
    total=st.integers(EPOCHS, 99),
    share=st.floats(0.05, 0.45),
    three_phase=st.booleans(),
    first=st.integers(1, 9),
    growth=st.integers(1, 5),
)
def test_random_cycles(torch, total, share, three_phase, first, growth):
    one_cycle = {
        "max_lr": 0.3,
        "total_steps": total,
        "pct_start": share,
        "three_phase": three_phase,
    }
    for name, settings in [
        ("OneCycleLR", one_cycle),
        ("CosineAnnealingWarmRestarts", {"T_0": first, "T_mult": growth}),
        ("CyclicLR", {**CYCLE, "step_size_up": first, "step_size_down": growth}),
    ]:
        test_rate_and_momentum_at_every_step(torch, name, settings)


@hypothesis.given(
    settings=st.fixed_dictionaries(
        {
            "mode": st.sampled_from(["min", "max"]),
            "factor": st.floats(0.1, 0.9),
            "patience": st.integers(0, 3),
            "threshold": st.floats(0, 0.3),
            "threshold_mode": st.sampled_from(["rel", "abs"]),
            "cooldown": st.integers(0, 3),
            "min_lr": st.sampled_from([0, 0.01]),
            "eps": st.sampled_from([1e-8, 1e-3]),
        }
    ),
    seed=st.integers(0, 99),
)
def test_plateau(torch, settings, seed):
    optimizer, _ = sgd(torch)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, **settings)
    state = presets.torch.SGD(presets.torch.ReduceLROnPlateau(RATE, **settings)).init({})
    metrics = np.random.default_rng(seed).normal(size=40).cumsum()
    metrics[20] = np.nan
    for metric in metrics:
        scheduler.step(metric)
        state = presets.torch.step_scheduler(state, metric)
        assert float(state.plateau.lr) == pytest.approx(optimizer.param_groups[0]["lr"], rel=1e-12)


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_plateau_with_groups_there_and_back(torch, name):
    def make(arrays):
        tensors = peers.as_tensors(torch, arrays)
        groups = [{"params": [tensors["bias"]], "lr": 0.3}, {"params": [tensors["kernel"]]}]
        optimizer = getattr(torch.optim, name)(groups, lr=RATE)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau
        return optimizer, tensors, plateau(optimizer, "min", 0.5, 2, min_lr=[0.1, 0], cooldown=1)

    def train(optimizer, tensors, scheduler, epochs):
        for _ in range(epochs):
            end = peers.follow_torch(optimizer, tensors, gradients)
            scheduler.step(1.0)
        return end

    gradients, run = peers.gradients(steps=3), make(peers.start())
    params = half = train(*run, 6)
    tx, state = presets.torch.from_optimizer(run[0], half, scheduler=run[2])
    for _ in range(5):
        params, state = peers.follow(tx, params, gradients, state)
        state = presets.torch.step_scheduler(state, 1.0)
    back = make(jax.tree.map(np.array, params))
    presets.torch.to_optimizer(back[0], params, state, scheduler=back[2])
    peers.assert_follows(train(*back, 7), train(*run, 12), half)
