"""timm's RMSpropTF. Its schedules, groups and resuming are those of `presets.torch`."""

from typing import Any

from jaxopt_lessons.presets.torch.others import RMSpropTF
from jaxopt_lessons.presets.unsupported import refusal

__all__ = ["RMSpropTF"]


def __getattr__(name: str) -> Any:
    raise AttributeError(refusal("timm", name))
