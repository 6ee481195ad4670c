"""torch's ReduceLROnPlateau. It follows a metric, so its rate lives in the optimizer's state."""

from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_lessons.engine import Transform
from jaxopt_lessons.engine.hyperparameters import DECAY, validate_scalar
from jaxopt_lessons.presets.arguments import Level, Scalar, Whole
from jaxopt_lessons.presets.signatures import checking
from jaxopt_lessons.pytree.dataclass import PyTree, pytree_dataclass

Factor = Annotated[Any, validate_scalar, DECAY]

# The fields of the state that torch's scheduler has under the same names, and changes as it steps.
PLATEAU_COUNTERS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


class PlateauState(NamedTuple):
    """The scheduler's counters and settings. `sign` is 1 to minimize and −1 to maximize."""

    lr: Any
    best: Any
    num_bad_epochs: Any
    cooldown_counter: Any
    last_epoch: Any
    sign: Any
    factor: Any
    patience: Any
    relative_threshold: Any
    absolute_threshold: Any
    cooldown: Any
    min_lr: Any
    eps: Any

    def observed(self, metric: jax.Array) -> "PlateauState":
        """The state after one `scheduler.step(metric)`."""
        better, cooling = improves(self, metric), self.cooldown_counter > 0
        bad_epochs = jnp.where(better | cooling, 0, self.num_bad_epochs + 1)
        stalled = bad_epochs > self.patience
        lower = jnp.maximum(self.lr * self.factor, self.min_lr)
        return self._replace(
            lr=jnp.where(stalled & (self.lr - lower > self.eps), lower, self.lr),
            best=jnp.where(better, metric, self.best),
            num_bad_epochs=jnp.where(stalled, 0, bad_epochs),
            cooldown_counter=jnp.where(
                stalled, self.cooldown, jnp.maximum(self.cooldown_counter - 1, 0)
            ),
            last_epoch=self.last_epoch + 1,
        )


def criterion(mode: str, threshold: Any, threshold_mode: str) -> dict[str, Any]:
    """The fields of a state that `improves` reads, from a scheduler's keywords."""
    return {
        "best": jnp.inf if mode == "min" else -jnp.inf,
        "sign": 1 if mode == "min" else -1,
        "relative_threshold": threshold if threshold_mode == "rel" else 0,
        "absolute_threshold": threshold if threshold_mode == "abs" else 0,
    }


def improves(state: Any, metric: jax.Array) -> jax.Array:
    """Whether a metric beats the best so far by the threshold."""
    bar = state.best * (1 - state.sign * state.relative_threshold)
    return state.sign * metric < state.sign * bar - state.absolute_threshold


class WithPlateauState(NamedTuple):
    """The state of a preset whose `lr` is a `ReduceLROnPlateau`."""

    plateau: PlateauState
    inner_state: Any


@pytree_dataclass
class Plateau:
    """Stands in for a schedule until `WithPlateau` puts the state's rate in its place."""

    start: Any  # a NamedTuple with `lr` and `observed`, like `PlateauState`

    def first_state(self) -> Any:
        """`start`, as arrays."""
        return type(self.start)(*(jnp.array(field, dtype=float) for field in self.start))

    def __call__(self, count: Any) -> Any:
        raise TypeError(
            "ReduceLROnPlateau is no function of the step. Give it directly as the lr of a torch "
            "preset. For other optimizers there is optax.contrib.reduce_on_plateau."
        )


@checking("torch")
def ReduceLROnPlateau(
    lr: Scalar,
    mode: Literal["min", "max"] = "min",
    factor: Factor = 0.1,
    patience: Whole = 10,
    threshold: Scalar = 1e-4,
    threshold_mode: Literal["rel", "abs"] = "rel",
    cooldown: Whole = 0,
    min_lr: Scalar = 0,
    eps: Scalar = 1e-8,
) -> Plateau:
    """A rate for a torch preset that is cut when a metric stalls. `step_scheduler` feeds it.

    >>> import jax.numpy as jnp
    >>> from jaxopt_lessons.presets import torch
    >>> tx = torch.SGD(lr=torch.ReduceLROnPlateau(1.0, factor=0.5, patience=0))
    >>> state = tx.init(jnp.ones(2))
    >>> for validation_loss in (0.9, 0.7, 0.8):
    ...     state = torch.step_scheduler(state, validation_loss)
    >>> float(state.plateau.lr)
    0.5
    """
    fields = dict.fromkeys(PLATEAU_COUNTERS, 0) | criterion(mode, threshold, threshold_mode)
    fields.update(factor=factor, patience=patience, cooldown=cooldown, min_lr=min_lr, eps=eps)
    return Plateau(PlateauState(lr, **fields))


def step_scheduler(state: PyTree, metric: jax.typing.ArrayLike) -> PyTree:
    """torch's `scheduler.step(metric)`, for every `ReduceLROnPlateau` anywhere in a state.

    It works under jit. Passing `value=metric` to `update` does the same after that update.
    """
    if not any(map(is_plateau, jax.tree.leaves(state, is_leaf=is_plateau))):
        raise ValueError("step_scheduler: the state holds no ReduceLROnPlateau.")
    if jnp.shape(metric) != ():
        raise ValueError(f"step_scheduler: metric must be a scalar, got shape {jnp.shape(metric)}.")

    def advance(node: Any) -> Any:
        if not is_plateau(node):
            return node
        # By way of its leaves, because nnx.Optimizer wraps each field in a variable.
        fields, treedef = jax.tree.flatten(node)
        return jax.tree.unflatten(treedef, _observe(type(node)(*fields), metric))

    return jax.tree.map(advance, state, is_leaf=is_plateau)


def is_plateau(node: Any) -> bool:
    """Have tree functions stop at the scheduler's state."""
    return isinstance(node, tuple) and hasattr(node, "observed")


@jax.jit
def _observe(state: Any, metric: jax.Array) -> Any:
    return state.observed(metric.astype(state.best.dtype))


@pytree_dataclass
class WithPlateau:
    """An optimizer whose rate is a `Plateau`."""

    inner: Transform
    plateau: Plateau

    def init(self, params: PyTree) -> WithPlateauState:
        start = self.plateau.first_state()
        return WithPlateauState(start, self._at(start.lr).init(params))

    def update(self, updates: PyTree, state: Any, params: PyTree, **extra: Any) -> Any:
        inner = self._at(state.plateau.lr)
        updates, inner_state = inner.update(updates, state.inner_state, params, **extra)
        state = WithPlateauState(state.plateau, inner_state)
        metric = extra.get("value")
        return updates, state if metric is None else step_scheduler(state, metric)

    def _at(self, rate: jax.Array) -> Transform:
        return jax.tree.map(
            lambda node: Level(rate) if isinstance(node, Plateau) else node,
            self.inner,
            is_leaf=lambda node: isinstance(node, Plateau),
        )
