"""Derivatives through a run are finite, and agree with finite differences."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import jaxopt_lessons as jl
from tests.support import DISTINCT_RULES, apply_step, collect_updates, every_rule, mark_slow_rules

pytestmark = [pytest.mark.contract, pytest.mark.usefixtures("quick_compiles")]

START = np.array([1.5, -0.7, 0.3])


def compute_loss(x):
    return (x[0] - 1) ** 2 + x[0] * x[1] ** 2  # the gradient of x[2] is always 0


def compute_loss_after_training(rule, settings, start, **options):
    tx = rule(**settings, **options)

    def body(carry, _):
        return apply_step(tx, *carry, jax.grad(compute_loss)(carry[0])), None

    end = jax.lax.scan(body, (start, tx.init(start)), length=8)[0][0]
    return compute_loss(end) + end[2]


@every_rule
def test_derivatives_with_respect_to_every_hyperparameter_and_weight(rule):
    defaults = {p.name: p.default for p in inspect.signature(rule).parameters.values()}
    settings = {k: v for k, v in defaults.items() if isinstance(v, float) and v > 1e-10}
    settings |= {"learning_rate": 0.05}
    with jax.enable_x64():
        point, unravel = ravel_pytree((settings, START))
        compute_objective = jax.jit(
            lambda scale: compute_loss_after_training(rule, *unravel(point * scale))
        )
        value, derivatives = jax.jit(jax.value_and_grad(compute_objective))(np.ones(point.size))
        shifts = 1e-6 * np.eye(point.size)
        expected = (
            jax.vmap(compute_objective)(1 + shifts) - jax.vmap(compute_objective)(1 - shifts)
        ) / 2e-6
        np.testing.assert_allclose(value, jax.vmap(compute_objective)(1 + 0 * shifts), rtol=1e-12)
    np.testing.assert_allclose(derivatives, expected, rtol=1e-4, atol=1e-7)


@every_rule
def test_derivatives_in_low_precision_are_near_those_in_float32(rule):
    def compute_derivative(dtype, state_dtype):
        def compute_objective(learning_rate):
            settings, start = {"learning_rate": learning_rate}, jnp.asarray(START, dtype)
            return compute_loss_after_training(rule, settings, start, state_dtype=state_dtype)

        return jax.grad(compute_objective)(0.002)

    expected, actual = jax.jit(
        lambda: (compute_derivative("float32", None), compute_derivative("bfloat16", "bfloat16"))
    )()
    np.testing.assert_allclose(actual, expected, rtol=0.15)


@pytest.mark.parametrize("name", mark_slow_rules(sorted(DISTINCT_RULES.keys() - {"textbook"})))
def test_forward_mode_agrees_with_reverse_mode(name):
    def compute_objective(learning_rate):
        return compute_loss_after_training(
            DISTINCT_RULES[name], {"learning_rate": learning_rate}, jnp.array(START)
        )

    forward, reverse = jax.jit(
        lambda x: (jax.jacfwd(compute_objective)(x), jax.grad(compute_objective)(x))
    )(0.05)
    np.testing.assert_allclose(forward, reverse, rtol=1e-3)


@every_rule
def test_derivatives_are_correct_with_a_weight_at_its_minimum(rule):
    # Rprop's growing steps would soon cross the minimum, where its result is discontinuous.
    length = 25 if rule is jl.rprop else 50

    def compute_objective(learning_rate):
        tx, start = rule(learning_rate), jnp.array([0.0, 3.0])
        run = jax.lax.scan(
            lambda c, _: (apply_step(tx, *c, 2 * c[0]), None),
            (start, tx.init(start)),
            length=length,
        )
        return jnp.sum((run[0][0] - 0.3) ** 2)

    rates = jnp.array([0.001, 0.00099, 0.00101])
    derivatives = jax.jit(jax.vmap(jax.grad(compute_objective)))(rates)
    with jax.enable_x64():
        below, above = jax.jit(jax.vmap(compute_objective))(rates[1:].astype("float64"))
    np.testing.assert_allclose(derivatives[0], (float(above) - float(below)) / 2e-5, rtol=1e-2)


@pytest.mark.parametrize("gradients", [[1e-9], [1e-9, 0.0]])
def test_a_large_derivative_is_not_clipped(gradients):
    def compute_derivatives(tx, cotangent):
        _, vjp_fn = jax.vjp(lambda g: collect_updates(tx, g)[-1], jnp.array(gradients))
        return vjp_fn(jnp.float32(cotangent))[0] / cotangent

    with jax.numpy_dtype_promotion("standard"):
        expected = compute_derivatives(optax.adam(0.1), 1)
    np.testing.assert_allclose(compute_derivatives(jl.adam(0.1), 2**24), expected, rtol=1e-3)
    assert np.abs(expected).min() > 1e6
