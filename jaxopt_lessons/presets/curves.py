"""Schedules as values, and the shapes that the frameworks' schedules have in common."""

import contextlib
import inspect
import math
from collections.abc import Callable
from typing import Annotated, Any, NoReturn

import jax
import jax.numpy as jnp
import optax

from jaxopt_lessons.engine import divide, static
from jaxopt_lessons.engine.hyperparameters import NON_NEGATIVE, validate_scalar
from jaxopt_lessons.presets.arguments import is_known
from jaxopt_lessons.presets.signatures import Function, exposed, parameters_of
from jaxopt_lessons.pytree.dataclass import MaybeStatic, pytree_dataclass


@pytree_dataclass
class Curve:
    """An optax schedule: `formula(k, *arguments)`, where k counts whole epochs.

    Other numbers among the arguments do not recompile a jitted step. Other options do.
    """

    formula: Function = static()
    held: tuple[MaybeStatic, ...]
    steps_per_epoch: Any

    @classmethod
    def of(cls, formula: Function, *arguments: Any, steps_per_epoch: Any = 1) -> "Curve":
        held = tuple(
            MaybeStatic(None, x) if isinstance(x, bool) else MaybeStatic.wrap(x) for x in arguments
        )
        return cls(formula, held, steps_per_epoch)

    @property
    def arguments(self) -> list[Any]:
        return [argument.unwrap() for argument in self.held]

    def __call__(self, count: jax.typing.ArrayLike) -> jax.Array:
        return _evaluate(self, count)


@jax.jit  # one dispatch, even if the caller does not jit
@jax.numpy_dtype_promotion("standard")
def _evaluate(curve: Curve, count: jax.Array) -> jax.Array:
    epoch = (count // curve.steps_per_epoch).astype(float)
    return jnp.asarray(inspect.unwrap(curve.formula)(epoch, *curve.arguments), dtype=float)


def from_formula(
    source: str, *shared: inspect.Parameter
) -> Callable[[Function], Callable[..., Curve]]:
    """Turn a formula for the rate at k into a function of its other arguments and `shared`."""

    def decorate(formula: Function) -> Callable[..., Curve]:
        _, *own = parameters_of(formula)

        def curve(steps_per_epoch: Any = 1, **given: Any) -> Curve:
            # pickle looks the formula up by its name, under which stands `public`.
            return Curve.of(public, *(given[p.name] for p in own), steps_per_epoch=steps_per_epoch)

        public: Function = exposed(f"{source}.{formula.__name__}", formula, [*own, *shared], curve)
        return public

    return decorate


@pytree_dataclass
class Cycle:
    """A schedule of the rate that comes with one for the momentum or β₁.

    `optax.inject_hyperparams` would pass on the rate alone. It takes whatever has `init` and
    `update` for a stateful schedule, which gives this class its chance to refuse.
    """

    rate: Curve
    momentum: Curve

    def __call__(self, count: jax.typing.ArrayLike) -> jax.Array:
        return self.rate(count)

    def init(self, *state: Any, **extra: Any) -> NoReturn:
        raise TypeError(
            "This schedule also cycles the momentum, which optax.inject_hyperparams would drop. "
            "Inject schedule.rate as the rate and schedule.momentum as the momentum or first of "
            "the betas, or give the schedule cycle_momentum=False."
        )

    update = init


def rate_at(schedule: Any, count: int) -> float:
    """A schedule's value. Ours are evaluated in float64, which a user's may not be written for."""
    width = jax.enable_x64() if isinstance(schedule, Curve | Cycle) else contextlib.nullcontext()
    try:
        with width, jax.numpy_dtype_promotion("standard"):
            return float(schedule(jnp.asarray(count, jnp.int32)))
    except jax.errors.JAXTypeError as error:
        raise ValueError("JAX cannot trace the schedule. Give lr= one in jax.numpy.") from error


def reaches(schedule: Any, count: int, rate: float) -> bool:
    """Whether a schedule gives the rate that a framework has saved."""
    rounding = 1e-9 if isinstance(schedule, Curve | Cycle) else 1e-6
    slack = rounding * max(abs(rate_at(schedule, k)) for k in (0, count // 2))
    return math.isclose(rate, rate_at(schedule, count), rel_tol=1e-4, abs_tol=slack)


def check_continues(label: str, schedule: Any, count: int, rate: float) -> None:
    """Refuse a schedule that is not the run's. `rate` is the next update's or the last's."""
    if not any(reaches(schedule, k, rate) for k in (count, max(count - 1, 0))):
        raise ValueError(
            f"{label} gives {rate_at(schedule, count):g} after {count} updates, but the run's rate "
            f"is {rate:g}. A schedule must return the rate itself, not a factor, and count "
            "updates, not epochs. If a new rate is meant, give new_rate=True."
        )


@pytree_dataclass
class Base:
    """The γ of γᵏ, held as its logarithm: float32 keeps only three digits of 1 − 0.9999."""

    log: Any

    @classmethod
    def of(cls, label: str, given: Any) -> "Base":
        if is_known(gamma := validate_scalar(label, given, NON_NEGATIVE)):
            return cls(math.log(gamma) if gamma else -1e20)  # finite, so that 0⁰ is 1
        return cls(jnp.maximum(jnp.log(gamma), -1e20))

    def __pow__(self, exponent: jax.Array) -> jax.Array:
        return jnp.exp(self.log * exponent)


Gamma = Annotated[Any, Base.of]


def product(k: jax.Array, *factors: Any) -> Any:
    """The formula that multiplies numbers and schedules."""
    return math.prod(x(k.astype(int)) if callable(x) else x for x in factors)


def cosine(start: Any, end: Any, progress: jax.Array) -> jax.Array:
    """Half a cosine wave from `start` at 0 to `end` at 1. It swings back after that."""
    return end + (start - end) * jnp.cos(jnp.pi / 2 * progress) ** 2


def polynomial(k: jax.Array, start: Any, end: Any, length: Any, exponent: Any) -> jax.Array:
    """From `start` to `end` in `length` steps, then level. With no length it stays at `start`."""
    # XLA may divide by way of a reciprocal, which can leave length / length just short of 1.
    progress = jnp.where((k >= length) & (length > 0), 1, divide(k, length))
    return optax.polynomial_schedule(start, end, exponent, 1)(progress)


def restarts(k: jax.Array, first: Any, growth: Any) -> tuple[jax.Array, jax.Array]:
    """The cycle that k is in and the progress through it, if cycle i lasts first·growthⁱ."""
    even = growth == 1
    ratio = jnp.where(even, 2, growth)

    def start(cycle: jax.Array) -> jax.Array:
        exact = first * (ratio**cycle - 1) / (ratio - 1)
        nearest = jnp.round(exact)  # powers are inexact, and a restart must not slip a step
        return jnp.where(jnp.isclose(exact, nearest, 8 * jnp.finfo(k.dtype).eps), nearest, exact)

    near = jnp.round(jnp.log1p(k / first * (ratio - 1)) / jnp.log(ratio))
    cycle = jnp.where(even, k // first, near - (k < start(near)))
    return cycle, (k - jnp.where(even, cycle * first, start(cycle))) / (first * growth**cycle)
