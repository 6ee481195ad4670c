"""Invalid hyperparameters and options of the rules raise errors that name them."""

import inspect

import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lessons as jl
from tests.support import compute_first_update, generate_tree, run_steps

START, GRADIENTS = generate_tree(0), generate_tree(1, steps=6)


def evaluate_with_traced_zero_b1():
    end, state = run_steps(jl.schedule_free_sgd(b1=jnp.zeros([])), START, GRADIENTS)
    return jl.eval_params(state, end)


@pytest.mark.parametrize("name", jl.OPTIMIZERS)
@pytest.mark.parametrize("invalid_value", [-1.0, np.nan, np.inf, jnp.float32(-2)])
def test_every_hyperparameter_is_validated_by_name(name, invalid_value):
    factory = jl.OPTIMIZERS[name]
    parameters = inspect.signature(factory).parameters.values()
    keys = [p.name for p in parameters if "[[Any], Any]" in str(p).replace("typing.", "")]
    assert "learning_rate" in keys
    for key in (key for key in keys if "mask" not in key):
        valid = {"learning_rate": 0.1} | ({"momentum": 0.9} if name == "sgd" else {})
        with pytest.raises(ValueError, match=rf"{key} must be in \[.+, got {invalid_value}"):
            factory(**valid | {key: invalid_value})


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jl.lamb(0.1, layer_axis=1).init(START), "layer_axis is 1 for 'bias'"),
        (lambda: jl.lars(0.1, layer_axis={"block.*": 0}).init(START), "matches none of"),
        (lambda: jl.adafactor(weight_decay=0.1, weight_decay_rate=0.1), "Give only one"),
        (lambda: jl.prodigy(betas=0.9), "betas must be a pair"),
        (lambda: jl.prodigy(estim_lr0=0), "estim_lr0 must be above 0"),
        (lambda: jl.rprop(0.1, min_step_size=60), "min_step_size is above max_step_size"),
        (lambda: jl.adam(0.1, lazy="rows"), "lazy must be True or False"),
        (lambda: jl.lamb(0.1).update(START, jl.lamb(0.1).init(START)), "needs `params`"),
        (
            lambda: compute_first_update(
                jl.lars(0.1, trust_ratio_mask={"typo": True}), START, START
            ),
            "trust_ratio_mask does not fit",
        ),
        (evaluate_with_traced_zero_b1, "keep_average=True"),
    ],
)
def test_an_invalid_option_is_named_in_the_error(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
