"""torch.optim's optimizers: the same names, keywords and defaults, less the parameter list.

`foreach`, `fused`, `capturable` and `differentiable` choose among torch's kernels and do not
change results, so they are accepted and have no effect.
"""

from functools import partial
from typing import Annotated, Any, Literal

from optax.contrib import MuonDimensionNumbers

from jaxopt_lessons.engine import Range, Rule, ScalarOrSchedule
from jaxopt_lessons.engine.hyperparameters import DECAY, FRACTION, NON_NEGATIVE
from jaxopt_lessons.presets.arguments import (
    FINITE,
    Beta,
    Exponent,
    Fraction,
    Number,
    Smoothing,
    Steps,
    Term,
    is_known,
    number,
    pair,
    term,
)
from jaxopt_lessons.presets.signatures import Function
from jaxopt_lessons.presets.torch.recipe import Momentum, preset
from jaxopt_lessons.presets.variants import TorchAdafactor, TorchMuon, TorchRprop
from jaxopt_lessons.pytree.patterns import Patterns, normalize_patterns
from jaxopt_lessons.rules import adadelta, adagrad, adam, adamax, asgd, nadam, radam, rmsprop, sgd
from jaxopt_lessons.rules.amsgrad import AMSGrad
from jaxopt_lessons.rules.matrix.assignment import Assignment
from jaxopt_lessons.rules.matrix.newton_schulz import STANDARD, validate_coefficients

Pair = tuple[ScalarOrSchedule, ScalarOrSchedule]
Betas = Annotated[Pair, pair, Beta, Beta]
Growing = Annotated[ScalarOrSchedule, number, Range(1)]
Signed = Annotated[ScalarOrSchedule, number, FINITE, NON_NEGATIVE]


def _may_be_zero(momentum: Any) -> bool:
    return not is_known(momentum) or momentum == 0


@preset("* maximize foreach differentiable fused")
def SGD(
    lr: Number = 1e-3,
    momentum: Momentum = 0,
    dampening: Annotated[ScalarOrSchedule, term, FRACTION] = 0,
    weight_decay: Term = 0,
    nesterov: bool = False,
) -> Rule:
    """`torch.optim.SGD`: the rate multiplies the momentum's result."""
    if nesterov and momentum is None:
        raise ValueError("torch.SGD: nesterov needs momentum above 0, got momentum=0.")
    if nesterov and (callable(dampening) or (is_known(dampening) and dampening)):
        raise ValueError(f"torch.SGD: nesterov needs dampening 0, got dampening={dampening}.")
    damped = None if momentum is None or nesterov else dampening
    return sgd.SGD(lr, momentum, nesterov, damped, skip_zero_momentum=_may_be_zero(momentum))


@preset("foreach * maximize differentiable fused")
def Adagrad(
    lr: Number = 1e-2,
    lr_decay: Term = 0,
    weight_decay: Term = 0,
    initial_accumulator_value: Number = 0,
    eps: Number = 1e-10,
) -> Rule:
    """`torch.optim.Adagrad`: the sum starts at 0, and ε is added to its root."""
    return adagrad.AdaGrad(lr, initial_accumulator_value, eps, eps_in_sqrt=False, lr_decay=lr_decay)


@preset("capturable foreach maximize differentiable")
def RMSprop(
    lr: Number = 1e-2,
    alpha: Smoothing = 0.99,
    eps: Number = 1e-8,
    weight_decay: Term = 0,
    momentum: Momentum = 0,
    centered: bool = False,
) -> Function:
    """`torch.optim.RMSprop`: ε is added to the root, and the rate comes after the momentum.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.presets.torch.RMSprop(lr=0.01, alpha=0.99), jnp.ones(2)
    >>> updates, state = tx.update(jnp.array([2.0, -0.5]), tx.init(params), params)
    >>> [round(update, 4) for update in updates.tolist()]
    [-0.1, 0.1]
    """
    form = {
        "eps_in_sqrt": False,
        "lr_in_momentum": False,
        "skip_zero_momentum": _may_be_zero(momentum),
    }
    rule = rmsprop.RMSProp(lr, alpha, eps, centered=centered, momentum=momentum, **form)
    return partial(rmsprop.from_rmsprop, rule)


@preset("foreach * capturable maximize differentiable")
def Adadelta(
    lr: Number = 1.0,
    rho: Annotated[ScalarOrSchedule, number, FRACTION, DECAY] = 0.9,
    eps: Number = 1e-6,
    weight_decay: Term = 0,
) -> Rule:
    """`torch.optim.Adadelta`."""
    return adadelta.AdaDelta(lr, rho, eps)


@preset("* foreach maximize capturable differentiable fused")
def Adam(
    lr: Number = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Number = 1e-8,
    weight_decay: Term = 0,
    amsgrad: bool = False,
    *,
    decoupled_weight_decay: bool = False,
) -> Rule:
    """`torch.optim.Adam`: weight decay joins the gradient, unless it is decoupled."""
    return adam_rule(amsgrad, lr, *betas, eps)


