"""What an optimizer is run on: a loss, a start, and optionally data and noise."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

Window = tuple[tuple[float, float], tuple[float, float]]

NUMERIC = (int, float, complex, np.number, np.ndarray, jax.Array)
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """A loss to minimise. Its numbers are pytree leaves, so changing one compiles nothing.

    Attributes:
        loss: `loss(params)`, or `loss(params, data)` if there is data. Returns a real scalar.
        start: The first parameters, any pytree of arrays.
        data: A pytree of arrays for the loss.
        batch_size: If set, each gradient sees this many rows of `data`, drawn with replacement.
        scored_rows: With batches, the recorded loss is taken on the same evenly spaced rows at
            every step, at most this many, so that it shows progress and not the luck of a draw.
        noise: The standard deviation of Gaussian noise added to every gradient.
        jitter: The standard deviation of Gaussian noise added to the start.
        threshold: A run has settled once its loss stays under this.
        name: A title for plots and tables.
        coordinates: Names for the axes of a contour plot.
        window: The x and y limits of a contour plot. By default it fits the paths.
        minima: Points to mark on a contour plot.

    >>> problem = Problem(lambda p: (p["x"] - 3) ** 2, start={"x": 0.0})
    >>> float(problem.score(problem.start))
    9.0
    """

    loss: Callable[..., Any] = dataclasses.field(metadata=_STATIC)
    start: Any
    _: dataclasses.KW_ONLY
    data: Any = None
    batch_size: int | None = dataclasses.field(default=None, metadata=_STATIC)
    scored_rows: int = dataclasses.field(default=1024, metadata=_STATIC)
    noise: float | None = None
    jitter: float | None = None
    threshold: float = 1e-3
    name: str = dataclasses.field(default="loss", metadata=_STATIC)
    coordinates: tuple[str, str] = dataclasses.field(default=("x", "y"), metadata=_STATIC)
    window: Window | None = dataclasses.field(default=None, metadata=_STATIC)
    minima: tuple[tuple[float, float], ...] = dataclasses.field(default=(), metadata=_STATIC)

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with some fields changed, as in `problem.replace(noise=0.1)`."""
        return dataclasses.replace(self, **changes)

    @property
    def size(self) -> int:
        """How many numbers the parameters hold."""
        return sum(np.size(leaf) for leaf in jax.tree.leaves(self.start))

    def score(self, params: Any) -> jax.Array:
        """The loss that a run records."""
        if self.batch_size is None:
            return self._loss_on(self.data, params)
        stride = math.ceil(self._rows / self.scored_rows)
        return self._loss_on(jax.tree.map(lambda column: column[::stride], self.data), params)

    def draw_start(self, key: jax.Array) -> Any:
        """The start, moved by the jitter."""
        return _perturb(self.start, self.jitter, key)

    def draw_loss(self, key: jax.Array) -> Callable[[Any], jax.Array]:
        """The function that one step descends: the loss on one batch, or else the whole loss."""
        if self.batch_size is None:
            return self.score
        rows = jax.random.randint(key, (self.batch_size,), 0, self._rows)
        batch = jax.tree.map(lambda column: column[rows], self.data)
        return lambda params: self._loss_on(batch, params)

    def add_noise(self, grads: Any, key: jax.Array) -> Any:
        """The gradients as the optimizer sees them."""
        return _perturb(grads, self.noise, key)

    def checked(self) -> Self:
        """Returns the problem with floating-point parameters, or says what is wrong with it."""
        if self.size == 0:
            raise ValueError("the problem's start holds no parameters")
        for name, spread in {"noise": self.noise, "jitter": self.jitter}.items():
            if spread is not None and not 0 <= spread < math.inf:
                raise ValueError(f"{name} must be a finite number of at least 0, got {spread}")
        if math.isnan(self.threshold):
            raise ValueError("threshold must be a number, got nan")
        if self.batch_size is not None:
            require_count("batch_size", self.batch_size, self._rows)
            require_count("scored_rows", self.scored_rows)
        return self.replace(start=jax.tree.map(_as_floating, self.start))

    @property
    def _rows(self) -> int:
        shapes = [jnp.shape(column) for column in jax.tree.leaves(self.data)]
        if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
            raise ValueError(f"batches need data with one common first axis, got shapes {shapes}")
        return shapes[0][0]

    def _loss_on(self, data: Any, params: Any) -> jax.Array:
        value = self.loss(params) if data is None else self.loss(params, data)
        if not jax.tree_util.all_leaves([value]) or jnp.shape(value) or jnp.iscomplexobj(value):
            got = jax.tree.map(jax.typeof, value)
            raise TypeError(f"the loss must return one real scalar, got {got}")
        return value


def require_count(name: str, value: Any, most: float = math.inf, *, least: int = 1) -> None:
    """Raises unless `value` is a whole number in the given range."""
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (whole and least <= value <= most):
        allowed = f"from {least} to {most:,}" if most < math.inf else f"of at least {least}"
        raise ValueError(f"{name} must be a whole number {allowed}, got {value!r}")


def _as_floating(leaf: Any) -> jax.Array:
    if not isinstance(leaf, NUMERIC):
        raise TypeError(f"a start may hold only arrays and numbers, got {leaf!r}")
    dtype = jnp.result_type(leaf)
    return jnp.asarray(leaf, dtype if jnp.issubdtype(dtype, jnp.inexact) else float)


def _perturb(tree: Any, spread: float | None, key: jax.Array) -> Any:
    if spread is None:
        return tree
    noise = optax.tree.random_like(key, tree)
    return jax.tree.map(lambda x, z: x + jnp.asarray(spread, x.dtype) * z, tree, noise)
