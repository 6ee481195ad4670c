"""The options that optimizers share, and signatures that spell them out."""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import TypedDict, cast

from jaxopt_lessons.engine.hyperparameters import ScalarOrSchedule
from jaxopt_lessons.engine.optimizer import DType, from_rule
from jaxopt_lessons.pytree.masks import Mask


class _StateDtype(TypedDict, total=False):
    state_dtype: DType


class _Rounding(TypedDict, total=False):
    stochastic_rounding: bool


class _Mask(TypedDict, total=False):
    mask: Mask


class _Decoupling(TypedDict, total=False):
    decoupled_weight_decay: bool


class _WeightDecay(TypedDict, total=False):
    weight_decay: ScalarOrSchedule | None


# Each class lists the options of `from_rule` that a factory does not name itself.


class PrecisionOptions(_StateDtype, _Rounding):
    """For a factory that names `weight_decay` and `mask`, and whose rule applies the decay."""


class MaskOptions(PrecisionOptions, _Mask):
    """For a factory that names `weight_decay`, and whose rule applies the decay."""


class DecouplingOptions(PrecisionOptions, _Decoupling):
    """For a factory that names `weight_decay` and `mask`."""


class DecayOptions(MaskOptions, _Decoupling):
    """For a factory that names `weight_decay`."""


class SharedOptions(DecayOptions, _WeightDecay):
    """All the options."""


class ScalerOptions(_StateDtype, _Mask, _Decoupling, _WeightDecay):
    """For a transform in the middle of a chain, which never rounds."""


class ScheduleFreeOptions(_Rounding, _Mask):
    """For a factory that names `weight_decay` and `state_dtype`, and whose rule applies decay."""


def wrap_with_signature[Result](
    function: Callable[..., object], signature: inspect.Signature, call: Callable[..., Result]
) -> Callable[..., Result]:
    """A function with `signature` and the docstring of `function`, which calls `call` by keyword.

    `optax.inject_hyperparams` and `help` read the signature.
    """

    @functools.wraps(function)
    def wrapper(*args: object, **kwargs: object) -> Result:
        try:
            if unexpected := kwargs.keys() - signature.parameters.keys():
                raise TypeError(f"got an unexpected keyword argument {min(unexpected)!r}")
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{function.__name__}() {error}") from None
        bound.apply_defaults()
        return call(**bound.arguments)

    vars(wrapper)["__signature__"] = signature
    return wrapper


def expand_options[Factory: Callable[..., object]](factory: Factory, **defaults: object) -> Factory:
    """Replace `**options: Unpack[...]` in the signature of `factory` by its keys.

    Their defaults are `defaults`, or else those of `from_rule`. The factory gets all of them.
    """
    signature = inspect.signature(factory)
    *named, options = signature.parameters.values()
    keys = typing.get_args(options.annotation)[0].__optional_keys__
    expanded = [
        option.replace(kind=option.KEYWORD_ONLY, default=defaults.get(name, option.default))
        for name, option in inspect.signature(from_rule).parameters.items()
        if name in keys
    ]
    signature = signature.replace(parameters=[*named, *expanded])
    return cast(Factory, wrap_with_signature(factory, signature, factory))


def expand_decoupled_options[Factory: Callable[..., object]](factory: Factory) -> Factory:
    """`expand_options`, for an optimizer whose weight decay is decoupled by default."""
    return expand_options(factory, decoupled_weight_decay=True)


def merge_mask[Options: _Mask](options: Options, weight_decay_mask: Mask) -> Options:
    """`options`, for a factory that also accepts `mask` under optax's name for it."""
    if weight_decay_mask is None:
        return options
    if options["mask"] is not None:
        raise TypeError("mask and weight_decay_mask are the same option. Give only one.")
    return cast(Options, {**options, "mask": weight_decay_mask})
