"""8-bit quantized state: its size, its format, and its accuracy for every rule."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxopt_lessons as jl
from jaxopt_lessons.engine import Coded, decoded
from tests.checkpoint.round_trips import restore_untyped_with_flax, restore_untyped_with_orbax
from tests.support import (
    DISTINCT_RULES,
    INT8_ADAM,
    apply_step,
    compute_relative_distance,
    every_rule_name,
    flatten_to_float64,
    generate_float32,
    get_rule_marks,
    run_steps,
)

SIZE = 4096


def count_bytes(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


@functools.partial(jax.jit, static_argnums=2)
def compute_window_means(tx, sizes, windows=20):
    """The mean update of each element in each window. `sizes[k]` scales step k's noisy gradient."""
    params, noise = jnp.zeros(SIZE, sizes[1].dtype), generate_float32(101, SIZE)

    def run_step(state, k):
        noisy = 1 + jnp.roll(noise[k % 101], k).astype(params.dtype)
        updates, state = tx.update(sizes[0][k] * sizes[1] * noisy, state, params)
        return state, updates

    def run_window(state, ks):
        state, updates = jax.lax.scan(run_step, state, ks)
        return state, updates.mean(0)

    return jax.lax.scan(
        run_window, tx.init(params), jnp.arange(len(sizes[0])).reshape(windows, -1)
    )[1]


def run_int8_and_float64(rule, by_step, by_element, windows=20):
    """The updates with 8-bit state, and with float64 state."""
    sizes = np.asarray(by_step, float), np.broadcast_to(np.asarray(by_element, float), SIZE)
    actual = compute_window_means(rule(1e-3, state_dtype="int8"), sizes, windows)
    with jax.enable_x64():
        return np.asarray(actual), np.asarray(compute_window_means(rule(1e-3), sizes, windows))


@given(st.lists(st.integers(1, 1500) | st.sampled_from([8, 840, 1009]), min_size=1, max_size=3))
@settings(max_examples=40)
def test_large_leaves_of_any_shape_take_two_bytes_for_adam(shape):
    size = int(np.prod(shape))
    state = jax.eval_shape(INT8_ADAM.init, jax.ShapeDtypeStruct(shape, "bfloat16"))
    assert (
        count_bytes(state[1:]) <= 2.1 * size if size >= SIZE else count_bytes(state[1:]) == 8 * size
    )


def test_exact_and_complex_slots_are_not_quantized():
    state = jl.schedule_free_adamw(state_dtype="int8").init(jnp.ones(SIZE))
    assert (state.z.dtype, state.nu.codes.dtype) == ("float32", "uint8")
    params = jnp.full(SIZE, 1j)
    updates, state = INT8_ADAM.update(params, INT8_ADAM.init(params), params)
    assert (state.mu.dtype, state.nu.codes.dtype) == ("complex64", "uint8")
    assert updates.mean() == pytest.approx(-1e-3j, rel=0.01)


def test_the_codes_match_the_documented_format():
    def list_magnitudes(max_code, fine_binade_count, codes_per_binade):
        code_counts = [16] * fine_binade_count + [codes_per_binade] * 64
        sizes = [2.0**-k * (1 - i / n / 2) for k, n in enumerate(code_counts) for i in range(n)]
        return np.array([0, *sizes[:max_code][::-1]])

    scale = jnp.array([127 + 3], "uint8")
    squares = decoded(Coded(jnp.arange(256, dtype="uint8"), scale))
    np.testing.assert_array_equal(squares, 8 * list_magnitudes(255, 6, 4))
    signed = decoded(Coded(jnp.arange(256, dtype="uint8").view("int8"), scale))
    np.testing.assert_array_equal(signed, 8 * np.outer([1, -1], list_magnitudes(127, 5, 2)).ravel())


@pytest.mark.slow
@pytest.mark.parametrize("name", DISTINCT_RULES)
def test_quantized_state_follows_float64_through_a_hundredfold_drop(name):
    actual, expected = run_int8_and_float64(
        DISTINCT_RULES[name], np.where(np.arange(10_000) < 3000, 1, 0.01), 1
    )
    np.testing.assert_allclose(actual.mean(1), expected.mean(1), rtol=0.1)


