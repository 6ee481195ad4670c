"""Lessons whose claims are computed as they run. Needs the `lab` extra.

A lesson is one module: its docstring is the title, and its `teach()` yields the parts in order.
"""

from types import ModuleType

from jaxopt_lessons.lessons import (
    adadelta,
    adagrad,
    adam,
    momentum,
    muon,
    precision,
    rmsprop,
    schedules,
)

LESSONS: dict[str, ModuleType] = {
    "momentum": momentum,
    "schedules": schedules,
    "adagrad": adagrad,
    "rmsprop": rmsprop,
    "adadelta": adadelta,
    "adam": adam,
    "muon": muon,
    "precision": precision,
}


def title(name: str) -> str:
    """The title of a lesson."""
    return str(LESSONS[name].__doc__)
