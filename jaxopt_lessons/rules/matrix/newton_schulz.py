"""The Newton-Schulz iteration, which moves a matrix's singular values towards 1.

One step with coefficients (a, b, c) is X ← ZX, where Z = aI + bR + cR² and R = XXᵀ.
"""

import math
from collections.abc import Iterator
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lessons.backends.reference import Backend, Operand
from jaxopt_lessons.engine import divide, sqrt
from jaxopt_lessons.pytree.dataclass import PyTree
from jaxopt_lessons.rules.matrix.products import Products, RowBlocks

Coefficients = tuple[tuple[float, ...], ...]
Preconditioning = Literal["frobenius", "spectral", "aol", "schatten"]

STANDARD = (3.4445, -4.775, 2.0315)  # Jordan et al., 2024
_POLAR_EXPRESS = (  # Amsel et al., 2025
    (8.28721, -23.59589, 17.30039),
    (4.10706, -2.94785, 0.54484),
    (3.94869, -2.90890, 0.55182),
    (3.31842, -2.48849, 0.51005),
    (2.30065, -1.66890, 0.41881),
)
_NAMED: dict[str, Coefficients] = {
    "standard": (STANDARD,),
    "muon": (STANDARD,),
    "dion": (  # You Jiacheng's table
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
    # Each step is taken at X / 1.05, so that rounding cannot push a value out of its interval.
    "polar_express": tuple((a / 1.05, b / 1.05**3, c / 1.05**5) for a, b, c in _POLAR_EXPRESS),
}
# Iterating on R multiplies its rounding errors by the square of the product of the a's.
_LARGEST_GAIN = 500


def validate_coefficients(label: str, value: PyTree) -> Coefficients:
    """A table with a row (a, b, c) for each step, from a name, one row or a table."""
    if isinstance(value, str):
        if value not in _NAMED:
            raise ValueError(f"{label} must be one of {tuple(_NAMED)} or numbers, got {value!r}.")
        return _NAMED[value]
    table = np.atleast_2d(np.asarray(value, float))
    if table.ndim != 2 or table.shape[1] != 3 or not table.size or not np.isfinite(table).all():
        raise ValueError(f"{label} must be three finite numbers or rows of three, got {value!r}.")
    return tuple(map(tuple, table.tolist()))


def orthogonalize(
    backend: Backend,
    stack: jax.Array,
    table: Coefficients,
    steps: PyTree,
    eps: jax.Array,
    preconditioning: Preconditioning = "frobenius",
    precision: str = "highest",
) -> jax.Array:
    """Iterate on each matrix of a stack.

    A table with more rows than steps loses its first ones, and one with fewer repeats its last.
    """
    x = stack[0] if len(stack) == 1 else stack
    products = Products.create(backend, x, precision)
    x = products.shard_batch(products.replicate_array(x))
    scaled_norm = backend.compute_norm([Operand([x])], (x.ndim - 2, x.ndim - 1), x.dtype)
    scale, norm = 1 / scaled_norm.unit, scaled_norm.in_units

    def iterate(x: jax.Array) -> jax.Array:
        is_tall = x.shape[-2] > x.shape[-1]
        x = x * scale * divide(1, norm + eps * scale)
        inverse = divide(scale, norm + eps * scale)
        x = _precondition(products, x.mT if is_tall else x, preconditioning, eps, inverse)
        x = _iterate(products, x, table, steps)
        return x.mT if is_tall else x

    x = backend.limit_temporaries(iterate, x, is_zero=(norm == 0).all())
    return products.replicate_array(x).reshape(stack.shape)


def _precondition(
    products: Products, x: jax.Array, method: str, eps: jax.Array, inverse: jax.Array
) -> jax.Array:
    """Enlarge a matrix that was multiplied by `inverse` to a norm of 1, by a tighter bound."""
    if method == "frobenius":
        return x
    if method == "spectral":
        return divide(x, jnp.linalg.norm(x, 2, (-2, -1), keepdims=True) + eps * inverse)
    gram = products.multiply(x, x.mT)
    rows = jnp.abs(gram).sum(-1, keepdims=True)
    bound = rows if method == "aol" else sqrt((gram**2).sum((-2, -1), keepdims=True))
    return divide(x, sqrt(jnp.maximum(bound, eps * inverse**2)))


def _iterate(products: Products, x: jax.Array, table: Coefficients, steps: PyTree) -> jax.Array:
    # Iterating on R pays if X is much wider than R, but needs all of float32's digits.
    uses_gram_form = x.shape[-1] >= 2 * x.shape[-2]
    if isinstance(steps, int) and uses_gram_form and products.precision == "highest":
        for group in _group_steps([*table[-steps:], *(steps - len(table)) * table[-1:]]):
            x = _iterate_on_gram_matrix(products, x, jnp.asarray(group, x.dtype))
        return x

    def take_step(index: jax.Array, x: jax.Array) -> jax.Array:
        row = jnp.asarray(table, x.dtype)[jnp.minimum(index, len(table) - 1)]
        row_blocks = products.split_rows(x)
        z = _evaluate_polynomial(products, products.multiply_symmetric(row_blocks, row_blocks), row)
        return products.multiply(jnp.concatenate(z, axis=-2), x)

    first: PyTree
    if isinstance(steps, int):
        first = max(len(table) - steps, 0)
    else:  # traced, as under `optax.inject_hyperparams`
        steps = steps.astype(int)
        first = jnp.maximum(len(table) - steps, 0)
    return jax.lax.fori_loop(first, first + steps, take_step, x)


def _evaluate_polynomial(products: Products, r: RowBlocks, row: jax.Array) -> RowBlocks:
    """Z = aI + bR + cR²."""
    (a, b, c), size = row, r[0].shape[-1]
    identity = products.split_rows(jnp.eye(size, dtype=row.dtype))
    terms = zip(identity, r, products.multiply_symmetric(r, r), strict=True)
    return [a * eye + b * block + c * square for eye, block, square in terms]


def _iterate_on_gram_matrix(products: Products, x: jax.Array, rows: jax.Array) -> jax.Array:
    """Several steps that touch X only twice (Zhang et al., 2026).

    X ← ZX turns R into ZRZ, so the small matrices can be iterated alone, and the product Q of all
    the Z applied at the end. They are all polynomials in R, so their products are symmetric.
    """

    def advance(
        carry: tuple[RowBlocks, RowBlocks, jax.Array], row: jax.Array
    ) -> tuple[PyTree, None]:
        r, z, q = carry
        r = products.multiply_symmetric(products.multiply_symmetric(z, r), z)
        z = _evaluate_polynomial(products, r, row)
        # Mirroring half of Q would spread its errors into directions where X is large.
        return (r, z, products.multiply(jnp.concatenate(z, axis=-2), q)), None

    row_blocks = products.split_rows(x)
    r = products.multiply_symmetric(row_blocks, row_blocks)
    z = _evaluate_polynomial(products, r, rows[0])
    (_, _, q), _ = jax.lax.scan(advance, (r, z, jnp.concatenate(z, axis=-2)), rows[1:])
    return products.multiply(q, x)


def _group_steps(rows: list[tuple[float, ...]]) -> Iterator[list[tuple[float, ...]]]:
    """Runs of steps, after each of which R is recomputed from X."""
    group: list[tuple[float, ...]] = []
    for row in rows:
        if group and abs(math.prod(a for a, _, _ in [*group, row])) > _LARGEST_GAIN:
            yield group
            group = []
        group.append(row)
    yield group
