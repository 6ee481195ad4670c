"""Keras's optimizers: the same names, keywords and defaults.

`@preset` adds the keywords that they all share, and `mask`, which says which leaves decay.
"""

from functools import partial
from typing import Annotated

from jaxopt_lessons.engine import Rule, ScalarOrSchedule
from jaxopt_lessons.engine.hyperparameters import FRACTION
from jaxopt_lessons.presets.arguments import (
    Beta,
    Exponent,
    Fraction,
    Number,
    Smoothing,
    Term,
    number,
    term,
)
from jaxopt_lessons.presets.keras.recipe import preset
from jaxopt_lessons.presets.signatures import Function
from jaxopt_lessons.presets.torch.optimizers import adam_rule
from jaxopt_lessons.presets.variants import KerasAdafactor, KerasLAMB, KerasScheduleFree
from jaxopt_lessons.rules import adadelta, adagrad, adamax, ftrl, lion, nadam, sgd
from jaxopt_lessons.rules.rmsprop import rmsprop

Momentum = Annotated[ScalarOrSchedule, term, FRACTION]


@preset
def SGD(learning_rate: Number = 1e-2, momentum: Momentum = 0.0, nesterov: bool = False) -> Rule:
    """`keras.optimizers.SGD`: the rate goes into the momentum."""
    return sgd.SGD(learning_rate, momentum, nesterov, lr_in_momentum=True)


@preset
def Adagrad(
    learning_rate: Number = 1e-3, initial_accumulator_value: Number = 0.1, epsilon: Number = 1e-7
) -> Rule:
    """`keras.optimizers.Adagrad`."""
    return adagrad.AdaGrad(learning_rate, initial_accumulator_value, epsilon)


@preset
def RMSprop(
    learning_rate: Number = 1e-3,
    rho: Smoothing = 0.9,
    momentum: Momentum = 0.0,
    epsilon: Number = 1e-7,
    centered: bool = False,
) -> Function:
    """`keras.optimizers.RMSprop`: ε is under the root, and the rate goes into the momentum."""
    return partial(rmsprop, learning_rate, rho, epsilon, centered=centered, momentum=momentum)


@preset
def Adadelta(learning_rate: Number = 1e-3, rho: Smoothing = 0.95, epsilon: Number = 1e-7) -> Rule:
    """`keras.optimizers.Adadelta`, whose default rate is a thousandth of the paper's."""
    return adadelta.AdaDelta(learning_rate, rho, epsilon)


@preset
def Adam(
    learning_rate: Number = 1e-3,
    beta_1: Beta = 0.9,
    beta_2: Beta = 0.999,
    epsilon: Number = 1e-7,
    amsgrad: bool = False,
) -> Rule:
    """`keras.optimizers.Adam`: ε is added before the bias correction."""
    return adam_rule(amsgrad, learning_rate, beta_1, beta_2, epsilon, eps_before_correction=True)


@preset
def AdamW(
    learning_rate: Number = 1e-3,
    weight_decay: Term = 4e-3,
    beta_1: Beta = 0.9,
    beta_2: Beta = 0.999,
    epsilon: Number = 1e-7,
    amsgrad: bool = False,
) -> Rule:
    """`keras.optimizers.AdamW`: `Adam` with weight decay by default."""
    return adam_rule(amsgrad, learning_rate, beta_1, beta_2, epsilon, eps_before_correction=True)


@preset
def Adamax(
    learning_rate: Number = 1e-3,
    beta_1: Beta = 0.9,
    beta_2: Smoothing = 0.999,
    epsilon: Number = 1e-7,
) -> Rule:
    """`keras.optimizers.Adamax`: ε is added to the maximum, not inside it."""
    return adamax.AdaMax(learning_rate, beta_1, beta_2, epsilon, eps_in_max=False)


@preset
def Nadam(
    learning_rate: Number = 1e-3, beta_1: Beta = 0.9, beta_2: Beta = 0.999, epsilon: Number = 1e-7
) -> Rule:
    """`keras.optimizers.Nadam`: torch's NAdam with `momentum_decay=1`."""
    return nadam.NAdam(learning_rate, beta_1, beta_2, epsilon, momentum_decay=1.0)


@preset
def Lion(learning_rate: Number = 1e-3, beta_1: Fraction = 0.9, beta_2: Smoothing = 0.99) -> Rule:
    """`keras.optimizers.Lion`, which has no weight decay by default."""
    return lion.Lion(learning_rate, beta_1, beta_2)


@preset
def Adafactor(
    learning_rate: Number = 1e-3,
    beta_2_decay: Exponent = -0.8,
    epsilon_1: Number = 1e-30,
    epsilon_2: Number = 1e-3,
    clip_threshold: Number = 1.0,
    relative_step: bool = True,
) -> Rule:
    """`keras.optimizers.Adafactor`: it caps the rate at 1 / √t, whatever `relative_step` says."""
    return KerasAdafactor(
        learning_rate,
        decay_rate=-beta_2_decay,
        eps=epsilon_1,
        min_parameter_scale=epsilon_2,
        clipping_threshold=clip_threshold,
    )


@preset
def Lamb(
    learning_rate: Number = 1e-3, beta_1: Beta = 0.9, beta_2: Beta = 0.999, epsilon: Number = 1e-7
) -> Rule:
    """`keras.optimizers.Lamb`: weight decay is outside the trust ratio, which every leaf gets."""
    return KerasLAMB(learning_rate, b1=beta_1, b2=beta_2, eps=epsilon)


@preset
def Ftrl(
    learning_rate: Number = 1e-3,
    learning_rate_power: Annotated[ScalarOrSchedule, number, ftrl.NON_POSITIVE] = -0.5,
    initial_accumulator_value: Number = 0.1,
    l1_regularization_strength: Number = 0.0,
    l2_regularization_strength: Number = 0.0,
    l2_shrinkage_regularization_strength: Number = 0.0,
    beta: Number = 0.0,
) -> Rule:
    """`keras.optimizers.Ftrl`, which computes each weight anew from its two sums."""
    return ftrl.Ftrl(
        learning_rate,
        power=learning_rate_power,
        initial_accumulator_value=initial_accumulator_value,
        l1=l1_regularization_strength,
        l2=l2_regularization_strength,
        shrinkage=l2_shrinkage_regularization_strength,
        beta=beta,
    )


@preset
def ScheduleFreeAdamW(
    learning_rate: Number = 2.5e-3,
    beta_1: Beta = 0.9,
    beta_2: Beta = 0.999,
    epsilon: Number = 1e-8,
    warmup_steps: Annotated[int, term] = 0,
) -> Rule:
    """`keras.optimizers.ScheduleFreeAdamW`. `jl.eval_params` returns the average; Keras cannot."""
    return KerasScheduleFree(learning_rate, warmup_steps, b1=beta_1, b2=beta_2, eps=epsilon)
