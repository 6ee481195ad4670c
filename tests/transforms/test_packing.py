"""`packed` changes how state is stored, and nothing else."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import jaxopt_lessons as jl
from jaxopt_lessons.rules.adam import Adam
from tests.support import (
    DISTINCT_RULES,
    MIXED_SHAPES,
    apply_step,
    every_rule_name,
    generate_leaves,
    run_steps,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")


def assert_same_results(tx, shapes=MIXED_SHAPES, dtypes=("float32",)):
    data = generate_leaves(shapes, dtypes), generate_leaves(shapes, dtypes, leading_shape=(4,))
    with jax.numpy_dtype_promotion("standard"):  # for optax's own transforms
        ends = jax.jit(lambda: [run_steps(each, *data)[0] for each in (jl.packed(tx), tx)])()
    chex.assert_trees_all_close(*ends, rtol=1e-6, atol=1e-7)


class TrustedAdam(Adam):
    """It takes a norm over its leaf, so concatenating leaves would change it."""

    def step(self, grad, slots, t):
        return super().step(grad, slots, t) * jnp.linalg.norm(grad.ravel())


def select_matrices(params):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


@pytest.mark.contract
@every_rule_name
def test_packed_results_equal_unpacked_results(name):
    assert_same_results(DISTINCT_RULES[name](0.1, weight_decay=0.1))


@pytest.mark.contract
@pytest.mark.parametrize(
    "tx",
    [
        jl.adamw(0.1, weight_decay=0.5, mask=select_matrices),
        jl.rmsprop(0.1, momentum=0.9, caution=True),
        jl.from_rule(TrustedAdam(0.1)),
        jl.adam(optax.linear_schedule(0.1, 0, 5), state_dtype="bfloat16"),
        optax.chain(optax.clip_by_block_rms(0.1), jl.adam(0.1)),
        optax.partition({True: jl.adam(0.1), False: jl.sgd(0.1, 0.9)}, select_matrices),
        optax.MultiSteps(jl.adam(0.1), 2),
        optax.lamb(0.1),
    ],
    ids=["mask", "caution", "subclass", "noise", "chain", "partition", "MultiSteps", "lamb"],
)
def test_transforms_that_depend_on_leaf_boundaries(tx):
    assert_same_results(tx)


@pytest.mark.contract
@settings(max_examples=6)
@given(
    st.lists(arrays.array_shapes(min_dims=0, min_side=0, max_side=3), min_size=1, max_size=4),
    st.sets(
        st.sampled_from(["float32", "complex64", "bfloat16", "float16"]), min_size=1, max_size=2
    ),
)
def test_random_trees(shapes, dtypes):
    assert_same_results(jl.adam(0.1), shapes, sorted(dtypes))


def test_buffers_have_one_dtype_and_exclude_large_leaves():
    params = generate_leaves([*20 * [(2,)], (1025,)], ["float32", "complex64"])
    mu = jl.packed(jl.adam(0.1)).init(params).mu
    sizes = [(buffer.dtype.name, buffer.size) for buffer in mu.buffers.values()]
    assert sizes == [("complex64", 32), ("complex64", 8), ("float32", 32), ("float32", 8)]
    assert [leaf.shape for leaf in mu.loose.values()] == 2 * [(1025,)]


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_leaves_are_not_packed(axis_type):
    mesh = jax.make_mesh((8,), ("x",), (axis_type,), devices=jax.devices("cpu"))
    params = jax.device_put(generate_leaves(3 * [(8,)]), jax.NamedSharding(mesh, jax.P("x")))
    tx = jl.packed(jl.adam(0.1))
    for state in (tx.init(params), jax.jit(tx.init)(params)):
        _, state = jax.jit(apply_step)(tx, params, state, params)
        assert [leaf.addressable_shards[0].data.size for leaf in state.mu.values()] == [1, 1, 1]


def test_packed_is_equal_by_value_and_a_new_learning_rate_does_not_retrace():
    tx = jl.packed(jl.adam(0.1))
    assert len({tx, pickle.loads(pickle.dumps(tx)), jl.packed(jl.adam(0.2))}) == 2
    assert jax.tree.structure(tx) == jax.tree.structure(jl.packed(jl.adam(0.2)))


@pytest.mark.contract
def test_frozen_leaves_and_calls_without_params():
    tx, params = jl.adam(0.1), generate_leaves() | {"ids": jnp.arange(3)}
    grads = params | {"float32 1": None, "ids": np.zeros(3, jax.dtypes.float0)}
    for call in ((grads, params), (generate_leaves(), None)):
        start = call[0] if call[1] is None else params
        actual, expected = (
            x.update(call[0], x.init(start), call[1])[0] for x in (jl.packed(tx), tx)
        )
        chex.assert_trees_all_close(actual, expected)


@pytest.mark.parametrize(
    ("grads", "state", "message"),
    [
        (
            generate_leaves([(3, 1), (2,)]),
            None,
            r"\['float32 0'\]: the gradient has shape \(3, 1\)",
        ),
        (None, jl.packed(jl.adam(0.1)).init(generate_leaves([(2,), (3,)])), "`state` is not what"),
        (
            None,
            jl.packed(jl.adam(0.1)).init({"a": jnp.ones(3), "b": jnp.ones(2)}),
            "`state` is not",
        ),
        (
            None,
            jl.packed(jl.sgd(0.1, 0.9)).init(generate_leaves([(3,), (2,)])),
            "`state` is not what",
        ),
    ],
)
def test_invalid_input_raises(grads, state, message):
    tx, params = jl.packed(jl.adam(0.1)), generate_leaves([(3,), (2,)])
    with pytest.raises(ValueError, match=message):
        tx.update(grads or params, state or tx.init(params), params)
