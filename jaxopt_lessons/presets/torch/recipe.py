"""What all of torch's optimizers have in common."""

from collections.abc import Callable
from inspect import Parameter
from typing import Annotated, Any

from jaxopt_lessons.engine import ScalarOrSchedule, Transform
from jaxopt_lessons.engine.hyperparameters import FRACTION, NON_NEGATIVE
from jaxopt_lessons.engine.transform import as_optax
from jaxopt_lessons.engine.validation import validate_argument
from jaxopt_lessons.presets.adapters import AsInTorch, RealOnly
from jaxopt_lessons.presets.arguments import term
from jaxopt_lessons.presets.curves import Cycle
from jaxopt_lessons.presets.signatures import (
    PRECISION,
    Function,
    exposed,
    parameters_of,
    transform_of,
)
from jaxopt_lessons.presets.torch.plateau import Plateau, WithPlateau

Momentum = Annotated[ScalarOrSchedule, term, NON_NEGATIVE, FRACTION]


def preset(
    flags: str = "", *, source: str = "torch", decoupled: bool = False, real_only: bool = False
) -> Callable[[Function], Callable[..., Transform]]:
    """Make a preset of a function from torch's hyperparameters to a rule.

    The engine applies `weight_decay`, so the function need not. `flags` lists `maximize` and the
    kernel flags as they stand in torch's signature, with its `*`.
    """

    def decorate(function: Function) -> Callable[..., Transform]:
        owner, own = f"{source}.{function.__name__}", parameters_of(function)

        def build(maximize: bool = False, **given: Any) -> Transform:
            if isinstance(rate := given["lr"], Cycle):
                given |= _cycled(owner, given, rate.momentum)
            tx = transform_of(function, {"decoupled_weight_decay": decoupled} | given)
            tx = as_optax(AsInTorch(tx, maximize))
            tx = as_optax(WithPlateau(tx, rate)) if isinstance(rate, Plateau) else tx
            return as_optax(RealOnly(tx, owner)) if real_only else tx

        early, _, late = flags.partition("*")
        parameters = [
            *(p for p in own if p.kind is not p.KEYWORD_ONLY),
            *(_flag(name, Parameter.POSITIONAL_OR_KEYWORD) for name in early.split()),
            *(_flag(name, Parameter.KEYWORD_ONLY) for name in late.split()),
            *(p for p in own if p.kind is p.KEYWORD_ONLY),
        ]
        return exposed(owner, function, parameters + PRECISION, build)

    return decorate


# Kernel flags have no effect, so they go unchecked.
_FLAGS = {
    "maximize": (bool, False),
    **dict.fromkeys(["foreach", "fused"], (Annotated[bool | None, validate_argument, Any], None)),
    **dict.fromkeys(
        ["capturable", "differentiable"], (Annotated[bool, validate_argument, Any], False)
    ),
}


def _flag(name: str, kind: Any) -> Parameter:
    hint, default = _FLAGS[name]
    return Parameter(name, kind, default=default, annotation=hint)


def _cycled(owner: str, given: dict[str, Any], momentum: Any) -> dict[str, Any]:
    """A schedule that cycles momentum replaces the optimizer's own, or its β₁."""
    if "betas" in given:
        return {"betas": (momentum, given["betas"][1])}
    if "momentum" in given:
        return {"momentum": momentum}
    raise ValueError(f"{owner} has no momentum to cycle. Give its schedule cycle_momentum=False.")
