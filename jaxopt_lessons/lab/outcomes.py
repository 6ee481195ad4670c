"""What a loss curve says about its run: when it settled, and whether it blew up."""

import math

import numpy as np
import numpy.typing as npt

LONGEST_HOLD = 50
BLOW_UP = 1e3


def settle_step(losses: npt.ArrayLike, threshold: float, *, hold: int | None = None) -> np.ndarray:
    """The first step from which the loss stays under `threshold`, or infinity if there is none.

    Args:
        losses: Steps along the last axis, beginning with step 0, the start.
        threshold: The level to stay under. NaN is never under it.
        hold: How many further steps the loss must have stayed there, so that a dip at the very
            end does not count. The default is a twentieth of the steps, and at most 50.

    >>> settle_step([[9, 0, 9, 0, 0], [9, 9, 9, 9, 0]], threshold=1).tolist()
    [3.0, inf]
    """
    under = np.asarray(losses) < threshold
    if under.ndim == 0 or under.shape[-1] == 0:
        raise ValueError(f"losses need a last axis of steps, got shape {under.shape}")
    steps = under.shape[-1] - 1
    if hold is None:
        hold = _hold(steps)
    first = np.max(~under * np.arange(1, steps + 2, dtype=np.int32), axis=-1)
    return np.where(steps - first >= hold, first, np.inf)


def diverged(losses: npt.ArrayLike) -> np.ndarray:
    """Whether the last loss is not finite, or rose by over 1,000 times max(|first loss|, 1).

    >>> diverged([[2, 1], [2, 1e9], [2, float("nan")]]).tolist()
    [False, True, True]
    """
    first, last = np.asarray(losses)[..., 0], np.asarray(losses)[..., -1]
    with np.errstate(invalid="ignore", over="ignore"):
        return ~np.isfinite(last) | (last - first > BLOW_UP * np.maximum(np.abs(first), 1))


def tail_loss(losses: np.ndarray) -> np.ndarray:
    """The highest loss of the last few steps, which no lucky last bounce can lower."""
    return losses[..., -1 - _hold(losses.shape[-1] - 1) :].max(axis=-1)


def rank(blown_up: npt.ArrayLike, settled: npt.ArrayLike, tail: npt.ArrayLike) -> np.ndarray:
    """Flat indices from best to worst: soonest to settle, then lowest tail loss, diverged last."""
    return np.lexsort([np.ravel(key) for key in (tail, settled, blown_up)])


def describe_settling(step: float, has_diverged: bool = False) -> str:
    """A settle step as tables show it."""
    if has_diverged:
        return "diverged"
    return f"{step:,.0f}" if math.isfinite(step) else "never"


def _hold(steps: int) -> int:
    return min(math.ceil(steps / 20), LONGEST_HOLD)
