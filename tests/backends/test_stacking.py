"""The CPU backend updates small leaves of one shape as one stack, which changes no result."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays

import jaxopt_lessons as jl
from jaxopt_lessons.backends import stacking
from jaxopt_lessons.backends.stacking import stack_arrays, unstack_arrays
from tests.support import DISTINCT_RULES, SUM_OVER_THE_TREE, apply_step, mark_slow_rules, run_steps

pytestmark = [
    pytest.mark.usefixtures("cpu_backend", "quick_compiles"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU stacks leaves"),
]


def generate_numbered_leaves(shapes, dtype="float32", leading_shape=()):
    rng = np.random.default_rng(len(leading_shape))
    leaves = (rng.normal(size=leading_shape + shape).astype(jnp.dtype(dtype)) for shape in shapes)
    return {f"leaf{index:04}": jnp.asarray(leaf) for index, leaf in enumerate(leaves)}


def count_operations(tx, params):
    """The numbers of `div` and `dynamic_slice` operations in a step, with its calls inlined."""

    def count_primitive(jaxpr, name):
        inner = (eqn.params["jaxpr"] for eqn in jaxpr.eqns if eqn.primitive.name == "jit")
        own = sum(eqn.primitive.name == name for eqn in jaxpr.eqns)
        return own + sum(count_primitive(each, name) for each in inner)

    jaxpr = jax.make_jaxpr(tx.update)(params, jax.eval_shape(tx.init, params), params)
    return count_primitive(jaxpr, "div"), count_primitive(jaxpr, "dynamic_slice")


def assert_each_leaf_steps_as_if_alone(tx, shapes, dtype="float32"):
    params, gradients = (
        generate_numbered_leaves(shapes, dtype),
        generate_numbered_leaves(shapes, dtype, leading_shape=(3,)),
    )
    assert count_operations(tx, params)[1] >= len(shapes)
    stacked, _ = jax.jit(run_steps)(tx, params, gradients)
    for name in list(params)[::11]:
        separate, _ = jax.jit(run_steps)(tx, {name: params[name]}, {name: gradients[name]})
        chex.assert_trees_all_close(stacked[name], separate[name], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "name", mark_slow_rules([x for x in DISTINCT_RULES if x not in SUM_OVER_THE_TREE])
)
def test_stacked_results_equal_separate_results(name):
    tx = DISTINCT_RULES[name](0.1, weight_decay=0.1, state_dtype="bfloat16")
    assert_each_leaf_steps_as_if_alone(tx, 12 * [(4, 3)], "float16")


@pytest.mark.parametrize("shapes", [12 * [()], 12 * [(3,), (2, 2)], 49 * [(2,)]], ids=len)
def test_norms_stay_within_their_leaves(shapes):
    assert_each_leaf_steps_as_if_alone(jl.lamb(0.1, weight_decay=0.1), shapes)


@pytest.mark.parametrize("devices", [1, 4])
def test_leaves_on_a_mesh_keep_their_sharding(devices):
    mesh = jax.make_mesh((devices,), ("x",), (jax.sharding.AxisType.Explicit,))
    tx, params = jl.lamb(0.1), generate_numbered_leaves(12 * [(8,)])
    expected, _ = apply_step(tx, params, tx.init(params), params)
    with jax.set_mesh(mesh):
        params = jax.device_put(params, jax.P("x"))
        ends, _ = apply_step(tx, params, tx.init(params), params)
    assert {x.sharding.spec for x in ends.values()} == {jax.P("x")}
    chex.assert_trees_all_close(jax.device_get(ends), jax.device_get(expected), rtol=1e-5)


def test_a_nan_stays_within_its_leaf():
    tx, params = jl.lamb(0.1), generate_numbered_leaves(12 * [(3,)])
    ends, _ = apply_step(tx, params, tx.init(params), params | {"leaf0005": jnp.full(3, jnp.nan)})
    assert [name for name, x in ends.items() if not jnp.isfinite(x).all()] == ["leaf0005"]


def test_derivatives_match_optax():
    params, gradients = (
        generate_numbered_leaves(12 * [(3,)]),
        generate_numbered_leaves(12 * [(3,)], leading_shape=(3,)),
    )

    def compute_loss(lamb, learning_rate):
        return optax.tree.norm(run_steps(lamb(learning_rate), params, gradients)[0])

    with jax.numpy_dtype_promotion("standard"):
        derivatives = [
            jax.jit(jax.grad(functools.partial(compute_loss, x.lamb)))(0.1) for x in (jl, optax)
        ]
    np.testing.assert_allclose(*derivatives, rtol=1e-4)


@pytest.mark.parametrize(("count", "is_stacked"), [(100, False), (stacking.MANY_LEAVES, True)])
def test_a_cheap_step_is_stacked_only_for_very_many_leaves(count, is_stacked):
    divisions, _ = count_operations(jl.adam(0.1), count * [jax.ShapeDtypeStruct((4,), "float32")])
    assert (divisions < count / 4) == is_stacked


@settings(max_examples=10)
@given(arrays.arrays("float16", arrays.array_shapes(min_dims=1, max_dims=3)))
def test_unstack_inverts_stack(numbers):
    parts = jax.jit(lambda *rows: unstack_arrays([stack_arrays(*rows)])[0])(*numbers)
    np.testing.assert_array_equal(np.stack(parts), numbers, strict=True)
