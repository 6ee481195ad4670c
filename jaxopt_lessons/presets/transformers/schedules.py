"""transformers' `get_scheduler`. Every schedule is a warm-up, then a decay."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp

from jaxopt_lessons.engine import static
from jaxopt_lessons.engine.hyperparameters import validate_scalar
from jaxopt_lessons.engine.validation import validate_argument
from jaxopt_lessons.presets.arguments import (
    Positive,
    Scalar,
    checked_arguments,
    checked_each,
    is_known,
    positive,
)
from jaxopt_lessons.presets.curves import Curve, cosine, polynomial
from jaxopt_lessons.presets.signatures import Function, parameters_of
from jaxopt_lessons.presets.torch.plateau import ReduceLROnPlateau
from jaxopt_lessons.presets.transformers.greedy import GreedyLR
from jaxopt_lessons.pytree.dataclass import pytree_dataclass
from jaxopt_lessons.pytree.paths import format_names

Shape = Literal["linear", "cosine", "1-sqrt"]


def get_scheduler(
    name: Any,
    lr: Any,
    num_warmup_steps: Any = None,
    num_training_steps: Any = None,
    scheduler_specific_kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """The schedule for an `lr_scheduler_type`. The base rate stands where the optimizer would.

    "reduce_lr_on_plateau" and "greedy" follow a metric. Give them to a torch or transformers preset
    as `lr`, and call `step_scheduler(state, metric)` after each evaluation.

    >>> schedule = get_scheduler("linear", 1.0, num_warmup_steps=2, num_training_steps=6)
    >>> [float(schedule(step)) for step in range(7)]
    [0.0, 0.5, 1.0, 0.75, 0.5, 0.25, 0.0]
    """
    name = getattr(name, "value", name)
    if name not in _TYPES:
        raise ValueError(f"transformers has no scheduler {name!r}. It has {', '.join(_TYPES)}.")
    owner, formula = f"The scheduler {name!r}", _TYPES[name]
    keywords = {p.name: p for p in parameters_of(formula) if p.default is not p.empty}
    ignores_options = name in ("constant", "constant_with_warmup")  # as in transformers
    options = {} if ignores_options else dict(scheduler_specific_kwargs or {})
    if unknown := options.keys() - keywords.keys():
        raise TypeError(f"{owner} does not take {format_names(unknown)}.")
    if formula in (ReduceLROnPlateau, GreedyLR):
        return formula(lr, **options)
    steps = {"num_warmup_steps": num_warmup_steps, "num_training_steps": num_training_steps}
    lengths = checked_each(owner, Annotated[Any, validate_scalar] | None, **steps)
    run = _Run(owner, *checked_each(owner, Scalar, lr=lr), *lengths)
    options = {key: options.get(key, keyword.default) for key, keyword in keywords.items()}
    hints = {key: keyword.annotation for key, keyword in keywords.items()}
    arguments = run, *checked_arguments(owner, hints, options).values()
    with jax.numpy_dtype_promotion("standard"):  # have the formula refuse its arguments now
        jax.eval_shape(lambda k: formula(k, *arguments), 0.0)
    return Curve.of(formula, *arguments)


@pytree_dataclass
class _Run:
    """The arguments that all the schedules get. Each needs only some."""

    owner: str = static()
    lr: Any
    num_warmup_steps: Any
    num_training_steps: Any

    def needed(self, name: str, given: Any) -> Any:
        if given is None:
            raise ValueError(f"{self.owner} needs {name}.")
        return validate_argument(f"{self.owner}: {name}", given, Scalar)

    @property
    def warmup(self) -> Any:
        return self.needed("num_warmup_steps", self.num_warmup_steps)

    @property
    def rest(self) -> Any:
        """The number of steps after the warm-up."""
        return self.needed("num_training_steps", self.num_training_steps) - self.warmup

    def after_warmup(self, k: jax.Array, decay: Function) -> jax.Array:
        """A straight warm-up from 0, then the base rate times `decay(steps since)`."""
        late = decay(jnp.maximum(k - self.warmup, 0))
        return self.lr * jnp.maximum(jnp.where(k < self.warmup, _share(k, self.warmup), late), 0)

    def wave(self, cycles: Any, min_lr: Any, min_lr_rate: Any) -> Function:
        """A cosine from 1 to the lowest rate's share of the base rate."""
        if (min_lr is None) == (min_lr_rate is None):
            raise ValueError(f"{self.owner} needs one of min_lr and min_lr_rate.")
        floor = min_lr_rate if min_lr is None else min_lr / positive(f"{self.owner}: lr", self.lr)
        return lambda since: cosine(1, floor, 2 * cycles * _share(since, self.rest))


