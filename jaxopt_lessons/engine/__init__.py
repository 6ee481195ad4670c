"""The `Rule` interface, and the one engine that turns any rule into an optax transform.

The names below are those that a rule and its factory need.
"""

from jaxopt_lessons.engine.hyperparameters import (
    Decay,
    DecayRate,
    Fraction,
    NonNegative,
    Range,
    ScalarOrSchedule,
)
from jaxopt_lessons.engine.optimizer import DType, from_rule
from jaxopt_lessons.engine.rule import MEAN, MEAN_SQUARE, Rule, Slot
from jaxopt_lessons.engine.schema import StateSchema
from jaxopt_lessons.engine.slots import Slots
from jaxopt_lessons.engine.transform import Transform
from jaxopt_lessons.numerics.arithmetic import abs_sq, divide, normalize, sqrt
from jaxopt_lessons.numerics.quantization import Coded, decoded
from jaxopt_lessons.pytree.dataclass import static
from jaxopt_lessons.pytree.masks import Mask

__all__ = [
    "MEAN",
    "MEAN_SQUARE",
    "Coded",
    "DType",
    "Decay",
    "DecayRate",
    "Fraction",
    "Mask",
    "NonNegative",
    "Range",
    "Rule",
    "ScalarOrSchedule",
    "Slot",
    "Slots",
    "StateSchema",
    "Transform",
    "abs_sq",
    "decoded",
    "divide",
    "from_rule",
    "normalize",
    "sqrt",
    "static",
]
