"""From a torch scheduler, live or saved, to each group's schedule."""

from collections.abc import Mapping
from typing import Any

from jaxopt_lessons.presets.arguments import Scalar, checked_each
from jaxopt_lessons.presets.curves import rate_at, reaches
from jaxopt_lessons.presets.private import private
from jaxopt_lessons.presets.signatures import parameters_of
from jaxopt_lessons.presets.torch import cycles, schedules
from jaxopt_lessons.presets.torch.chained import MULTIPLYING, ChainedScheduler
from jaxopt_lessons.presets.torch.plateau import PLATEAU_COUNTERS, Plateau, ReduceLROnPlateau
from jaxopt_lessons.presets.unsupported import refusal
from jaxopt_lessons.pytree.paths import format_names

Saved = Mapping[str, Any]

# torch does not save a scheduler's class, but no two classes have the same public attributes.
_ATTRIBUTES = {
    "StepLR": "step_size gamma",
    "MultiStepLR": "milestones gamma",
    "ExponentialLR": "gamma",
    "ConstantLR": "factor total_iters",
    "LinearLR": "start_factor end_factor total_iters",
    "PolynomialLR": "total_iters power",
    "CosineAnnealingLR": "T_max eta_min",
    "CosineAnnealingWarmRestarts": "T_0 T_i T_mult T_cur eta_min",
    "OneCycleLR": "total_steps cycle_momentum",
    "CyclicLR": "max_lrs total_size step_ratio mode gamma scale_mode cycle_momentum",
    "SequentialLR": "",
    "ReduceLROnPlateau": "mode factor patience threshold threshold_mode cooldown min_lrs eps "
    "best num_bad_epochs cooldown_counter",
}
_INCIDENTAL = {
    *("optimizer", "base_lrs", "last_epoch", "verbose", "mode_worse", "default_min_lr"),
    *("use_beta1", "base_momentums", "max_momentums"),
}
_OWN_SCHEDULE = "To supply the schedule yourself, give lr= in place of scheduler=."


def read_scheduler(scheduler: Any) -> Saved:
    """The attributes of a scheduler, its state dict or a list of several, and its "class"."""
    if isinstance(scheduler, list | tuple):
        parts = [x for each in map(read_scheduler, scheduler) for x in each.get("parts", [each])]
        if len({part["last_epoch"] for part in parts}) != 1:
            steps = [(part["class"], part["last_epoch"]) for part in parts]
            raise ValueError(
                f"The schedulers must step together, but are at {steps}. {_OWN_SCHEDULE}"
            )
        chain = {"class": "ChainedScheduler", "parts": parts, "last_epoch": parts[0]["last_epoch"]}
        return chain if len(parts) > 1 else parts[0]
    if isinstance(scheduler, Mapping):
        name, saved = _class_from_keys(scheduler), scheduler
    else:
        name, saved = f"{type(scheduler).__module__}.{type(scheduler).__name__}", vars(scheduler)
    if (name := name.removeprefix("torch.optim.lr_scheduler.")) == "ChainedScheduler":
        return read_scheduler(private(saved, "_schedulers"))
    if name not in _ATTRIBUTES:
        raise ValueError(f"{refusal('torch', name)} {_OWN_SCHEDULE}")
    return {**saved, "class": name}


def _class_from_keys(saved: Saved) -> str:
    public = {key for key in saved if not key.startswith("_")} - _INCIDENTAL
    telling = {"_milestones": "SequentialLR", "_schedulers": "ChainedScheduler"}
    fitting = {name: set(keys.split()) for name, keys in _ATTRIBUTES.items() if keys}
    fitting |= {name: set() for key, name in telling.items() if key in saved}
    fitting = {name: keys for name, keys in fitting.items() if keys <= public}
    if not fitting:
        return (
            "LambdaLR"
            if "lr_lambdas" in saved
            else f"scheduler with the keys {format_names(saved)}"
        )
    name = max(fitting, key=lambda name: len(fitting[name]))
    if extra := public - fitting[name]:
        raise ValueError(
            f"The scheduler has {name}'s keys, but also {format_names(extra)}, so it may be a "
            f"subclass with other rates. If it steps as {name} does, delete those keys. "
            f"{_OWN_SCHEDULE}"
        )
    return name