def _share(k: jax.Array, length: Any) -> jax.Array:
    return k / jnp.maximum(1, length)


def _constant(k: jax.Array, run: _Run) -> jax.Array:
    return jnp.full_like(k, run.lr)


def _constant_with_warmup(k: jax.Array, run: _Run) -> jax.Array:
    return run.after_warmup(k, jnp.ones_like)


def _linear(k: jax.Array, run: _Run) -> jax.Array:
    return run.after_warmup(k, lambda since: _share(run.rest - since, run.rest))


def _cosine(k: jax.Array, run: _Run, num_cycles: Scalar = 0.5) -> jax.Array:
    return _with_min_lr(k, run, num_cycles, min_lr_rate=0.0)


def _with_min_lr(
    k: jax.Array,
    run: _Run,
    num_cycles: Scalar = 0.5,
    min_lr: Scalar | None = None,
    min_lr_rate: Scalar | None = None,
) -> jax.Array:
    return run.after_warmup(k, run.wave(num_cycles, min_lr, min_lr_rate))


def _warmup_with_min_lr(
    k: jax.Array,
    run: _Run,
    num_cycles: Scalar = 0.5,
    min_lr: Scalar | None = None,
    min_lr_rate: Scalar | None = None,
    warmup_lr_rate: Scalar | None = None,
) -> jax.Array:
    """It is one step ahead of `_with_min_lr`."""
    rise, fall = _share(k + 1, run.warmup), run.wave(num_cycles, min_lr, min_lr_rate)
    if warmup_lr_rate is not None:
        rise = warmup_lr_rate + (1 - warmup_lr_rate) * _share(k, run.warmup - 1)
    return run.lr * jnp.where(k < run.warmup, rise, jnp.maximum(fall(k + 1 - run.warmup), 0))


def _with_restarts(k: jax.Array, run: _Run, num_cycles: Scalar = 1) -> jax.Array:
    n = jnp.maximum(1, run.rest)
    return run.after_warmup(k, lambda i: jnp.where(i < n, cosine(1, 0, num_cycles * i % n / n), 0))


def _polynomial(k: jax.Array, run: _Run, lr_end: Scalar = 1e-7, power: Scalar = 1.0) -> jax.Array:
    end, n = lr_end / positive(f"{run.owner}: lr", run.lr), run.rest
    if is_known(end) and end >= 1:
        raise ValueError(f"{run.owner}: lr_end must be below the base rate, got {lr_end}.")
    return run.after_warmup(k, lambda i: jnp.where(i > n, end, polynomial(i, 1.0, end, n, power)))


def _inverse_sqrt(k: jax.Array, run: _Run, timescale: Positive | None = None) -> jax.Array:
    scale = jnp.where(run.warmup == 0, 10_000, run.warmup) if timescale is None else timescale
    return run.after_warmup(k, lambda since: (1 + since / scale) ** -0.5)


def _warmup_stable_decay(
    k: jax.Array,
    run: _Run,
    num_decay_steps: Scalar | None = None,
    num_stable_steps: Scalar | None = None,
    warmup_type: Shape = "linear",
    decay_type: Shape = "cosine",
    min_lr_ratio: Scalar = 0,
    num_cycles: Scalar = 0.5,
) -> jax.Array:
    decay = run.needed("num_decay_steps", num_decay_steps)
    turn = run.warmup + (run.rest - decay if num_stable_steps is None else num_stable_steps)
    up, down = _share(k, run.warmup).clip(0, 1), _share(k - turn, decay).clip(0, 1)
    rise = {"linear": up, "cosine": cosine(0, 1, up), "1-sqrt": 1 - (1 - up) ** 0.5}
    wave = cosine(1, 0, 2 * num_cycles * down)
    fall = {"linear": 1 - down, "cosine": wave, "1-sqrt": 1 - down**0.5}
    phases = [k < run.warmup, k < turn, k < turn + decay]
    height = jnp.select(phases, [rise[warmup_type], 1, fall[decay_type]])
    return run.lr * (min_lr_ratio + (1 - min_lr_ratio) * height)


_TYPES: dict[str, Function] = {
    "linear": _linear,
    "cosine": _cosine,
    "cosine_with_restarts": _with_restarts,
    "polynomial": _polynomial,
    "constant": _constant,
    "constant_with_warmup": _constant_with_warmup,
    "inverse_sqrt": _inverse_sqrt,
    "reduce_lr_on_plateau": ReduceLROnPlateau,
    "cosine_with_min_lr": _with_min_lr,
    "cosine_warmup_with_min_lr": _warmup_with_min_lr,
    "warmup_stable_decay": _warmup_stable_decay,
    "greedy": GreedyLR,
}
