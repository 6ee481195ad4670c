"""State that a released version pickled opens with `pickle.load`, and its run continues.

`state_format_2.pickle` was written by commit 615c4a1. It maps each name in `RECIPES` to the
parameters and the state after three steps, and the parameters after three more. Never change it.
"""

import pickle
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lessons as jl

pytestmark = pytest.mark.usefixtures("quick_compiles", "standard_promotion")

FIXTURE = Path(__file__).with_name("state_format_2.pickle")
SHAPES = {"bias": (3,), "kernel": (64, 64), "scale": (2,)}
torch = jl.presets.torch
RECIPES = {
    "Coded": jl.adamw(0.01, state_dtype="int8"),
    "Packed": jl.packed(jl.sgd(0.01, momentum=0.9, state_dtype="bfloat16")),
    "RoundingState": jl.chain(optax.sgd(0.01)),
    "WeightEmaState": jl.chain(jl.sgd(0.01), jl.weight_ema(0.9)),
    "ScheduleFreeSGDState": jl.apply_if_finite(jl.schedule_free_sgd(0.01), 3),
    "WithPlateauState": torch.SGD(lr=torch.ReduceLROnPlateau(0.01)),
    "GroupsState": torch.param_groups(torch.SGD, [{"params": "bias", "lr": 0.1}, {}], lr=0.01),
}


def run_three_steps(tx, params, state):
    for _ in range(3):
        updates, state = jax.jit(tx.update)(jax.tree.map(jnp.cos, params), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


@pytest.mark.parametrize("name", RECIPES)
def test_pickled_state_resumes(name):
    params, state, expected = pickle.loads(FIXTURE.read_bytes())[name]
    chex.assert_trees_all_equal_shapes_and_dtypes(state, RECIPES[name].init(params))
    actual, _ = run_three_steps(RECIPES[name], params, state)
    # One float32 ulp can change a stochastic rounding, so a few elements may differ.
    for key in SHAPES:
        assert np.mean(np.asarray(actual[key]) == expected[key]) > 0.99


@pytest.mark.parametrize(
    "prologue",
    ["", "import jaxopt_lessons as jl\nclass ScheduleFreeSGD(jl.Rule): pass"],
    ids=["before any import", "beside a rule of the same name"],
)
def test_pickled_state_opens_in_a_new_process(prologue):
    program = f"""
import pathlib, pickle
{prologue}
params, state, _ = pickle.loads(pathlib.Path({str(FIXTURE)!r}).read_bytes())["ScheduleFreeSGDState"]
import jaxopt_lessons as jl
print(jl.eval_params(state, params)["bias"].shape)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "(3,)\n", result.stderr
