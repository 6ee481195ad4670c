"""Small problems that each show one way for an optimizer to struggle.

Losses are module-level functions, so two calls of a factory share their compiled runs.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxopt_lessons.lab.problem import Problem, require_count

MAX_DIMENSIONS = 10**7
MAX_SIDE = 1024


def sigmoid_toy() -> Problem:
    """One neuron fitted to two points, starting on a plateau: ½ Σ (σ(wx + b) − y)²."""
    return Problem(
        _sigmoid_loss,
        jnp.array([-2.0, -2.0]),
        name="sigmoid toy",
        coordinates=("w", "b"),
        window=((-3.0, 5.0), (-4.5, 2.5)),
        minima=((math.log(6), -math.log(4) - math.log(6) / 2),),
    )


def narrow_valley() -> Problem:
    """A bowl ten times steeper across than along: ½ (x² + 10y²), from (−4, 1)."""
    return quadratic(10.0).replace(name="narrow valley")


def quadratic(condition: float = 100.0, dimensions: int = 2) -> Problem:
    """½ Σ λᵢxᵢ², with curvatures λ rising by equal factors from 1 to `condition`."""
    _require_condition(condition)
    require_count("dimensions", dimensions, MAX_DIMENSIONS, least=2)
    return Problem(
        _quadratic_loss,
        jnp.ones(dimensions).at[0].set(-4.0),
        data=float(condition) ** jnp.linspace(0.0, 1.0, dimensions),
        threshold=1e-4,
        name="quadratic",
        window=((-4.6, 1.6), (-1.6, 1.6)),
        minima=((0.0, 0.0),),
    )


def rosenbrock() -> Problem:
    """Rosenbrock's curved valley, (1 − x)² + 100(y − x²)², from his start (−1.2, 1)."""
    return Problem(
        _rosenbrock_loss,
        jnp.array([-1.2, 1.0]),
        name="Rosenbrock",
        window=((-1.8, 1.8), (-0.8, 2.0)),
        minima=((1.0, 1.0),),
    )


def beale() -> Problem:
    """Beale's function, a flat floor between steep corners, from (1, 1)."""
    return Problem(
        _beale_loss,
        jnp.array([1.0, 1.0]),
        name="Beale",
        window=((-0.5, 4.0), (-1.2, 1.6)),
        minima=((3.0, 0.5),),
    )


def saddle() -> Problem:
    """½x² + ¼(y² − 1)², from almost on the ridge that leads to the saddle at the origin."""
    return Problem(
        _saddle_loss,
        jnp.array([-1.5, 1e-4]),
        name="saddle",
        window=((-1.8, 1.0), (-1.5, 1.5)),
        minima=((0.0, 1.0), (0.0, -1.0)),
    )


def matrix_valley(condition: float = 1e4, size: int = 16, turned: bool = True) -> Problem:
    """Least squares for the weight matrix of a linear layer: ½ ‖A(W − W*)‖².

    The variances of the inputs A are the curvatures, and fall by equal factors from 1 to
    1 / `condition`. If `turned`, a fixed rotation mixes the inputs, so the valley follows no axis.
    """
    _require_condition(condition)
    require_count("size", size, MAX_SIDE, least=2)
    start, target, mixture = np.random.default_rng(0).normal(size=(3, size, size)) / size**0.5
    turn = np.linalg.qr(mixture).Q if turned else np.eye(size)
    spreads = np.geomspace(1, condition**-0.5, size)
    return Problem(
        _layer_loss,
        jnp.asarray(turn.T @ start, float),
        data=(jnp.asarray(spreads[:, None] * turn, float), jnp.asarray(turn.T @ target, float)),
        threshold=1e-4,
        name="matrix valley",
    )


def breast_cancer(batch_size: int = 16) -> Problem:
    """Logistic regression in minibatches on 569 tumours with 30 standardised features each.

    The loss is the mean cross-entropy plus ½·0.001·‖w‖²; its minimum is 0.0598. The data is
    Breast Cancer Wisconsin (Diagnostic), by Wolberg, Street and Mangasarian, from the UCI
    Machine Learning Repository, as bundled with scikit-learn.
    """
    from sklearn import datasets, preprocessing  # Slow to import, and only needed here.

    features, labels = datasets.load_breast_cancer(return_X_y=True)
    return Problem(
        _logistic_loss,
        {"w": jnp.zeros(features.shape[1]), "b": jnp.zeros(())},
        data=(jnp.asarray(preprocessing.scale(features), float), jnp.asarray(labels, float)),
        batch_size=batch_size,
        threshold=0.07,
        name="breast cancer",
    )


PROBLEMS: dict[str, Callable[..., Problem]] = {
    make.__name__: make
    for make in (
        sigmoid_toy,
        narrow_valley,
        quadratic,
        rosenbrock,
        beale,
        saddle,
        matrix_valley,
        breast_cancer,
    )
}


def _require_condition(condition: float) -> None:
    if not 1 <= condition < math.inf:
        raise ValueError(f"condition must be a finite number of at least 1, got {condition}")


def _sigmoid_loss(params: jax.Array) -> jax.Array:
    w, b = params
    return ((jax.nn.sigmoid(0.5 * w + b) - 0.2) ** 2 + (jax.nn.sigmoid(2.5 * w + b) - 0.9) ** 2) / 2


def _quadratic_loss(params: jax.Array, curvatures: jax.Array) -> jax.Array:
    return jnp.sum(curvatures * params**2) / 2


def _rosenbrock_loss(params: jax.Array) -> jax.Array:
    x, y = params
    return (1 - x) ** 2 + 100 * (y - x**2) ** 2


def _beale_loss(params: jax.Array) -> jax.Array:
    x, y = params
    return (1.5 - x + x * y) ** 2 + (2.25 - x + x * y**2) ** 2 + (2.625 - x + x * y**3) ** 2


def _saddle_loss(params: jax.Array) -> jax.Array:
    x, y = params
    return x**2 / 2 + (y**2 - 1) ** 2 / 4


def _layer_loss(weights: jax.Array, data: tuple[jax.Array, jax.Array]) -> jax.Array:
    inputs, target = data
    errors = jnp.matmul(inputs, weights - target, precision="highest")
    return jnp.sum(errors**2) / 2


def _logistic_loss(params: dict[str, jax.Array], batch: tuple[jax.Array, jax.Array]) -> jax.Array:
    features, labels = batch
    logits = jnp.matmul(features, params["w"], precision="highest") + params["b"]
    penalty = 1e-3 * jnp.sum(params["w"] ** 2) / 2
    return optax.sigmoid_binary_cross_entropy(logits, labels).mean() + penalty
