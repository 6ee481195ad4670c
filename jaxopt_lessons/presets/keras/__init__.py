"""Keras's optimizers and schedules, and runs that move from Keras to optax."""

from typing import Any

from jaxopt_lessons.presets.keras.muon import Muon
from jaxopt_lessons.presets.keras.optimizers import (
    SGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Ftrl,
    Lamb,
    Lion,
    Nadam,
    RMSprop,
    ScheduleFreeAdamW,
)
from jaxopt_lessons.presets.keras.recipe import exclude_from_weight_decay
from jaxopt_lessons.presets.keras.resume import from_config, from_optimizer, import_weights
from jaxopt_lessons.presets.keras.schedules import (
    CosineDecay,
    CosineDecayRestarts,
    ExponentialDecay,
    InverseTimeDecay,
    PiecewiseConstantDecay,
    PolynomialDecay,
)
from jaxopt_lessons.presets.unsupported import refusal

__all__ = [
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "CosineDecay",
    "CosineDecayRestarts",
    "ExponentialDecay",
    "Ftrl",
    "InverseTimeDecay",
    "Lamb",
    "Lion",
    "Muon",
    "Nadam",
    "PiecewiseConstantDecay",
    "PolynomialDecay",
    "RMSprop",
    "ScheduleFreeAdamW",
    "exclude_from_weight_decay",
    "from_config",
    "from_optimizer",
    "import_weights",
]


def __getattr__(name: str) -> Any:
    raise AttributeError(refusal("keras", name))
