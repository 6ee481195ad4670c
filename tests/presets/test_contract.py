"""What presets promise with no framework installed: they are values, compose, and refuse."""

import functools
import inspect
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxopt_lessons as jl
from jaxopt_lessons.presets import keras, timm, torch, transformers
from tests import support


def sequence(rate):
    parts = [torch.LinearLR(rate), torch.CosineAnnealingLR(rate, 9)]
    return torch.SequentialLR(parts, [2], steps_per_epoch=2)


def grouped(rate):
    groups = [{"params": "bias", "lr": torch.ReduceLROnPlateau(rate)}, {}]
    return torch.param_groups(torch.NAdam, groups, lr=sequence(rate))


MAKERS = {
    "cycled": lambda rate: torch.SGD(torch.OneCycleLR(rate, 9), maximize=True),
    "grouped": grouped,
    "clipped": lambda rate: keras.AdamW(
        keras.CosineDecayRestarts(rate, 3),
        clipnorm=1.0,
        mask=keras.exclude_from_weight_decay(["bias"]),
    ),
    "chained": lambda rate: torch.Adamax(
        torch.ChainedScheduler([torch.StepLR(rate, 2), torch.CosineAnnealingLR(rate, 3, 0.01)])
    ),
    "warmed up": lambda rate: torch.Adagrad(transformers.get_scheduler("cosine", rate, 1, 9)),
    "corrected": lambda rate: timm.RMSpropTF(
        rate, weight_decay=0.1, decoupled_decay=True, corrected_weight_decay=True
    ),
}
PARAMS, GRADIENTS = support.generate_tree(0), support.generate_tree(1, steps=4)


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_preset_is_a_value(make):
    tx = make(0.1)
    assert tx == make(0.1) == pickle.loads(pickle.dumps(tx)) != make(0.2)
    assert hash(tx) == hash(make(0.1))

    traces = []

    @jax.jit
    def run(tx):
        traces.append(tx)
        return support.run_steps(optax.chain(optax.identity(), tx), PARAMS, GRADIENTS)

    (first, _), (second, _) = run(tx), run(make(0.2))
    assert len(traces) == 1
    assert not np.allclose(support.flatten_to_float64(first), support.flatten_to_float64(second))


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_state_restores(make, tmp_path):
    state = jax.tree.map(lambda x: x + 1, make(0.1).init(PARAMS))
    blank = jax.tree.map(jnp.zeros_like, state)
    with ocp.StandardCheckpointer() as saver:
        saver.save(tmp_path / "state", state)
        saver.wait_until_finished()
        from_orbax = saver.restore(tmp_path / "state", blank)
    for restored in from_orbax, serialization.from_bytes(blank, serialization.to_bytes(state)):
        jax.tree.map(np.testing.assert_array_equal, restored, state)


@pytest.mark.parametrize(
    ("preset", "settings"),
    [
        (torch.SGD, {"lr": 0.1}),
        (torch.SGD, {"momentum": 0.9, "nesterov": True}),
        (torch.Adagrad, {"lr": torch.StepLR(0.1, 2)}),
        (keras.RMSprop, {"learning_rate": 0.1, "clipvalue": 0.5}),
    ],
)
def test_inject_hyperparams(preset, settings):
    injected = optax.inject_hyperparams(preset)(**settings)
    ours, plain = (
        support.run_steps(tx, PARAMS, GRADIENTS)[0] for tx in (injected, preset(**settings))
    )
    assert support.compute_relative_distance(ours, plain, PARAMS) < 1e-4


def test_half_precision_options_reach_the_rule():
    params = support.generate_tree(0, "bfloat16")
    for preset, rule in [(torch.Adam, jl.adam), (keras.SGD, jl.sgd)]:
        ours, plain = (
            support.apply_step(tx, params, tx.init(params), params)
            for tx in (make(1e-3, state_dtype="bfloat16") for make in (preset, rule))
        )
        jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), ours, plain)


def test_clipping_does_not_overflow_in_float16():
    tx, params = keras.SGD(1.0, global_clipnorm=5.0), jnp.zeros(2, "float16")
    updates, _ = tx.update(jnp.array([3e3, 4e3], "float16"), tx.init(params), params)
    np.testing.assert_array_equal(updates, np.float16([-3, -4]), strict=True)


@pytest.mark.parametrize("limit", [0.0, 1.0])
def test_clipping_has_a_slope_at_a_zero_gradient(limit):
    tx = keras.SGD(1.0, clipnorm=limit)
    assert jax.grad(lambda gradient: tx.update(gradient, tx.init(0.0))[0])(0.0) == -1


def test_value_steps_the_plateau_scheduler_inside_a_chain():
    tx = optax.chain(optax.identity(), torch.SGD(torch.ReduceLROnPlateau(1.0, "min", 0.5, 0)))
    state, rates = tx.init(1.0), []
    for loss in (3.0, 2.0, 2.0, 2.0):
        update, state = tx.update(1.0, state, value=loss)
        rates.append(-float(update))
    assert rates == [1, 1, 1, 0.5]


def test_slow_decay_keeps_its_digits_in_float32():
    rate = torch.ExponentialLR(1.0, 0.99999)(500_000)
    assert float(rate) == pytest.approx(0.99999**500_000, rel=1e-6)


def test_one_cycle_holds_its_final_rate():
    schedule = torch.OneCycleLR(1.0, 10, anneal_strategy="linear", final_div_factor=4)
    assert float(schedule(1000)) == pytest.approx(0.01, rel=1e-4)