@preset("* maximize foreach capturable differentiable fused", decoupled=True)
def AdamW(
    lr: Number = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Number = 1e-8,
    weight_decay: Term = 1e-2,
    amsgrad: bool = False,
) -> Rule:
    """`torch.optim.AdamW`: `Adam` with decoupled weight decay."""
    return adam_rule(amsgrad, lr, *betas, eps)


def adam_rule(amsgrad: bool, *numbers: Any, **options: Any) -> Rule:
    """torch's and Keras's Adam. Their AMSGrad takes the maximum of v, not of v̂."""
    rule: Any = partial(AMSGrad, max_before_correction=True) if amsgrad else adam.Adam
    return rule(*numbers, **options)


@preset("foreach * maximize differentiable capturable")
def Adamax(
    lr: Number = 2e-3, betas: Betas = (0.9, 0.999), eps: Number = 1e-8, weight_decay: Term = 0
) -> Rule:
    """`torch.optim.Adamax`."""
    return adamax.AdaMax(lr, *betas, eps)


@preset("* foreach maximize capturable differentiable")
def NAdam(
    lr: Number = 2e-3,
    betas: Betas = (0.9, 0.999),
    eps: Number = 1e-8,
    weight_decay: Term = 0,
    momentum_decay: Number = 4e-3,
    decoupled_weight_decay: bool = False,
) -> Rule:
    """`torch.optim.NAdam`: the look-ahead warms up at a pace set by `momentum_decay`."""
    return nadam.NAdam(lr, *betas, eps, momentum_decay=momentum_decay)


@preset("* foreach maximize capturable differentiable")
def RAdam(
    lr: Number = 1e-3,
    betas: Betas = (0.9, 0.999),
    eps: Number = 1e-8,
    weight_decay: Term = 0,
    decoupled_weight_decay: bool = False,
) -> Rule:
    """`torch.optim.RAdam`: ε is added before the bias correction."""
    return radam.RAdam(lr, *betas, eps, eps_before_correction=True)


@preset("* foreach maximize", decoupled=True, real_only=True)
def Adafactor(
    lr: Number = 1e-2,
    beta2_decay: Exponent = -0.8,
    eps: Annotated[tuple[float | None, float], pair, Number | None, Number] = (None, 1e-3),
    d: Growing = 1.0,
    weight_decay: Term = 0.0,
) -> Rule:
    """`torch.optim.Adafactor`: it factors the last two axes, and caps the rate at 1 / √t.

    An `eps[0]` of None is float32's epsilon for half-precision weights too.
    """
    return TorchAdafactor(
        lr, decay_rate=-beta2_decay, floor=eps[0], min_parameter_scale=eps[1], clipping_threshold=d
    )


@preset("maximize", real_only=True)
def SparseAdam(lr: Number = 1e-3, betas: Betas = (0.9, 0.999), eps: Number = 1e-8) -> Rule:
    """`torch.optim.SparseAdam`, for dense gradients: a row of zeros counts as absent."""
    return adam.LazyAdam(lr, *betas, eps, eps_before_correction=True)


@preset("* capturable foreach maximize differentiable")
def Rprop(
    lr: Number = 1e-2,
    etas: Annotated[Pair, pair, Fraction, Growing] = (0.5, 1.2),
    step_sizes: Annotated[Pair, pair, Number, Number] = (1e-6, 50),
) -> Rule:
    """`torch.optim.Rprop`: `lr` is the first step size, and a schedule has no effect after it."""
    return TorchRprop(lr, *etas, *step_sizes)


@preset("foreach maximize differentiable capturable")
def ASGD(
    lr: Number = 1e-2,
    lambd: Signed = 1e-4,
    alpha: Signed = 0.75,
    t0: Signed = 1e6,
    weight_decay: Term = 0,
) -> Rule:
    """`torch.optim.ASGD`. `jl.eval_params` returns the average, torch's `ax`."""
    return asgd.ASGD(lr, lambd, alpha, t0)


@preset(decoupled=True)
def Muon(
    lr: Number = 1e-3,
    weight_decay: Term = 0.1,
    momentum: Smoothing = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = STANDARD,
    eps: Number = 1e-7,
    ns_steps: Steps = 5,
    adjust_lr_fn: Literal["original", "match_rms_adamw", "spectral_unclamped"] | None = None,
    *,
    transposed: Patterns = (),
) -> Rule:
    """`torch.optim.Muon`, for matrices only. It iterates in float32, where torch uses bfloat16.

    Args:
        transposed: The leaves that are laid out as (inputs, outputs), as Flax's kernels are. A
            step's length depends on that. Resuming finds them from the mapping.
    """
    layouts = dict.fromkeys(normalize_patterns(transposed), MuonDimensionNumbers(0, 1))
    layouts.setdefault("*", MuonDimensionNumbers(1, 0))
    return TorchMuon(
        lr,
        momentum,
        eps,
        validate_coefficients("torch.Muon: ns_coefficients", ns_coefficients),
        ns_steps,
        nesterov,
        consistent_rms=0.2 if adjust_lr_fn == "match_rms_adamw" else None,
        spectral_unclamped=adjust_lr_fn == "spectral_unclamped",
        bias_correction=False,
        assignment=Assignment.parse("muon", layouts, None),
    )
