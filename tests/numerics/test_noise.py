"""Rounding noise is deterministic, and independent between elements, slots, leaves and steps."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lessons as jl
from tests.support import apply_step, half_dtypes, run_steps


class Halfway(jl.Rule):
    """Sets each slot, and the weight, halfway between 1 and the next bfloat16."""

    def slots(self):
        return {"a": jl.Slot(), "b": jl.Slot()}

    def step(self, grad, slots, t):
        slots.a = slots.b = grad + 2**-8
        return -grad * 2**-8


@functools.cache
def collect_rounding_directions():
    """One array of ±1 for each of two leaves, three outputs and four steps."""
    tx = jl.from_rule(Halfway(1.0), state_dtype="bfloat16")
    ones = {name: jnp.ones((256, 256), "bfloat16") for name in "xy"}
    state, directions = tx.init(ones), []
    for _ in range(4):
        params, state = apply_step(tx, ones, state, ones)
        directions += [np.where(x > 1, 1, -1) for x in jax.tree.leaves((params, state.a, state.b))]
    return directions


FIVE_SIGMA = 5 / 256


def test_noise_is_independent_between_leaves_slots_and_steps():
    assert max(abs(directions.mean()) for directions in collect_rounding_directions()) < FIVE_SIGMA
    assert (
        max(
            abs((a * b).mean()) for a, b in itertools.combinations(collect_rounding_directions(), 2)
        )
        < FIVE_SIGMA
    )


@pytest.mark.parametrize("shift", [1, 2, 3, 16, 255, 256, 1024, 32768])
def test_noise_is_independent_between_elements(shift):
    correlation = np.mean([(x * np.roll(x, shift)).mean() for x in collect_rounding_directions()])
    assert abs(correlation) < FIVE_SIGMA / 2


@half_dtypes
def test_noise_is_the_same_eagerly_in_a_scan_and_from_a_copy_of_the_state(dtype):
    tx, params = jl.sgd(2**-12, 0.5, state_dtype="bfloat16"), jnp.ones(512, dtype)
    gradients = jax.random.normal(jax.random.key(0), (6, 512), dtype)
    carry = params, tx.init(params)
    for grads in gradients:
        carry = jax.tree.map(np.array, apply_step(tx, *carry, grads))
    chex.assert_trees_all_equal(carry, run_steps(tx, params, gradients))


@jax.jit
def run_1000_steps(tx, mean, stddev, count):
    """Weights that start at 1. Each step uses an initial state whose count is `count(k)`."""

    def body(params, k):
        grads = mean + stddev * jax.random.normal(jax.random.key(k), params.shape)
        state = tx.init(params)._replace(count=count(k))
        return apply_step(tx, params, state, grads.astype(params.dtype))[0], None

    return jax.lax.scan(body, jnp.ones(4096, "bfloat16"), jnp.arange(1000))[0].astype("float32")


CONSTANT_COUNTS = {
    "fresh": jax.tree_util.Partial(jnp.zeros_like),
    "saturated": jax.tree_util.Partial(lambda k: jnp.full_like(k, 2**31 - 1)),
}


@pytest.mark.parametrize("count", CONSTANT_COUNTS)
@pytest.mark.parametrize("momentum", [None, 0.9])
@pytest.mark.parametrize("stddev", [0.5, 1.0])
def test_noise_does_not_repeat_when_the_count_does(count, momentum, stddev):
    ends = run_1000_steps(jl.sgd(1e-4, momentum), 1.0, stddev, CONSTANT_COUNTS[count])
    # A weight moves by 2⁻⁸ about 25.6 times, as a Poisson process, and the gradients add a little.
    assert 1 - ends.mean() == pytest.approx(0.1, rel=0.05)
    assert ends.std() == pytest.approx(2**-8 * 25.6**0.5, rel=0.12)


@pytest.mark.parametrize("tx", [jl.adam(1e-4), jl.lion(1e-4, weight_decay=0), jl.rmsprop(1e-4, 0)])
def test_noise_does_not_repeat_for_a_scale_invariant_rule(tx):
    ends = run_1000_steps(tx, 1.0, 0.5, CONSTANT_COUNTS["fresh"])
    assert 1 - ends.mean() == pytest.approx(0.1 * 0.9545, rel=0.06)  # 2.3% of signs are negative


@pytest.mark.parametrize("count", CONSTANT_COUNTS)
@pytest.mark.parametrize("learning_rate", [1e-5, 1e-4, 5e-4])
def test_drift_is_bounded_for_constant_inputs(count, learning_rate):
    assert (
        run_1000_steps(jl.sgd(learning_rate), 1.0, 0.0, CONSTANT_COUNTS[count]).min()
        >= 1 - 1000 * learning_rate
    )


@half_dtypes
@pytest.mark.parametrize("other", [1 + 2**-7, 1.1, 1.25, 1.5, 2.0, "random"])
def test_ensemble_members_get_independent_noise(dtype, other):
    params = jnp.ones(2**16, dtype)
    if other == "random":
        other = jax.random.uniform(jax.random.key(0), params.shape, dtype, 1, 2)
    tx = jl.adam(float(jnp.finfo(dtype).eps) / 4)  # half the spacing of the dtype
    members = jnp.stack([params, other * params])
    ends = jax.vmap(lambda grads: apply_step(tx, params, tx.init(params), grads)[0])(members)
    assert abs(np.corrcoef(np.asarray(ends, "float64"))[0, 1]) < FIVE_SIGMA
