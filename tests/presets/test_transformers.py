"""transformers' schedulers and Adafactor against the real ones, in float64."""

import inspect

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

from jaxopt_lessons import presets
from tests.presets import peers
from tests.presets.network import random_gradients

ours = presets.transformers
SCHEDULES = [
    *((name, {}) for name in ("linear", "cosine", "cosine_with_restarts", "polynomial")),
    *((name, {}) for name in ("constant", "constant_with_warmup", "inverse_sqrt")),
    ("cosine", {"num_cycles": 1.5}),
    ("cosine_with_restarts", {"num_cycles": 3}),
    ("polynomial", {"lr_end": 0.01, "power": 2.5}),
    ("inverse_sqrt", {"timescale": 7}),
    ("cosine_with_min_lr", {"min_lr": 0.01}),
    ("cosine_with_min_lr", {"min_lr_rate": 0.2, "num_cycles": 1}),
    ("cosine_warmup_with_min_lr", {"min_lr": 0.01}),
    ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.2, "warmup_lr_rate": 0.3}),
    ("warmup_stable_decay", {"num_decay_steps": 9}),
    ("warmup_stable_decay", {"num_decay_steps": 0, "warmup_type": "cosine", "min_lr_ratio": 0.1}),
    (
        "warmup_stable_decay",
        {"num_decay_steps": 5, "warmup_type": "1-sqrt", "decay_type": "linear"},
    ),
    ("warmup_stable_decay", {"num_decay_steps": 5, "decay_type": "1-sqrt", "min_lr_ratio": 0.1}),
]


def sgd(torch):
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)


@pytest.mark.parametrize(("name", "options"), SCHEDULES, ids=peers.label)
@hypothesis.settings(max_examples=6)
@hypothesis.given(warmup=st.integers(0, 20), total=st.integers(1, 50))
def test_the_rate_at_every_step(torch, transformers, name, options, warmup, total):
    hypothesis.assume(name != "polynomial" or warmup != total)  # transformers divides by 0
    optimizer, rates = sgd(torch), []
    scheduler = transformers.get_scheduler(name, optimizer, warmup, total, options)
    for _ in range(60):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    schedule = ours.get_scheduler(transformers.SchedulerType(name), 0.1, warmup, total, options)
    steps = np.arange(60, dtype=np.int32)
    np.testing.assert_allclose(schedule(steps), rates, rtol=1e-11, atol=1e-15)
    with jax.enable_x64(False):
        np.testing.assert_allclose(schedule(steps), rates, rtol=1e-5, atol=2e-6)


def test_every_type_is_tested(transformers):
    tested = {name for name, _ in SCHEDULES} | {"reduce_lr_on_plateau", "greedy"}
    assert tested == {kind.value for kind in transformers.SchedulerType}


COMMON = {
    "mode": st.sampled_from(["min", "max"]),
    "factor": st.floats(0.3, 0.9),
    "patience": st.integers(0, 2),
    "threshold": st.floats(0, 0.3),
    "threshold_mode": st.sampled_from(["rel", "abs"]),
    "cooldown": st.integers(0, 2),
    "min_lr": st.sampled_from([0.001, 0.05]),
}
GREEDY = {
    "warmup": st.integers(0, 2),
    "max_lr": st.sampled_from([0.15, 1.0]),
    "smooth": st.booleans(),
    "window_size": st.just(4),
    "reset_start": st.integers(1, 3),
}


