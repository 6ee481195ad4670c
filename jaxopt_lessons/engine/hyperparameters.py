"""Hyperparameters: their ranges, validation and schedules."""

import dataclasses
import math
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxopt_lessons.pytree.dataclass import MaybeStatic, PyTree, pytree_dataclass, static

Schedule = Callable[[Any], Any]
ScalarOrSchedule = ArrayLike | Schedule
type Scalar = jax.Array | float


@pytree_dataclass
class DecayRate:
    """The decay β of an exponential moving average.

    It stores 1 − β, because float32 keeps seven digits of 0.001 but only four of 1 − 0.999.
    """

    complement: Scalar
    # 1 / (1 − βᵗ), which `bind_to_step` computes once for all leaves.
    _inverse_correction: Scalar | None = None

    @property
    def rate(self) -> Scalar:
        """β itself."""
        return 1 - self.complement

    def average(self, old: jax.Array, new: jax.Array) -> jax.Array:
        """β·old + (1 − β)·new."""
        return old - self.complement * old + self.complement * new

    def unbiased(self, average: ArrayLike) -> jax.Array:
        """average / (1 − βᵗ) at the current update, the bias correction for a start at 0."""
        return self._inverse_correction * average  # type: ignore[operator, return-value]

    def look_ahead(self, average: jax.Array, new: jax.Array) -> jax.Array:
        """Nesterov's `unbiased`: β·average / (1 − βᵗ⁺¹) + (1 − β)·new / (1 − βᵗ)."""
        next_correction = self.complement + self.rate / self.unbiased(1)
        return self.rate / next_correction * average + self.unbiased(self.complement) * new

    def correction(self, t: jax.Array) -> jax.Array:
        """1 − βᵗ, without cancellation near β = 1 or an infinite derivative at β = 0."""
        eps = jnp.finfo(jnp.result_type(self.complement)).eps
        below_one = jnp.minimum(self.complement, 1 - eps)
        return jnp.where(t == 1, self.complement, -jnp.expm1(t * jnp.log1p(-below_one)))


# Compared by identity, or the cache of `Annotated` would confuse DECAY with an equal range.
@dataclasses.dataclass(frozen=True, eq=False)
class Range:
    """The interval from `low` to `high` in which a hyperparameter must be. It must be finite."""

    low: float = -math.inf
    high: float = math.inf
    open_above: bool = False

    def __contains__(self, number: float) -> bool:
        is_below = number < self.high if self.open_above else number <= self.high
        return math.isfinite(number) and self.low <= number and is_below

    def __str__(self) -> str:
        left = "(" if self.low == -math.inf else "["
        right = ")" if self.open_above or self.high == math.inf else "]"
        return f"{left}{self.low:g}, {self.high:g}{right}"


FINITE = Range()
NON_NEGATIVE = Range(0)
FRACTION = Range(0, 1)
DECAY = Range(0, 1, open_above=True)

# Annotations for the fields of a rule. The caller passes a number, an array or a schedule, and
# `step` sees a scalar array, or a `DecayRate` for a `Decay`. No one type describes both.
NonNegative = Annotated[Any, NON_NEGATIVE]
Fraction = Annotated[Any, FRACTION]
Decay = Annotated[Any, DECAY]


def validate_scalar(name: str, value: PyTree, allowed: Range = FINITE) -> Scalar:
    """Return a valid hyperparameter as a Python float, or unchanged if it is a tracer."""
    _check_scalar_type(name, value)
    if isinstance(value, jax.core.Tracer):
        return value
    if float(value) not in allowed:
        raise ValueError(f"{name} must be in {allowed}, got {value}.")
    return float(value)


def validate_integer(name: str, value: PyTree, minimum: int) -> PyTree:
    """`validate_scalar` for a number of steps, which is clamped to the range of an int32 count."""
    number = validate_scalar(name, value, Range(minimum))
    if not isinstance(number, float):
        return number
    if not number.is_integer():
        raise ValueError(f"{name} must be an integer, got {value}.")
    return min(int(number), 2**31 - 1)


def validate_hyperparameter(
    name: str, value: ScalarOrSchedule, allowed: Range = FINITE
) -> Scalar | Schedule:
    """`validate_scalar`, but a schedule is returned unchanged."""
    return value if callable(value) else validate_scalar(name, value, allowed)


def omit_zero[Value](value: Value) -> Value | None:
    """Replace a literal zero by None, so that a disabled term is not computed."""
    return None if isinstance(value, int | float) and value == 0 else value


def _check_scalar_type(name: str, value: PyTree) -> None:
    dtype = value.dtype if hasattr(value, "dtype") else np.dtype(type(value))
    is_float = jnp.issubdtype(dtype, jnp.floating)
    if hasattr(value, "dtype") and (dtype.kind == "c" or (is_float and dtype.itemsize < 4)):
        raise ValueError(
            f"{name} must be float32 or float64, got {dtype}. With optax.inject_hyperparams, set "
            "hyperparam_dtype=jnp.float32."
        )
    if not (is_float or jnp.issubdtype(dtype, jnp.integer)):
        raise TypeError(f"{name} must be a real number, got {value!r}.")
    if np.ndim(value) != 0:
        raise ValueError(
            f"{name} must be a scalar, got shape {np.shape(value)}. Use jax.vmap to try several "
            "values, or optax.partition to give each leaf its own."
        )


@pytree_dataclass
class _ScheduledValue:
    schedule: MaybeStatic[Schedule]
    name: str = static()
    is_decay: bool = static()

    def evaluate(self, count: jax.Array) -> Scalar | DecayRate:
        # optax's schedules mix an integer count with floats.
        with jax.numpy_dtype_promotion("standard"):
            value = self.schedule.unwrap()(count)
        _check_scalar_type(f"The value of the schedule for {self.name}", value)
        return DecayRate(1 - value) if self.is_decay else value


def canonicalize_hyperparameter(name: str, value: ScalarOrSchedule, allowed: Range) -> PyTree:
    """Validate a hyperparameter, and return it as the pytree that an optimizer stores."""
    if isinstance(value, DecayRate | _ScheduledValue):  # a field of another rule
        return value
    is_decay = allowed is DECAY
    if callable(value):
        return _ScheduledValue(MaybeStatic.wrap(value), name, is_decay)
    number = validate_scalar(name, value, allowed)
    return DecayRate(1 - number) if is_decay else number


def _is_scheduled(node: object) -> bool:
    return isinstance(node, _ScheduledValue)


def has_schedules(tree: PyTree) -> bool:
    """Whether any canonical hyperparameter in `tree` is a schedule."""
    return any(map(_is_scheduled, jax.tree.leaves(tree, is_leaf=_is_scheduled)))


def evaluate_schedules[Tree](tree: Tree, count: PyTree) -> Tree:
    """Replace each canonical schedule in `tree` by its value after `count` updates."""
    return jax.tree.map(
        lambda node: node.evaluate(count) if _is_scheduled(node) else node,
        tree,
        is_leaf=_is_scheduled,
    )


def bind_to_step[Tree](tree: Tree, t: jax.Array) -> Tree:
    """Make every number in `tree` an array, and compute the bias corrections of update `t`."""

    def bind(node: PyTree) -> PyTree:
        if not isinstance(node, DecayRate):
            return jnp.asarray(node, dtype=float)
        decay = DecayRate(bind(node.complement))
        return DecayRate(decay.complement, 1 / decay.correction(t))

    return jax.tree.map(bind, tree, is_leaf=lambda node: isinstance(node, DecayRate))
