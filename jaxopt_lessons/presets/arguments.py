"""A preset's arguments are checked by their annotations, so errors use the framework's own names.

A parameter annotated `Annotated[T, check, *limits]` gets `check(label, argument, *limits)`.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import jax
import numpy as np
import optax

from jaxopt_lessons.engine import Range, ScalarOrSchedule
from jaxopt_lessons.engine.hyperparameters import (
    DECAY,
    FRACTION,
    NON_NEGATIVE,
    omit_zero,
    validate_hyperparameter,
    validate_integer,
    validate_scalar,
)
from jaxopt_lessons.engine.validation import validate_argument
from jaxopt_lessons.pytree.dataclass import pytree_dataclass

FINITE = Range()


@pytree_dataclass
class Level:
    """A schedule that stays at one number."""

    number: Any

    def __call__(self, count: Any) -> Any:
        return self.number


def is_known(number: Any) -> bool:
    """Whether a hyperparameter is a number now, and neither a schedule nor being traced."""
    return not (callable(number) or isinstance(number, jax.core.Tracer))


def number(label: str, given: Any, allowed: Range = NON_NEGATIVE, usual: Range = FINITE) -> Any:
    """A number or a schedule, of which the framework may allow more than a rule's `usual` range.

    A rule does not check a schedule's values, so an unusual number goes to it as a schedule.
    """
    given = validate_hyperparameter(label, given, allowed)
    return Level(given) if is_known(given) and given not in usual else given


def term(label: str, given: Any, *ranges: Range) -> Any:
    """Like `number`, but None for a term that is switched off by None or a literal 0."""
    return None if omit_zero(given) is None else number(label, given, *ranges)


def positive(label: str, given: Any) -> Any:
    """A scalar above 0."""
    if is_known(scalar := validate_scalar(label, given)) and scalar <= 0:
        raise ValueError(f"{label} must be in (0, inf), got {given}.")
    return scalar


def ascending(label: str, given: Any, hint: Any) -> tuple[Any, ...]:
    """Steps that do not decrease."""
    steps = entries(label, given, hint)
    if all(map(is_known, steps)) and list(steps) != sorted(steps):
        raise ValueError(f"{label} must not decrease, got {given}.")
    return steps


def entries(label: str, given: Any, hint: Any) -> tuple[Any, ...]:
    """A sequence whose entries have one annotation."""
    if not np.iterable(given):
        raise TypeError(f"{label} must be a sequence, got {given!r}.")
    return tuple(validate_argument(f"{label}[{i}]", entry, hint) for i, entry in enumerate(given))


def pair(label: str, given: Any, *hints: Any) -> tuple[Any, ...]:
    """Two entries, each with its own annotation."""
    if len(both := entries(label, given, Any)) != 2:
        raise ValueError(f"{label} must be a pair, got {given}.")
    return tuple(validate_argument(f"{label}[{i}]", both[i], hints[i]) for i in range(2))


def checked_arguments(owner: str, hints: Mapping[str, Any], given: Mapping[str, Any]) -> Any:
    """A call's arguments by name, each checked by its annotation."""
    # torch's habit: parameters first for an optimizer, and the optimizer first for a scheduler.
    if isinstance(rate := given.get("lr"), Mapping | Iterator | optax.GradientTransformation):
        raise TypeError(
            f"{owner}: lr must be a rate, got a {type(rate).__name__}. Presets take no "
            "parameters, and a schedule is the optimizer's lr: SGD(lr=StepLR(0.1, 30))."
        )
    return {
        name: validate_argument(f"{owner}: {name}", x, hints[name]) for name, x in given.items()
    }


def checked_each(owner: str, hint: Any, **given: Any) -> tuple[Any, ...]:
    """For arguments that a framework reads, and so checks, only with some of its other options."""
    return tuple(checked_arguments(owner, dict.fromkeys(given, hint), given).values())


# These take a schedule too.
Number = Annotated[ScalarOrSchedule, number]
Term = Annotated[ScalarOrSchedule, term]
Fraction = Annotated[ScalarOrSchedule, number, FRACTION]
Beta = Annotated[ScalarOrSchedule, number, DECAY]
Smoothing = Annotated[ScalarOrSchedule, number, NON_NEGATIVE, DECAY]  # a β that may be 1 or more
# These take a number or a traced array.
Scalar = Annotated[Any, validate_scalar, NON_NEGATIVE]
OptionalScalar = Annotated[Any, validate_argument, Scalar | None]
Share = Annotated[Any, validate_scalar, FRACTION]
Positive = Annotated[Any, positive]
Exponent = Annotated[float, validate_scalar, Range(high=0)]
Whole = Annotated[Any, validate_integer, 0]
Count = Annotated[Any, validate_integer, 1]
Steps = Annotated[int, validate_integer, 1]