@pytest.mark.parametrize("name", ["greedy", "reduce_lr_on_plateau"])
@hypothesis.given(data=st.data(), seed=st.integers(0, 99))
def test_schedulers_that_follow_a_metric(torch, transformers, name, data, seed):
    options = data.draw(st.fixed_dictionaries(COMMON | (GREEDY if name == "greedy" else {})))
    optimizer = sgd(torch)
    scheduler = transformers.get_scheduler(name, optimizer, scheduler_specific_kwargs=options)
    state = presets.torch.SGD(ours.get_scheduler(name, 0.1, None, None, options)).init({})
    for metric in np.random.default_rng(seed).normal(size=60).cumsum():
        scheduler.step(metric)
        state = ours.step_scheduler(state, metric)
        assert float(state.plateau.lr) == pytest.approx(optimizer.param_groups[0]["lr"], rel=1e-12)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"warmup_init": True, "weight_decay": 0.5, "eps": (1e-9, 0.9)},
        {"lr": 0.02, "relative_step": False, "scale_parameter": False, "weight_decay": 0.1},
        {"beta1": 0.8, "clip_threshold": 0.7, "decay_rate": -0.5, "weight_decay": 0.1},
    ],
    ids=peers.label,
)
def test_adafactor_from_the_start_and_there_and_back(torch, transformers, settings):
    rng = np.random.default_rng(0)
    origin = {
        k: rng.normal(size=x) for k, x in {"b": (3,), "w": (4, 3), "stack": (2, 3, 3)}.items()
    }
    mapping, gradients = {"w": ("w", presets.kernel)}, random_gradients(origin, 1, 20)

    def turned(tree):
        return {**tree, "w": np.asarray(tree["w"]).swapaxes(-1, -2)}

    def start(weights):
        tensors = peers.as_tensors(torch, weights)
        return transformers.Adafactor(tensors.items(), **settings), tensors, gradients

    run = start(origin)
    half = peers.follow_torch(*run)
    peers.assert_follows(
        peers.follow(ours.Adafactor(**settings), origin, gradients)[0], half, origin, 1e-9
    )
    tx, state = presets.torch.from_optimizer(run[0], turned(half), mapping=mapping)
    assert (
        presets.torch.from_state_dict(run[0].state_dict(), turned(half), mapping=mapping)[0] == tx
    )
    params, state = peers.follow(tx, turned(half), turned(gradients), state)
    end = peers.follow_torch(*run)
    peers.assert_follows(turned(params), end, half)
    again = start(end)
    presets.torch.to_optimizer(again[0], params, state, mapping=mapping)
    peers.assert_follows(peers.follow_torch(*again), peers.follow_torch(*run), end)


def test_keywords_and_defaults_are_the_sources(transformers):
    def defaults(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    theirs = defaults(transformers.Adafactor)[1:]
    assert defaults(ours.Adafactor)[: len(theirs)] == theirs
    assert defaults(ours.greedy.GreedyLR)[1:] == defaults(transformers.optimization.GreedyLR)[1:]
    theirs = dict(defaults(transformers.TrainingArguments))
    differing = {key for key, x in ours.recipe.DEFAULTS.items() if theirs.get(key) != x}
    assert differing <= {"optim"}  # its fused kernel takes the same steps


@pytest.mark.parametrize("size", [0.0, 1e-7, 1e-5, 1.0])
def test_clipping_is_torchs_also_for_tiny_gradients(torch, size):
    gradient, tensor = size * np.array([3.0, 4.0]), torch.zeros(2, requires_grad=True)
    tensor.grad = torch.tensor(gradient)
    torch.nn.utils.clip_grad_norm_([tensor], 1e-6)
    tx = ours.from_arguments(optim="sgd", learning_rate=1.0, max_steps=9, max_grad_norm=1e-6)
    update, _ = tx.update({"w": gradient}, tx.init({"w": gradient}), {"w": gradient})
    np.testing.assert_allclose(-update["w"], tensor.grad.numpy(), rtol=1e-12)


def first_state(**keywords):
    return ours.from_arguments(max_steps=9, **keywords).init({"bn1": {"weight": np.ones(2)}})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ours.get_scheduler("cosin", 0.1), "no scheduler 'cosin'. It has linear, cosine"),
        (lambda: ours.get_scheduler("linear", 0.1, 5), "needs num_training_steps"),
        (lambda: ours.get_scheduler("linear", 0.1, -5, 9), "num_warmup_steps must be in"),
        (lambda: ours.get_scheduler("cosine", 0.1, 1, 9, {"cycles": 1}), "does not take 'cycles'"),
        (lambda: ours.get_scheduler("cosine_with_min_lr", 0.1, 1, 9), "one of min_lr and"),
        (lambda: ours.get_scheduler("linear", presets.torch.SGD(), 1, 9), "must be a rate"),
        (lambda: ours.Adafactor(0.1), "lr with relative_step=False"),
        (lambda: ours.from_arguments(), "max_steps, or batches_per_epoch"),
        (lambda: first_state(learning_rat=0.1), "does not take 'learning_rat'"),
        (lambda: first_state(optim="adamw_bnb_8bit"), "no optim='adamw_bnb_8bit'"),
        (lambda: first_state(adam_beta2=1.5), "adam_beta2 must be in"),
        (lambda: first_state(weight_decay=0.1), "'bn1.weight' unless .* no_decay="),
    ],
)
def test_refusals(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