def test_arguments_that_the_source_does_not_read_are_not_checked():
    torch.CyclicLR(0, 1, mode="own", scale_fn=jnp.sqrt, cycle_momentum=False, base_momentum=None)
    torch.OneCycleLR(0.1, total_steps=9, epochs=0)
    keras.SGD(ema_momentum=None)
    keras.CosineDecay(0.1, 9, warmup_steps=None)
    transformers.get_scheduler("constant_with_warmup", 0.1, 2, num_training_steps=-1)


def test_signatures_do_not_show_the_checks():
    for module in (keras, timm, torch, transformers):
        for name in module.__all__:
            assert "Annotated" not in str(inspect.signature(getattr(module, name)))


def init_groups(*groups):
    return torch.param_groups(torch.SGD, groups).init(PARAMS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torch.Adam(betas=(0.9, 1.5)), r"torch\.Adam: betas\[1\] .* \[0, 1\), got 1\.5"),
        (lambda: torch.Adam(betas=0.9), r"torch\.Adam: betas must be a sequence"),
        (lambda: torch.RMSprop(alpha=-1), r"torch\.RMSprop: alpha must be in \[0, inf\), got -1"),
        (lambda: torch.SGD(nesterov=True), "nesterov needs momentum"),
        (lambda: torch.SGD(0.1, 0.9, 0.5, nesterov=True), r"dampening=0\.5"),
        (lambda: torch.Adagrad(torch.OneCycleLR(0.1, 9)), "cycle_momentum=False"),
        (lambda: torch.StepLR(0.1, 0), r"torch\.StepLR: step_size must be in \[1, inf\), got 0"),
        (lambda: torch.StepLR(0.1, 2, last_epoch=7), "last_epoch must be -1"),
        (lambda: torch.MultiStepLR(0.1, [2.5]), r"milestones\[0\] must be an integer"),
        (lambda: torch.SequentialLR([torch.CyclicLR(0, 1)], []), "cycles momentum"),
        (lambda: jl.sgd(torch.ReduceLROnPlateau(0.1)).init(PARAMS), "reduce_on_plateau"),
        (lambda: torch.step_scheduler(torch.SGD().init(PARAMS), 1.0), "no ReduceLROnPlateau"),
        (lambda: torch.LBFGS, r"no LBFGS\. Use optax\.lbfgs"),
        (lambda: torch.Adafactor(eps=1e-30), r"torch\.Adafactor: eps must be a sequence"),
        (lambda: torch.Adafactor(beta2_decay=0.8), r"beta2_decay must be in \(-inf, 0\]"),
        (lambda: torch.Adafactor().init(jnp.ones(2, complex)), "no sound rule for complex"),
        (lambda: torch.Rprop(etas=(1.2, 0.5)), r"torch\.Rprop: etas\[0\] must be in \[0, 1\]"),
        (lambda: keras.Ftrl(learning_rate_power=0.5), "learning_rate_power must be in"),
        (lambda: init_groups({"params": "bias"}), "no group has 'kernel'"),
        (lambda: init_groups({"params": "*"}, {"params": "bias"}), "'bias' must be in one group"),
        (lambda: init_groups({"params": "bais"}, {}), "'bais' matches none of 'bias', 'kernel'"),
        (lambda: keras.Adam(epsilon=-1.0), r"keras\.Adam: epsilon must be in \[0, inf\), got -1"),
        (lambda: keras.Adam(clipnorm=1.0, clipvalue=1.0), "clipnorm and clipvalue"),
        (lambda: keras.SGD(gradient_accumulation_steps=1), r"steps must be in \[2, inf\), got 1"),
        (lambda: keras.SGD(use_ema=True, ema_momentum=2), r"ema_momentum must be in \[0, 1\]"),
        (lambda: keras.SGD(loss_scale_factor=8.0), r"optax\.scale"),
        (lambda: keras.SGD(loss_scale_factor=8.0), r"loss_scale_factor is not supported"),
        (lambda: keras.Adam().init(jnp.ones(2, complex)), "split_real_and_imaginary"),
        (lambda: MAKERS["corrected"](torch.StepLR(0.1, 2)), "needs max_lr_snapshot"),
        (lambda: MAKERS["corrected"](jnp.array(0.1)), "needs max_lr_snapshot"),
        (lambda: torch.Adam(betas=(0.9,)), r"torch\.Adam: betas must be a pair"),
        (lambda: torch.Adam(beta=0.9), r"Adam\(\) got an unexpected keyword argument 'beta'"),
        (lambda: torch.CyclicLR(0, 1, mode="own"), r"torch\.CyclicLR: mode must be one of"),
        (lambda: keras.PiecewiseConstantDecay([2, 1], [3, 2, 1]), "boundaries must not decrease"),
    ],
)
def test_refusals_use_the_sources_names(call, message):
    with pytest.raises((ValueError, TypeError, AttributeError), match=message):
        call()


def test_presets_and_saved_state_need_no_framework():
    program = """
import sys, numpy as np, jaxopt_lessons as jl
group = dict(lr=0.5, momentum=0.5, params=[0], param_names=["w"])
saved = dict(state={0: dict(momentum_buffer=np.float32([4]))}, param_groups=[group])
params = dict(w=np.float32([2]))
tx, state = jl.presets.torch.from_state_dict(saved, params, optimizer="SGD")
print(tx.update(params, state)[0]["w"], {"torch", "keras", "timm", "matplotlib"} & set(sys.modules))
assert not {"transformers", "peft", "safetensors"} & set(sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[-2.] set()\n"
