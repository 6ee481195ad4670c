"""What all of Keras's optimizers have in common."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Annotated, Any

import jax

from jaxopt_lessons.engine import Mask, ScalarOrSchedule, Transform
from jaxopt_lessons.engine.hyperparameters import (
    NON_NEGATIVE,
    canonicalize_hyperparameter,
    omit_zero,
    validate_integer,
)
from jaxopt_lessons.engine.transform import as_optax
from jaxopt_lessons.engine.validation import validate_argument
from jaxopt_lessons.presets.adapters import RealOnly
from jaxopt_lessons.presets.arguments import Share, Term
from jaxopt_lessons.presets.clipping import Clipped
from jaxopt_lessons.presets.curves import Curve
from jaxopt_lessons.presets.keras.averaging import averaging
from jaxopt_lessons.presets.signatures import (
    PRECISION,
    Function,
    exposed,
    parameters_of,
    transform_of,
)
from jaxopt_lessons.pytree.dataclass import PyTree
from jaxopt_lessons.pytree.paths import format_names, get_named_leaves, map_with_names
from jaxopt_lessons.transforms.accumulation import MultiSteps
from jaxopt_lessons.transforms.chain import chain

Limit = Annotated[ScalarOrSchedule, canonicalize_hyperparameter, NON_NEGATIVE]


def preset(function: Function) -> Callable[..., Transform]:
    """Make a preset of a function from Keras's hyperparameters to a rule.

    As in Keras, the shared keywords follow its own, and its keyword-only options follow them.
    """
    owner, own = f"keras.{function.__name__}", parameters_of(function)
    early = {p.name: p for p in own if p.kind is not p.KEYWORD_ONLY}
    late = [p.replace(kind=p.POSITIONAL_OR_KEYWORD) for p in own if p.name not in early]
    *shared, mask = (p for p in parameters_of(_built) if p.name not in early)
    parameters = [*early.values(), *shared, *late, mask, *PRECISION]
    return exposed(owner, function, parameters, functools.partial(_built, owner, function))


def _built(
    owner: str,
    function: Function,
    /,
    weight_decay: Term | None = None,
    clipnorm: Limit | None = None,
    clipvalue: Limit | None = None,
    global_clipnorm: Limit | None = None,
    use_ema: bool = False,
    ema_momentum: float = 0.99,
    ema_overwrite_frequency: int | None = None,
    loss_scale_factor: float | None = None,
    gradient_accumulation_steps: int | None = None,
    name: str | None = None,
    *,
    mask: Mask = None,
    **given: Any,
) -> Transform:
    """An optimizer with what the shared keywords put around it."""
    if loss_scale_factor is not None:
        raise ValueError(
            f"{owner}: loss_scale_factor is not supported. Use "
            "jl.chain(optax.scale(1 / loss_scale_factor), preset)."
        )
    limits = {"clipnorm": clipnorm, "clipvalue": clipvalue, "global_clipnorm": global_clipnorm}
    if len(kinds := [kind for kind in limits if limits[kind] is not None]) > 1:
        raise ValueError(f"{owner} takes one kind of clipping, got {' and '.join(kinds)}.")
    steps = _steps(f"{owner}: gradient_accumulation_steps", gradient_accumulation_steps, 2)
    if steps is not None and callable(given["learning_rate"]):
        given["learning_rate"] = Curve.of(_at_the_last_step, given["learning_rate"], steps)

    given |= {"weight_decay": weight_decay, "decoupled_weight_decay": True, "mask": mask}
    tx = transform_of(function, given)
    tx = as_optax(Clipped(tx, kinds[0], limits[kinds[0]])) if kinds else tx
    tx = as_optax(RealOnly(tx, owner))
    tx = tx if steps is None else MultiSteps(tx, steps)
    if not use_ema:  # then its other two keywords do nothing, as in Keras
        return tx
    momentum = validate_argument(f"{owner}: ema_momentum", ema_momentum, Share)
    frequency = _steps(f"{owner}: ema_overwrite_frequency", ema_overwrite_frequency, 1)
    return chain(tx, averaging(momentum, frequency, 1 if steps is None else steps))


def _steps(label: str, given: Any, least: int) -> Any:
    """A number of steps, or None for a feature that is off."""
    return None if omit_zero(given) is None else validate_integer(label, given, least)


def _at_the_last_step(updates: jax.Array, schedule: Any, steps: Any) -> jax.Array:
    """Keras's schedules count steps, not the updates that they are accumulated into."""
    return schedule((updates.astype(int) + 1) * steps - 1)


@dataclasses.dataclass(frozen=True)
class _Excluding:
    patterns: tuple[str, ...]

    def __call__(self, params: PyTree) -> PyTree:
        def decays(name: str, leaf: Any) -> bool:
            return not any(re.search(each, name.rpartition(".")[2]) for each in self.patterns)

        names = get_named_leaves(params)
        unnamed = names and all(name.rpartition(".")[2].isdigit() for name in names)
        if self.patterns and unnamed and all(decays(*item) for item in names.items()):
            raise ValueError(
                f"exclude_from_weight_decay cannot find {format_names(self.patterns)} in a list, "
                "whose leaves have no names. Keep params in a dict, or give mask a list of "
                "booleans."
            )
        return map_with_names(decays, params)


def exclude_from_weight_decay(var_names: list[str]) -> Callable[[PyTree], PyTree]:
    """A `mask` that spares the leaves whose own name, the last key, has a match of any regex.

    >>> exclude_from_weight_decay(["bias"])({"dense": {"bias": 0.0, "kernel": 0.0}})
    {'dense': {'bias': False, 'kernel': True}}
    """
    return _Excluding((var_names,) if isinstance(var_names, str) else tuple(var_names))
