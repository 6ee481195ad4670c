"""Public functions whose signatures are put together from their own and from shared keywords."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Annotated, Any, TypeVar

from jaxopt_lessons.engine import DType, Rule, Transform, from_rule
from jaxopt_lessons.engine.signatures import wrap_with_signature
from jaxopt_lessons.numerics.dtypes import validate_state_dtype
from jaxopt_lessons.presets.arguments import checked_arguments

Function = Callable[..., Any]
_F = TypeVar("_F", bound=Function)
StateDType = Annotated[DType, functools.partial(validate_state_dtype, allow_int8=True)]

PRECISION = [
    Parameter("state_dtype", Parameter.KEYWORD_ONLY, default=None, annotation=StateDType),
    Parameter("stochastic_rounding", Parameter.KEYWORD_ONLY, default=True, annotation=bool),
]
"""The two options that every preset has beyond its source's."""


def parameters_of(function: Function) -> list[Parameter]:
    """The parameters that a function takes by name."""
    parameters = inspect.signature(function).parameters.values()
    return [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def exposed(owner: str, function: Function, parameters: Sequence[Parameter], call: Function) -> Any:
    """`call` under `function`'s name and docstring, taking `parameters` and checking each.

    They are spelled out in its signature, where `optax.inject_hyperparams` and `help` look.
    """
    hints = {parameter.name: parameter.annotation for parameter in parameters}

    def validate_and_call(**arguments: Any) -> Any:
        return call(**checked_arguments(owner, hints, arguments))

    annotations = hints | {"return": inspect.signature(call).return_annotation}
    validate_and_call.__annotations__ = annotations
    types = typing.get_type_hints(validate_and_call)  # without the checks
    shown = [parameter.replace(annotation=types[parameter.name]) for parameter in parameters]
    signature = inspect.Signature(shown, return_annotation=types["return"])
    public = wrap_with_signature(function, signature, validate_and_call)
    public.__annotations__ = annotations
    return public


def checking(source: str, shared: Sequence[Parameter] = ()) -> Callable[[_F], _F]:
    """Decorate a function of a source such as "torch". Its `**keywords` stand for `shared`."""
    return lambda f: exposed(f"{source}.{f.__name__}", f, [*parameters_of(f), *shared], f)


def transform_of(function: Function, given: Mapping[str, Any]) -> Transform:
    """Give a function its own arguments, and the engine its options for the rule that comes back.

    Where the rule depends on those options, the function returns a factory that takes them.
    """
    rule = function(**{p.name: given[p.name] for p in parameters_of(function)})
    options = {p.name: given[p.name] for p in parameters_of(from_rule) if p.name in given}
    return from_rule(rule, **options) if isinstance(rule, Rule) else rule(**options)
