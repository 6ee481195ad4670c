"""`eval_params` finds the averaged weights in an optimizer state."""

import chex
import jax
import optax
import pytest

import jaxopt_lessons as jl
from jaxopt_lessons.engine.rule import RULE_CLASSES
from tests.support import generate_tree, run_steps

pytestmark = pytest.mark.usefixtures("quick_compiles")

START, GRADIENTS = generate_tree(0), generate_tree(1, steps=6)
LABELS = {"bias": "a", "kernel": "b"}
WRAPPERS = {
    "chain": lambda tx: jl.chain(jl.clip_by_global_norm(1e9), jl.apply_if_finite(tx, 3)),
    "packed": lambda tx: optax.chain(optax.identity(), jl.packed(tx)),
    "MultiSteps": lambda tx: jl.MultiSteps(tx, 1),
    "partition": lambda tx: optax.partition({"a": tx, "b": tx}, LABELS),
    "inject": lambda tx: optax.inject_hyperparams(lambda: tx)(),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_eval_params_finds_the_average_inside_wrappers(wrapper, standard_promotion):
    end, state = run_steps(WRAPPERS[wrapper](jl.schedule_free_sgd(0.1)), START, GRADIENTS)
    expected = {k: START[k] - 0.1 * GRADIENTS[k].cumsum(0).mean(0) for k in START}
    for evaluate in (jl.eval_params, jax.jit(jl.eval_params)):
        chex.assert_trees_all_close(evaluate(state, end), expected, atol=1e-6)


@pytest.mark.parametrize("slot_name", ["trace", "ax"])
def test_a_custom_rule_named_asgd_has_no_average(slot_name, monkeypatch):
    monkeypatch.setitem(RULE_CLASSES, "ASGD", RULE_CLASSES["ASGD"])  # restored after the test

    class ASGD(jl.Rule):
        def slots(self):
            return {slot_name: jl.Slot()}

        def step(self, grad, slots, t):
            setattr(slots, slot_name, grad)
            return self.learning_rate * grad

    custom = jl.from_rule(ASGD(0.1))
    with pytest.raises(ValueError, match="holds no weights to evaluate"):
        jl.eval_params(custom.init(START), START)
    # Both of these averages equal the current params.
    for tx in (jl.chain(custom, jl.weight_ema(0.0)), jl.presets.torch.ASGD(0.1)):
        params, state = run_steps(tx, START, GRADIENTS)
        chex.assert_trees_all_close(jl.eval_params(state, START), params, atol=1e-6)