def group_schedule(saved: Saved, group: Saved, index: int, steps_per_epoch: int) -> Any:
    """One group's schedule, checked against the rate that torch has reached."""
    name, epoch, rate = saved["class"], saved["last_epoch"], float(group["lr"])
    if name == "ReduceLROnPlateau":
        floors = saved["min_lrs"]
        floor = floors[index] if index < len(floors) else saved.get("default_min_lr")
        fresh = _made(ReduceLROnPlateau, saved, lr=rate, min_lr=floor)
        return Plateau(fresh.start._replace(**{key: saved[key] for key in PLATEAU_COUNTERS}))
    if name in MULTIPLYING and index >= len(saved["base_lrs"]):  # the group was added later
        factor = rate_at(_curve({**saved, "base_lrs": [1.0]}, group, 0), epoch)
        saved = {**saved, "base_lrs": {index: rate / factor if factor else rate}}
    curve = _curve(saved, group, index, steps_per_epoch=steps_per_epoch)
    if not reaches(curve, count := epoch * steps_per_epoch, rate):
        raise ValueError(
            f"Group {index} has lr={rate:g}, but {name} alone gives {rate_at(curve, count):g} at "
            f"its epoch {epoch}. If a second scheduler has changed it, give a list of both. Or it "
            f"was edited, or the two were saved at different times. {_OWN_SCHEDULE}"
        )
    return curve


def _curve(saved: Saved, group: Saved, index: int, **given: Any) -> Any:
    match name := saved["class"]:
        case "ChainedScheduler":
            return ChainedScheduler([_curve(x, group, index) for x in saved["parts"]], **given)
        case "SequentialLR":
            parts = [_curve(read_scheduler(x), group, index) for x in private(saved, "_schedulers")]
            return schedules.SequentialLR(parts, private(saved, "_milestones"), **given)
        case "OneCycleLR":
            return _one_cycle(saved, group, **given)
        case "ReduceLROnPlateau":
            raise ValueError(f"ReduceLROnPlateau must be the only scheduler. {_OWN_SCHEDULE}")
        case "MultiStepLR":  # torch never reaches a milestone such as 0.75 * 90
            times = saved["milestones"].items()
            given["milestones"] = sorted(x for x, n in times for _ in range(n) if x % 1 == 0)
    try:
        base = saved["base_lrs"][index]
    except IndexError:
        raise ValueError(f"Group {index} was added after the {name}. {_OWN_SCHEDULE}") from None
    if isinstance(saved.get("T_cur"), float):
        raise ValueError(
            f"This {name} was stepped with an explicit epoch. For epoch + i / iters, give "
            f"lr={name}(lr, T_0 * iters, ...) in place of scheduler=."
        )
    if name == "CyclicLR":
        return _cyclic(saved, index, base_lr=base, **given)
    return _made(getattr(schedules, name), saved, lr=base, **given)


def _made(factory: Any, saved: Saved, **given: Any) -> Any:
    """A schedule from the attributes that are named like its keywords, and from others."""
    keywords = {keyword.name for keyword in parameters_of(factory)} - {"last_epoch"}
    return factory(**{keyword: saved[keyword] for keyword in keywords & saved.keys()} | given)


def _one_cycle(saved: Saved, group: Saved, **given: Any) -> Any:
    def noted(*keys: str) -> tuple[Any, ...]:
        return checked_each("The group under OneCycleLR", Scalar, **{x: group[x] for x in keys})

    if "max_lr" not in group:
        raise ValueError("The group lacks max_lr, so this OneCycleLR was not its scheduler.")
    ends = [phase["end_step"] for phase in private(saved, "_schedule_phases")]
    rates, strategy = noted("initial_lr", "max_lr", "min_lr"), private(saved, "_anneal_func_type")
    momenta = saved["cycle_momentum"] and noted("max_momentum", "base_momentum")
    return cycles.one_cycle(ends, rates, momenta, strategy, **given)


def _cyclic(saved: Saved, index: int, **given: Any) -> Any:
    if isinstance(scale_fn := private(saved, "_scale_fn_custom"), Mapping):
        raise ValueError(f"torch does not save CyclicLR's scale_fn. {_OWN_SCHEDULE}")
    keys = ["max_lr", "base_momentum", "max_momentum"] if saved["cycle_momentum"] else ["max_lr"]
    given |= {key: saved[f"{key}s"][index] for key in keys}
    up = saved["total_size"] * saved["step_ratio"]
    given.update(step_size_up=up, step_size_down=saved["total_size"] - up, scale_fn=scale_fn)
    return _made(cycles.CyclicLR, saved, **given)
