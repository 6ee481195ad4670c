"""The momentum recurrence, which SGD, RMSProp and the lessons' step share."""

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

from jaxopt_lessons.engine import Slots
from jaxopt_lessons.engine.hyperparameters import FRACTION, NON_NEGATIVE, Scalar, validate_scalar
from jaxopt_lessons.pytree.checks import check_shapes, check_structure
from jaxopt_lessons.pytree.dataclass import PyTree


def apply_momentum(velocity: PyTree, increment: PyTree, momentum: Scalar) -> PyTree:
    """μv + increment, in plain operators so that Python, NumPy and JAX numbers keep their type."""
    return momentum * velocity + increment


def update_trace(
    slots: Slots, increment: jax.Array, momentum: jax.Array, skip_zero_momentum: bool
) -> jax.Array:
    """Update `slots.trace`, and return the velocity.

    With `skip_zero_momentum`, a step whose μ is 0 neither uses nor changes it, as in PyTorch.
    """
    velocity = apply_momentum(slots.trace, increment, momentum)
    if not skip_zero_momentum:
        slots.trace = velocity
        return slots.trace
    slots.trace = jnp.where(momentum == 0, slots.trace, velocity)
    return jnp.where(momentum == 0, increment, slots.trace)


def sgd_momentum_step(
    param: PyTree, grad: PyTree, velocity: PyTree, lr: Scalar, momentum: Scalar = 0.9
) -> tuple[PyTree, PyTree]:
    """Take one step of momentum in PyTorch's form, and return `(new_param, new_velocity)`.

        v ← μv + g
        θ ← θ − ηv

    The first three arguments are numbers, NumPy or JAX arrays, or pytrees of them, with equal
    structure and shapes. They are not changed. The arithmetic is done in their own types, so
    use `sgd` for half-precision weights.

    >>> sgd_momentum_step(1.0, 0.5, 0.0, lr=0.1)
    (0.95, 0.5)
    """
    lr = validate_scalar("sgd_momentum_step: lr", lr, NON_NEGATIVE)
    momentum = validate_scalar("sgd_momentum_step: momentum", momentum, FRACTION)
    check_structure("`grad`", grad, "`param`", param)
    check_structure("`velocity`", velocity, "`param`", param)

    def update_velocity(path: KeyPath, p: PyTree, g: PyTree, v: PyTree) -> PyTree:
        check_shapes(path, {"param": p, "grad": g, "velocity": v})
        return apply_momentum(v, g, momentum)

    velocity = jax.tree.map_with_path(update_velocity, param, grad, velocity)
    return jax.tree.map(lambda p, v: p - lr * v, param, velocity), velocity
