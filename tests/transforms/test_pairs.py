"""`packed` keeps two bfloat16 slots of a large leaf in one array, which changes no result."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxopt_lessons as jl
from jaxopt_lessons.numerics import bfloat16x2
from jaxopt_lessons.transforms import pairs
from tests.checkpoint.round_trips import restore_untyped_with_flax, restore_untyped_with_orbax
from tests.support import (
    DISTINCT_RULES,
    apply_step,
    compute_relative_distance,
    every_rule_name,
    generate_leaves,
    run_steps,
)

LARGE = (128, 256)
TREES = {"mixed": [LARGE, (3,), (3,), (40, 40)], "large only": [LARGE, LARGE]}
ADAM = jl.adam(0.1, state_dtype="bfloat16")
every_tree = pytest.mark.parametrize("shapes", TREES.values(), ids=TREES)


def test_the_layout():
    state = jl.packed(ADAM).init(generate_leaves(TREES["mixed"]))
    dtypes = [{key: x.dtype for key, x in slot.loose.items()} for slot in state[1:]]
    assert dtypes == [{"0+nu": "uint32", "3": "bfloat16"}, {"3": "bfloat16"}]
    assert bfloat16x2.pack_bfloat16x2(jnp.bfloat16(1), jnp.bfloat16(-2)) == 0x3F80_C000


@pytest.mark.contract
@every_rule_name
def test_paired_results_equal_unpacked_results(name):
    tx = DISTINCT_RULES[name](0.1, weight_decay=0.1, state_dtype="bfloat16")
    params, gradients = (
        generate_leaves(TREES["mixed"]),
        generate_leaves(TREES["mixed"], leading_shape=(3,)),
    )
    actual, expected = (
        jax.jit(run_steps)(each, params, gradients)[0] for each in (jl.packed(tx), tx)
    )
    for name, start in params.items():
        # One float32 ulp can change a rounding, so a few elements differ by one bfloat16 ulp.
        assert np.linalg.norm(actual[name] - expected[name]) <= 1e-3 * np.linalg.norm(
            actual[name] - start
        )


@pytest.mark.contract
def test_a_pair_with_a_quantized_slot():
    tx = jl.amsgrad(0.1, state_dtype="bfloat16", mu_dtype="int8")
    params, gradients = (
        generate_leaves(TREES["mixed"]),
        generate_leaves(TREES["mixed"], leading_shape=(2,)),
    )
    (actual, state), (expected, _) = (
        jax.jit(run_steps)(x, params, gradients) for x in (jl.packed(tx), tx)
    )
    assert "0+nu_max" in state.nu.loose
    assert compute_relative_distance(actual, expected, params) < 1e-3


@pytest.mark.contract
def test_an_infinite_gradient_affects_only_its_element():
    tx, params = jl.packed(ADAM), jnp.ones(LARGE)
    ends, state = apply_step(tx, params, tx.init(params), params.at[0, 0].set(jnp.inf))
    ends, _ = apply_step(tx, ends, state, params)
    assert np.argwhere(~np.isfinite(ends)).tolist() == [[0, 0]]


@every_tree
def test_saved_state_converts_both_ways(shapes, tmp_path):
    params = generate_leaves(shapes)
    _, unpacked_state = run_steps(ADAM, params, generate_leaves(shapes, leading_shape=(2,)))
    state = jl.convert_state(unpacked_state, jl.packed(ADAM), params)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, jl.packed(ADAM).init(params))
    for old in (
        pickle.loads(pickle.dumps(state)),
        restore_untyped_with_flax(state),
        restore_untyped_with_orbax(state, tmp_path),
        pairs.unpack_pairs(state),
    ):
        chex.assert_trees_all_equal(jl.convert_state(old, ADAM, params), unpacked_state)


@every_tree
def test_update_preserves_the_structure_of_the_state(shapes):
    tx, params = jl.packed(ADAM), generate_leaves(shapes)
    for state in tx.init(params), pairs.unpack_pairs(tx.init(params)), ADAM.init(params):
        chex.assert_trees_all_equal_structs(tx.update(params, state, params)[1], state)


@pytest.mark.contract
@pytest.mark.parametrize(
    "wrap", [lambda tx: jl.MultiSteps(tx, 2), lambda tx: jl.apply_if_finite(tx, 5), jl.chain]
)
def test_paired_results_equal_unpacked_results_inside_transforms(wrap):
    params, gradients = (
        generate_leaves(TREES["mixed"]),
        generate_leaves(TREES["mixed"], leading_shape=(4,)),
    )
    ends = (jax.jit(run_steps)(wrap(tx), params, gradients)[0] for tx in (jl.packed(ADAM), ADAM))
    chex.assert_trees_all_close(*ends, atol=2e-3)


@every_tree
def test_the_state_of_another_tree_raises(shapes):
    tx, params = jl.packed(ADAM), generate_leaves(shapes)
    renamed = {name.upper(): leaf for name, leaf in params.items()}
    with pytest.raises(ValueError, match="`state` is not what"):
        tx.update(renamed, tx.init(params), renamed)


@pytest.mark.contract
def test_paired_results_equal_unpacked_results_under_nnx():
    ends = []
    for tx in jl.packed(ADAM), ADAM:
        model = nnx.Linear(*LARGE, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for _ in range(2):
            optimizer.update(model, nnx.state(model))
        ends.append(model.kernel[...])
    np.testing.assert_allclose(*ends, atol=2e-3)


def test_differentiation_raises():
    tx, params = jl.packed(ADAM), jnp.ones(LARGE)
    with pytest.raises(TypeError, match="leave `packed` out"):
        jax.grad(lambda grads: apply_step(tx, params, tx.init(params), grads)[0].sum())(params)
