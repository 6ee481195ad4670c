"""Claims: what theory or a published figure expects, beside what a run measured."""

import dataclasses
import math
import re

import numpy as np
import numpy.typing as npt

NEVER = math.inf


@dataclasses.dataclass(frozen=True)
class Expected:
    """The closed range that each measured number must lie in, and how to say so."""

    text: str
    low: npt.ArrayLike
    high: npt.ArrayLike


@dataclasses.dataclass(frozen=True)
class Claim:
    """A sentence of a lesson, checked against a run.

    >>> Claim("descent settles at step", near(183, by=2), 184).holds
    True
    """

    text: str
    expected: Expected
    value: npt.ArrayLike

    @property
    def measured(self) -> str:
        return show(self.value)

    @property
    def holds(self) -> bool:
        value, low, high = np.asarray(self.value, float), self.expected.low, self.expected.high
        return value.shape == np.shape(low) and bool(np.all((value >= low) & (value <= high)))


def near(value: npt.ArrayLike, *, by: float = 0.0, percent: float = 0.0) -> Expected:
    """Within an absolute or a relative distance of `value`; with neither, exactly it."""
    centre = np.asarray(value, float)
    margin = by + percent / 100 * np.where(np.isfinite(centre), np.abs(centre), 0)
    tolerance = f" ± {percent:g}%" if percent else f" ± {show(by)}" if by else ""
    return Expected(show(centre) + tolerance, centre - margin, centre + margin)


def between(low: float, high: float) -> Expected:
    return Expected(f"{show(low)} to {show(high)}", low, high)


def at_most(limit: float) -> Expected:
    return Expected(f"≤ {show(limit)}", -math.inf, limit)


def at_least(limit: float) -> Expected:
    return Expected(f"≥ {show(limit)}", limit, np.finfo(float).max)


def show(values: npt.ArrayLike) -> str:
    """Numbers to four significant digits. In a lesson, only a settle step is ever infinite."""
    words = ("never" if value == NEVER else f"{value:.4g}" for value in np.ravel(values))
    return re.sub(r"e\+?(-?)0?", r"e\1", ", ".join(words))
