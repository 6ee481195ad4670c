"""torch's parameter groups: each has its own keywords, state and count of updates."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxopt_lessons.engine import Transform
from jaxopt_lessons.engine.hyperparameters import omit_zero
from jaxopt_lessons.engine.transform import as_optax
from jaxopt_lessons.presets.curves import Curve, Cycle
from jaxopt_lessons.presets.groups import Groups
from jaxopt_lessons.presets.torch.plateau import Plateau
from jaxopt_lessons.pytree.patterns import Patterns, normalize_patterns


def param_groups(
    preset: Callable[..., Transform],
    groups: Sequence[Mapping[str, Any]],
    *,
    frozen: Patterns = (),
    **defaults: Any,
) -> Transform:
    """torch's `AdamW([{"params": ..., "lr": ...}, ...], **defaults)`, with names for tensors.

    A group's "params" is a name or a list of them, where `*` stands for anything, or a function
    `(name, leaf) -> bool`. One group may leave it out and take the rest. Every leaf must be in
    exactly one group, or be `frozen`. A group whose gradients are all None skips the update and
    does not count it, while its schedules move on, as a parameter without a gradient does in torch.

    >>> import jax.numpy as jnp
    >>> from jaxopt_lessons.presets import torch
    >>> tx = torch.param_groups(torch.SGD, [{"params": "*.bias", "lr": 0.5}, {}], lr=0.25)
    >>> params = {"fc": {"bias": jnp.ones(()), "weight": jnp.ones(())}}
    >>> updates, state = tx.update(params, tx.init(params), params)
    >>> float(updates["fc"]["bias"]), float(updates["fc"]["weight"])
    (-0.5, -0.25)
    """
    keywords = inspect.signature(preset).parameters
    rate = defaults.get("lr", keywords["lr"].default if "lr" in keywords else None)
    if "max_lr_snapshot" in keywords and isinstance(rate, int | float):
        defaults = {"max_lr_snapshot": rate, **defaults}  # timm takes it from the default lr
    transforms, members = [], []
    for index, group in enumerate(groups):
        own = dict(group)
        chosen = own.pop("params", None)
        own.pop("name", None)  # a label for the logs
        if isinstance(rate, Curve | Cycle | Plateau) and _is_level(own.get("lr", rate)):
            raise ValueError(
                f"param_groups: group {index} has lr={own['lr']}, which the default lr's "
                "schedule would not move, while torch's moves every group. Give it a schedule of "
                "its own, or optax.constant_schedule to hold it."
            )
        members.append(chosen if chosen is None or callable(chosen) else normalize_patterns(chosen))
        transforms.append(preset(**defaults | own))
    if members.count(None) > 1:
        raise ValueError('param_groups: only one group may leave out "params" and take the rest.')
    return as_optax(Groups(tuple(transforms), tuple(members), normalize_patterns(frozen)))


def _is_level(rate: Any) -> bool:
    """Whether a rate is a number that a scheduler would scale."""
    return not callable(rate) and omit_zero(rate) is not None
