"""State saved by any release must always load, and continue its run.

`saved_state_v1.json` holds each optimizer's state after three steps, by field, and the weights
after three more. Never change an entry. Add those of new optimizers with
`python -m tests.checkpoint.test_saved_state`.
"""

import functools
import json
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lessons as jl
from jaxopt_lessons.engine import Coded, decoded
from tests.support import (
    INT8_ADAM,
    RULES,
    compute_relative_distance,
    flatten_to_float64,
    generate_float32,
    run_steps,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")

JSON_FIXTURE = Path(__file__).with_name("saved_state_v1.json")
START = {"bias": jnp.array([0.5]), "kernel": jnp.array([1.0, -2.0])}
GRADIENTS = {"bias": jnp.array([[1.0], [-0.5], [2.0]]), "kernel": jnp.arange(1.0, 7).reshape(3, 2)}
OPTIMIZERS = {
    **{name: rule(0.1) for name, rule in RULES.items()},
    "centered, bfloat16": RULES["centered"](0.1, state_dtype="bfloat16"),
    "adam, bfloat16": jl.adam(0.1, state_dtype="bfloat16"),
    "adam, packed": jl.packed(jl.adam(0.1)),
    "adam, packed, format 2": jl.packed(jl.adam(0.1)),
}
CONVERTED = ["adam, packed"]  # format 2 changed the keys of packed buffers


def unflatten_paths(arrays):
    tree = {}
    for path, array in arrays.items():
        *parents, last = path.split("/")
        functools.reduce(lambda node, key: node.setdefault(key, {}), parents, tree)[last] = array
    return tree


def flatten_by_path(tree):
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def record_run(tx):
    _, state = run_steps(tx, START, GRADIENTS)
    return {
        "state": {path: (x.dtype.name, x.tolist()) for path, x in flatten_by_path(state).items()},
        "weights": flatten_to_float64(run_steps(tx, START, GRADIENTS, state)[0]).tolist(),
    }


INT8_FIXTURE = Path(__file__).with_name("saved_state_int8.npz")
INT8_START = {
    "kernel": generate_float32(64, 64),
    "bias": generate_float32(3),
    "scale": generate_float32(5),
}
INT8_GRADIENTS = {name: generate_float32(3, *x.shape, seed=1) for name, x in INT8_START.items()}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_saved_state_loads_completely_and_resumes(name):
    tx, saved = OPTIMIZERS[name], json.loads(JSON_FIXTURE.read_text())[name]
    arrays = {path: jnp.array(numbers, dtype) for path, (dtype, numbers) in saved["state"].items()}
    template = tx.init(START)
    if name in CONVERTED:
        state = jl.convert_state(unflatten_paths(arrays), tx, START)
    else:
        assert jax.tree.map(jax.typeof, flatten_by_path(template)) == jax.tree.map(
            jax.typeof, arrays
        )
        state = jax.tree.structure(template).unflatten(
            arrays[path] for path in flatten_by_path(template)
        )
    end, _ = run_steps(tx, START, GRADIENTS, state)
    # Rounding noise is not part of the format. Runs with different noise may differ by two
    # bfloat16 roundings of the largest displacement.
    max_distance = np.abs(saved["weights"] - flatten_to_float64(START)).max()
    tolerance = 2 * 2**-8 * max_distance if "bfloat16" in name else 1e-5
    np.testing.assert_allclose(flatten_to_float64(end), saved["weights"], atol=tolerance)


def test_saved_codes_keep_their_meaning():
    """The file has Adam's codes and scales after `INT8_GRADIENTS`. Never change it."""
    saved, (_, expected) = (
        np.load(INT8_FIXTURE),
        run_steps(jl.adam(1e-3), INT8_START, INT8_GRADIENTS),
    )
    template = INT8_ADAM.init(INT8_START)
    for name in ("mu", "nu"):
        quantized = Coded(saved[f"{name}_codes"], saved[f"{name}_scales"])
        chex.assert_trees_all_equal_shapes_and_dtypes(quantized, getattr(template, name)["kernel"])
        assert (
            compute_relative_distance(decoded(quantized), getattr(expected, name)["kernel"], 0)
            < 0.04
        )


if __name__ == "__main__":
    entries = {name: record_run(tx) for name, tx in OPTIMIZERS.items()} | json.loads(
        JSON_FIXTURE.read_text()
    )
    lines = (f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
    JSON_FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
