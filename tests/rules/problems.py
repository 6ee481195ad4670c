"""The two-dimensional problems of the lessons. The tests' expected values are from a NumPy loop."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import apply_step

NEVER = np.inf


def compute_sigmoid_loss(p):
    predictions = jax.nn.sigmoid(p[0] * jnp.array([0.5, 2.5]) + p[1])
    return jnp.sum((predictions - jnp.array([0.2, 0.9])) ** 2) / 2


def compute_quadratic_loss(p):
    return (p[0] ** 2 + 10 * p[1] ** 2) / 2


SIGMOID, QUADRATIC = (compute_sigmoid_loss, (-2.0, -2.0)), (compute_quadratic_loss, (-4.0, 1.0))


@jax.jit(static_argnums=(1, 3))
def record_trajectory(tx, loss, start, steps):
    """The losses and the path, from step 0."""

    def body(carry, _):
        params = carry[0]
        return apply_step(tx, *carry, jax.grad(loss)(params)), (loss(params), params)

    start = jnp.asarray(start)
    return jax.lax.scan(body, (start, tx.init(start)), length=steps + 1)[1]


def count_steps_to_converge(tx, problem=SIGMOID, threshold=1e-3):
    losses = np.asarray(record_trajectory(tx, *problem, 3000)[0])
    first = np.flatnonzero(~(losses < threshold))[-1] + 1
    return first if first < 2950 else NEVER  # it must stay converged for 50 steps
