"""torch's learning-rate schedulers as optax schedules. The base rate replaces the optimizer.

Lengths count calls of `scheduler.step()`. If the torch loop makes that call once per epoch, give
`steps_per_epoch`, the number of updates in an epoch.
"""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax

from jaxopt_lessons.engine.hyperparameters import Schedule
from jaxopt_lessons.presets.arguments import (
    Count,
    Positive,
    Scalar,
    Share,
    Whole,
    ascending,
    entries,
    is_known,
)
from jaxopt_lessons.presets.curves import (
    Curve,
    Cycle,
    Gamma,
    cosine,
    from_formula,
    polynomial,
    restarts,
)
from jaxopt_lessons.presets.signatures import checking, parameters_of
from jaxopt_lessons.presets.torch.plateau import Plateau


def _at_start(label: str, given: Any) -> None:
    if given != -1:
        raise ValueError(
            f"{label} must be -1, got {given}. An optax schedule takes its position from the "
            "optimizer's state: from_optimizer sets it."
        )


def _part(label: str, part: Any) -> Schedule:
    """An entry of a sequence or a chain of schedules."""
    if not callable(part) or isinstance(part, Plateau):
        raise TypeError(f"{label} must be a function of the step, got {part!r}.")
    if isinstance(part, Cycle):
        raise ValueError(
            f"{label} cycles momentum, which is not supported in a part. Give it "
            "cycle_momentum=False, and the optimizer a momentum from optax.join_schedules."
        )
    if isinstance(part, Curve) and is_known(part.steps_per_epoch) and part.steps_per_epoch != 1:
        raise ValueError(f"{label} has steps_per_epoch. Give it to the whole alone.")
    return part


Parts = Annotated[Sequence[Schedule], entries, Annotated[Schedule, _part]]
LastEpoch = Annotated[int, _at_start]


def _shared(last_epoch: LastEpoch = -1, *, steps_per_epoch: Count = 1) -> None:
    """The keywords that follow a scheduler's own."""


scheduler = from_formula("torch", *parameters_of(_shared))


@scheduler
def StepLR(k: jax.Array, lr: Scalar, step_size: Count, gamma: Gamma = 0.1) -> jax.Array:
    """Multiply by `gamma` every `step_size` epochs.

    >>> schedule = StepLR(1.0, step_size=2, gamma=0.5, steps_per_epoch=100)
    >>> [round(float(schedule(update)), 4) for update in (199, 200, 400)]
    [1.0, 0.5, 0.25]
    """
    return lr * gamma ** (k // step_size)


@scheduler
def ExponentialLR(k: jax.Array, lr: Scalar, gamma: Gamma) -> jax.Array:
    """Multiply by `gamma` every epoch."""
    return lr * gamma**k


@scheduler
def MultiStepLR(
    k: jax.Array,
    lr: Scalar,
    milestones: Annotated[Iterable[Any], entries, Whole],
    gamma: Gamma = 0.1,
) -> jax.Array:
    """Multiply by `gamma` at each milestone, and twice at one that is listed twice."""
    return lr * gamma ** sum((k >= milestone for milestone in milestones), 0 * k)


@scheduler
def ConstantLR(k: jax.Array, lr: Scalar, factor: Share = 1 / 3, total_iters: Whole = 5) -> Any:
    """`factor` times the rate for `total_iters` epochs, then the rate."""
    return lr * jnp.where((k < total_iters) | (total_iters == 0), factor, 1)  # at 0 it never ends


@scheduler
def LinearLR(
    k: jax.Array,
    lr: Scalar,
    start_factor: Share = 1 / 3,
    end_factor: Share = 1.0,
    total_iters: Whole = 5,
) -> jax.Array:
    """A factor that goes in a straight line from `start_factor` to `end_factor`, and stays."""
    return lr * polynomial(k, start_factor, end_factor, total_iters, 1.0)


@scheduler
def PolynomialLR(k: jax.Array, lr: Scalar, total_iters: Whole = 5, power: Scalar = 1.0) -> Any:
    """lr·(1 − k / total_iters)^power, and 0 after that."""
    return polynomial(k, lr, 0.0, total_iters, power)


@scheduler
def CosineAnnealingLR(k: jax.Array, lr: Scalar, T_max: Positive, eta_min: Scalar = 0.0) -> Any:
    """A cosine down to `eta_min` at `T_max`. Unlike optax's, it rises again after that."""
    return cosine(lr, eta_min, k % (2 * T_max) / T_max)


@scheduler
def CosineAnnealingWarmRestarts(
    k: jax.Array, lr: Scalar, T_0: Count, T_mult: Count = 1, eta_min: Scalar = 0.0
) -> jax.Array:
    """Cosines down to `eta_min`: the first lasts `T_0`, and each next one `T_mult` times more."""
    return cosine(lr, eta_min, restarts(k, T_0, T_mult)[1])


@checking("torch")
def SequentialLR(
    schedulers: Parts,
    milestones: Annotated[Sequence[Any], ascending, Whole],
    last_epoch: LastEpoch = -1,
    *,
    steps_per_epoch: Count = 1,
) -> Curve:
    """Switch to the next schedule at each milestone, and count its epochs from there.

    It takes no base rate, since each schedule has its own. Any optax schedule may be among them.
    """
    if len(schedulers) != len(milestones) + 1:
        raise ValueError(
            "torch.SequentialLR: schedulers needs one entry more than milestones, got "
            f"{len(schedulers)} and {len(milestones)}."
        )
    return Curve.of(_sequential, milestones, *schedulers, steps_per_epoch=steps_per_epoch)


def _sequential(k: jax.Array, milestones: Sequence[Any], *parts: Schedule) -> jax.Array:
    return optax.join_schedules(parts, milestones)(k.astype(int))
