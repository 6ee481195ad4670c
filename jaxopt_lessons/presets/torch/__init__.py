"""PyTorch's optimizers and schedulers, and runs that move between torch and JAX."""

from typing import Any

from jaxopt_lessons.presets.torch.chained import ChainedScheduler
from jaxopt_lessons.presets.torch.cycles import CyclicLR, OneCycleLR
from jaxopt_lessons.presets.torch.export import to_optimizer
from jaxopt_lessons.presets.torch.groups import param_groups
from jaxopt_lessons.presets.torch.optimizers import (
    ASGD,
    SGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Muon,
    NAdam,
    RAdam,
    RMSprop,
    Rprop,
    SparseAdam,
)
from jaxopt_lessons.presets.torch.plateau import ReduceLROnPlateau, step_scheduler
from jaxopt_lessons.presets.torch.resume import from_optimizer, from_state_dict
from jaxopt_lessons.presets.torch.schedules import (
    ConstantLR,
    CosineAnnealingLR,
    CosineAnnealingWarmRestarts,
    ExponentialLR,
    LinearLR,
    MultiStepLR,
    PolynomialLR,
    SequentialLR,
    StepLR,
)
from jaxopt_lessons.presets.torch.weights import export_weights, import_weights
from jaxopt_lessons.presets.unsupported import refusal

__all__ = [
    "ASGD",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CyclicLR",
    "ExponentialLR",
    "LinearLR",
    "MultiStepLR",
    "Muon",
    "NAdam",
    "OneCycleLR",
    "PolynomialLR",
    "RAdam",
    "RMSprop",
    "ReduceLROnPlateau",
    "Rprop",
    "SequentialLR",
    "SparseAdam",
    "StepLR",
    "export_weights",
    "from_optimizer",
    "from_state_dict",
    "import_weights",
    "param_groups",
    "step_scheduler",
    "to_optimizer",
]


def __getattr__(name: str) -> Any:
    raise AttributeError(refusal("torch", name))