@pytest.mark.contract
@every_rule_name
def test_gradients_of_any_size_and_a_millionfold_apart_in_one_block(name):
    exponents = np.repeat([-6, 0, 6, 12], SIZE // 4) - np.tile([0, 6], SIZE // 2)
    actual, expected = run_int8_and_float64(DISTINCT_RULES[name], np.ones(200), 10.0**exponents)
    means = [x.reshape(20, 4, -1, 2).mean((0, 2)) for x in (actual, expected)]
    np.testing.assert_allclose(*means, rtol=0.15)


@pytest.mark.contract
def test_zero_gradients_give_zero_updates_and_the_others_are_bounded():
    sizes = 10.0 ** np.random.default_rng(0).uniform(-12, 12, SIZE) * (np.arange(SIZE) % 5 > 0)
    actual, expected = run_int8_and_float64(
        functools.partial(jl.adam, eps=0), np.ones(100), sizes, windows=100
    )
    assert not actual[:, ::5].any()
    assert np.abs(actual).max() < 3 * np.abs(expected).max()


def test_a_second_moment_decays_in_a_block_with_a_larger_constant_one():
    params, is_decaying = jnp.zeros(SIZE), np.arange(SIZE) % 2 == 1
    start = jl.adam(1e-3).init(params)._replace(nu=jnp.ones(SIZE))
    grads = jnp.where(is_decaying, 0.1, 1.0)

    def update_state(_, state):
        return INT8_ADAM.update(grads, state, params)[1]

    nu = decoded(
        jax.lax.fori_loop(0, 6000, update_state, jl.convert_state(start, INT8_ADAM, params)).nu
    )
    assert nu[is_decaying].mean() == pytest.approx(0.01 + 0.99 * 0.999**6000, rel=0.1)
    assert (nu[~is_decaying] == 1).all()


@pytest.mark.parametrize("shape", [(64, 64), (1024, 4)], ids=["own blocks", "shared blocks"])
def test_an_embedding_with_sparse_gradients(shape):
    rng = np.random.default_rng(0)
    probabilities = np.where(np.arange(shape[0]) % 8, 0.005, 1)[:, None]
    touched = rng.random((1000, shape[0], 1)) < probabilities
    grads, start = (
        (1 + generate_float32(1000, *shape)) * jnp.asarray(touched, "float32"),
        jnp.zeros(shape),
    )
    actual, expected = (run_steps(tx, start, grads)[0] for tx in (INT8_ADAM, jl.adam(1e-3)))
    rare = probabilities[:, 0] < 1
    assert flatten_to_float64(actual[rare]).mean() == pytest.approx(
        flatten_to_float64(expected[rare]).mean(), rel=0.05
    )
    assert compute_relative_distance(actual[rare], expected[rare], start[rare]) < 0.2


@pytest.mark.contract
@pytest.mark.parametrize(
    "tx",
    [
        pytest.param(INT8_ADAM, id="adam"),
        pytest.param(jl.lion(1e-3, state_dtype="int8"), id="lion", marks=get_rule_marks("lion")),
    ],
)
@pytest.mark.parametrize("nonfinite", [np.nan, np.inf])
def test_a_nonfinite_gradient_propagates_or_is_skipped_and_a_huge_one_stays_finite(tx, nonfinite):
    params = generate_float32(SIZE)
    _, state = tx.update(3e37 * params, tx.init(params), params)
    updates, corrupted = tx.update(params.at[0].set(nonfinite), state, params)
    for each in (updates, tx.update(params, corrupted, params)[0]):
        np.testing.assert_array_equal(np.isnan(each), np.arange(SIZE) < 32)
    skipping = jl.apply_if_finite(tx, 3)
    before = skipping.init(params)._replace(inner_state=state)
    _, after = skipping.update(params.at[0].set(nonfinite), before, params)
    chex.assert_trees_all_equal(after.inner_state, state)


def test_a_step_has_the_derivative_of_float32():
    params = 2 + generate_float32(SIZE)

    def sum_first_update(grads, tx):
        return tx.update(grads, tx.init(params), params)[0].sum()

    derivatives = jax.grad(sum_first_update)(params, jl.sgd(0.5, 0.9, state_dtype="int8"))
    np.testing.assert_array_equal(derivatives, -0.5)


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_quantized_state_is_sharded_on_any_axis_without_collectives(axis_type):
    mesh = jax.make_mesh((4, 2), ("x", "y"), 2 * (axis_type,), devices=jax.devices("cpu"))
    both = ("x", "y")
    cases = [((64, 64), P(None, both)), ((72, 1000), P(both)), ((100, 62), P(*both))]
    cases += [((8 * 521,), P(both)), ((64, 64), P())]
    unsharded = [generate_float32(*shape).astype("bfloat16") for shape, _ in cases]
    params = jax.device_put(unsharded, [NamedSharding(mesh, spec) for _, spec in cases])
    state = jax.jit(INT8_ADAM.init)(params)
    compiled = jax.jit(apply_step).lower(INT8_ADAM, params, state, params).compile()
    assert not re.search(r"all-(reduce|gather|to-all)|collective-", compiled.as_text())
    end = compiled(INT8_ADAM, params, state, params)
    for each in (
        state,
        INT8_ADAM.init(params),
        end[1],
        jl.convert_state(end[1], INT8_ADAM, params),
    ):
        for param, quantized in zip(2 * params, each.mu + each.nu, strict=True):
            assert all(x.sharding.is_equivalent_to(param.sharding, x.ndim) for x in quantized)
    np.testing.assert_array_equal(
        flatten_to_float64(end),
        flatten_to_float64(
            jax.jit(apply_step)(INT8_ADAM, unsharded, INT8_ADAM.init(unsharded), unsharded)
        ),
    )


@pytest.mark.usefixtures("quick_compiles")
def test_replicas_and_equal_members_of_an_ensemble_stay_equal():
    def run_training(params):
        return run_steps(INT8_ADAM, params, jnp.stack([params, 1 - params]))[0]

    copies = jnp.tile(generate_float32(SIZE).astype("bfloat16"), (4, 1))
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:4])
    mapped = jax.shard_map(jax.vmap(run_training), mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    for ends in (jax.jit(mapped)(copies), jax.vmap(run_training)(copies)):
        np.testing.assert_array_equal(ends, jnp.tile(run_training(copies[0]), (4, 1)))


INT8_START = {
    "kernel": generate_float32(64, 64),
    "bias": generate_float32(3),
    "scale": generate_float32(5),
}
INT8_GRADIENTS = {name: generate_float32(3, *x.shape, seed=1) for name, x in INT8_START.items()}


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("wrap", [lambda tx: tx, jl.packed], ids=["unpacked", "packed"])
def test_a_run_resumes_bit_for_bit_and_converts_both_ways(wrap, tmp_path):
    tx, float32_tx = wrap(INT8_ADAM), jl.adam(1e-3)
    middle, state = run_steps(tx, INT8_START, INT8_GRADIENTS)
    end = run_steps(tx, middle, INT8_GRADIENTS, state)
    chex.assert_trees_all_equal(middle, run_steps(INT8_ADAM, INT8_START, INT8_GRADIENTS)[0])
    for saved in (restore_untyped_with_orbax(state, tmp_path), restore_untyped_with_flax(state)):
        restored = jl.convert_state(saved, tx, middle)
        chex.assert_trees_all_equal(run_steps(tx, middle, INT8_GRADIENTS, restored), end)
        float32_state = jl.convert_state(saved, float32_tx, middle)
        assert (
            compute_relative_distance(
                run_steps(float32_tx, middle, INT8_GRADIENTS, float32_state)[0], end[0], middle
            )
            < 0.05
        )
    round_tripped = jl.convert_state(
        jl.convert_state(float32_state, tx, middle), float32_tx, middle
    )
    chex.assert_trees_all_equal(round_tripped, float32_state)


@pytest.mark.usefixtures("quick_compiles")
def test_quantized_state_continues_a_run_of_optax(standard_promotion):
    middle, old = run_steps(optax.adam(1e-3), INT8_START, INT8_GRADIENTS)
    actual = run_steps(INT8_ADAM, middle, INT8_GRADIENTS, jl.convert_state(old, INT8_ADAM, middle))[
        0
    ]
    expected = run_steps(optax.adam(1e-3), middle, INT8_GRADIENTS, old)[0]
    assert compute_relative_distance(actual, expected, middle) < 0.05
    with pytest.raises(ValueError, match=r"state.mu.kernel has shape \(64, 64\)"):
        jl.convert_state(old, INT8_ADAM, middle | {"kernel": generate_float32(32, 128)})


@pytest.mark.usefixtures("quick_compiles")
def test_quantized_state_under_nnx_with_clipping_and_accumulation(standard_promotion):
    model = nnx.Linear(64, 64, param_dtype="bfloat16", rngs=nnx.Rngs(0))
    tx = jl.MultiSteps(jl.chain(jl.clip_by_global_norm(1.0), INT8_ADAM), 2)
    optimizer, before = (
        nnx.Optimizer(model, tx, wrt=nnx.Param),
        flatten_to_float64(model.kernel[...]),
    )
    ones = jax.tree.map(jnp.ones_like, nnx.state(model))
    for _ in range(2):
        nnx.jit(nnx.Optimizer.update)(optimizer, model, ones)
    assert (flatten_to_float64(model.kernel[...]) - before).mean() == pytest.approx(-1e-3, rel=0.03)
    assert count_bytes(nnx.state(optimizer).opt_state.inner_opt_state) < 2.3 * SIZE
    variables = nnx.state(model)  # NNX's functional form, whose leaves are still variables
    for each in (INT8_ADAM, jl.packed(INT8_ADAM)):
        _, state = run_steps(each, variables, jax.tree.map(lambda x: x[None], ones))
        chex.assert_trees_all_equal(jl.convert_state(state, each, variables), state)
