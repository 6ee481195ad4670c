"""The torch optimizers of timm and transformers, which share torch's schedules and resuming."""

from typing import Annotated, Any

import jax

from jaxopt_lessons.engine import Rule, ScalarOrSchedule
from jaxopt_lessons.engine.validation import validate_argument
from jaxopt_lessons.presets.arguments import (
    Beta,
    Exponent,
    Number,
    Positive,
    Smoothing,
    Term,
    pair,
)
from jaxopt_lessons.presets.curves import Curve, product
from jaxopt_lessons.presets.signatures import Function
from jaxopt_lessons.presets.torch.recipe import Momentum, preset
from jaxopt_lessons.presets.variants import TransformersAdafactor
from jaxopt_lessons.rules.rmsprop import rmsprop


@preset("foreach", source="timm", real_only=True)
def RMSpropTF(
    lr: ScalarOrSchedule = 1e-2,  # checked below, as the check makes a Python number of an array
    alpha: Smoothing = 0.9,
    eps: Number = 1e-10,
    weight_decay: Term = 0,
    momentum: Momentum = 0.0,
    centered: bool = False,
    decoupled_decay: bool = False,
    corrected_weight_decay: bool = False,
    lr_in_momentum: bool = True,
    caution: bool = False,
    *,
    max_lr_snapshot: jax.typing.ArrayLike | None = None,
) -> Function:
    """`timm.optim.RMSpropTF`: the mean square starts at 1, and ε is under the root.

    Args:
        max_lr_snapshot: The `lr` that timm's optimizer was constructed with, by which
            `corrected_weight_decay` divides. It defaults to `lr` if that is a Python number.
    """
    rate = validate_argument("timm.RMSpropTF: lr", lr, Number)
    if decoupled_decay and corrected_weight_decay and weight_decay is not None:
        if max_lr_snapshot is None and not isinstance(lr, int | float):
            raise ValueError(
                "timm.RMSpropTF: with an lr that can change, corrected_weight_decay needs "
                "max_lr_snapshot, the lr that timm's optimizer was constructed with."
            )
        peak = lr if max_lr_snapshot is None else max_lr_snapshot
        peak = validate_argument("timm.RMSpropTF: max_lr_snapshot", peak, Positive)
        weight_decay = Curve.of(product, weight_decay, rate, 1 / peak)  # the engine adds another η
    own: dict[str, Any] = {"weight_decay": weight_decay, "decoupled_weight_decay": decoupled_decay}
    own.update(centered=centered, momentum=momentum, lr_in_momentum=lr_in_momentum, caution=caution)
    return lambda **options: rmsprop(rate, alpha, eps, initial_scale=1.0, **options | own)


@preset(source="transformers", decoupled=True, real_only=True)
def Adafactor(
    lr: Number | None = None,
    eps: Annotated[tuple[float, float], pair, Number, Number] = (1e-30, 1e-3),
    clip_threshold: Number = 1.0,
    decay_rate: Exponent = -0.8,
    beta1: Beta | None = None,
    weight_decay: Term = 0.0,
    scale_parameter: bool = True,
    relative_step: bool = True,
    warmup_init: bool = False,
) -> Rule:
    """`transformers.Adafactor`. With `relative_step` it takes no `lr`, but min(0.01, 1 / √t)."""
    if relative_step == (lr is not None):
        raise ValueError(
            "transformers.Adafactor needs either lr with relative_step=False, or neither."
        )
    if warmup_init and not relative_step:
        raise ValueError("transformers.Adafactor: warmup_init needs relative_step=True.")
    return TransformersAdafactor(
        0.0 if lr is None else lr,
        decay_rate=-decay_rate,
        eps=eps[0],
        min_parameter_scale=eps[1],
        clipping_threshold=clip_threshold,
        momentum=beta1,
        multiply_by_parameter_scale=scale_parameter,
        relative_step=relative_step,
        warmup_init=warmup_init,
    )
