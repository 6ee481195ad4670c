"""Each group's rate or schedule in a resumed run, and how far along the schedules are."""

from collections.abc import Sequence
from typing import Annotated, Any

from jaxopt_lessons.engine.hyperparameters import validate_integer
from jaxopt_lessons.presets.arguments import Steps
from jaxopt_lessons.presets.curves import check_continues
from jaxopt_lessons.presets.torch.plateau import Plateau
from jaxopt_lessons.presets.torch.saved_schedulers import Saved, group_schedule, read_scheduler

_NO_COUNT = "SGD does not count updates, and nor does Muon"


def group_rates(
    groups: Sequence[Saved],
    counted: int | None,
    /,
    *,
    scheduler: Any = None,
    steps_per_epoch: Steps | None = None,
    step: Annotated[int, validate_integer, 0] | None = None,
    lr: Any = None,
    new_rate: bool = False,
) -> tuple[list[Any], int]:
    """Each group's rate or schedule, and the number of updates that the schedules have seen."""
    position, present = counted if step is None else step, [group["lr"] for group in groups]
    if scheduler is not None:
        if lr is not None:
            raise ValueError("Give scheduler or lr, not both.")
        if (saved := read_scheduler(scheduler))["class"] != "ReduceLROnPlateau":
            position, steps_per_epoch = _position(saved, counted, step, steps_per_epoch)
        rates = [group_schedule(saved, x, i, steps_per_epoch or 1) for i, x in enumerate(groups)]
        return rates, position or 0
    if steps_per_epoch is not None:
        raise ValueError("steps_per_epoch goes with a scheduler.")
    if lr is None:
        if any("initial_lr" in group for group in groups):
            raise ValueError(
                "The optimizer has initial_lr, so a scheduler drives it. Give scheduler=, or lr= "
                f"to go on without it; the present rates are {present}."
            )
        return present, position or 0
    bases = [float(group.get("initial_lr", group["lr"])) for group in groups]
    rates = list(lr) if isinstance(lr, list | tuple) else [lr] * len(groups)
    if len(rates) != len(groups) or (len(set(bases)) > 1 and not isinstance(lr, list | tuple)):
        raise ValueError(f"lr must be a list with one entry per group. Their base rates: {bases}.")
    if position is None and any(map(callable, rates)):
        raise ValueError(f"{_NO_COUNT}. Give step, the schedule's position.")
    for rate, reached in zip(rates, present, strict=True):
        if callable(rate) and not (isinstance(rate, Plateau) or new_rate):
            check_continues("lr", rate, position or 0, float(reached))
    return rates, position or 0


def _position(
    saved: Saved, counted: int | None, step: int | None, steps_per_epoch: int | None
) -> tuple[int, int]:
    """The number of updates that the schedule has seen, and the number per `scheduler.step()`.

    `counted` is the optimizer's own count of updates, if it has one. The caller's `step` wins.
    """
    epoch, updates = saved["last_epoch"], counted if step is None else step
    if steps_per_epoch is None:
        made_for_batches = updates is None and saved["class"] in ("OneCycleLR", "CyclicLR")
        if not (made_for_batches or updates == epoch > 0):
            seen = _NO_COUNT if updates is None else f"{updates} updates were made"
            raise ValueError(
                f"scheduler.step() was called {epoch} times, and {seen}. Give steps_per_epoch, the "
                "number of updates per call: 1 if the scheduler steps after every batch."
            )
        steps_per_epoch = 1
    if steps_per_epoch == 1 and step is None and counted == epoch + 1:
        raise ValueError(
            f"{counted} updates were made, and scheduler.step() was called {epoch} times. Give "
            f"step={counted} if that call is still to come, or step={epoch} if it stays behind."
        )
    if steps_per_epoch == 1 and step is None and (counted is None or counted <= epoch):
        return epoch, 1  # a loss scaler skips updates, but not the scheduler's steps
    if updates is None:
        raise ValueError(
            f"{_NO_COUNT}, so the place in the epoch is unknown. Give step, the "
            f"number of updates so far: {epoch * steps_per_epoch} at the start of epoch {epoch}."
        )
    if not epoch * steps_per_epoch <= updates <= (epoch + 1) * steps_per_epoch:
        raise ValueError(
            f"{updates} updates at steps_per_epoch={steps_per_epoch} are not in the scheduler's "
            f"epoch {epoch}. Correct steps_per_epoch, or give step, the number of updates since "
            "the scheduler was made."
        )
    return updates, steps_per_epoch
