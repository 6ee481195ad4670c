"""SOAP: Adam, run in the eigenbases of Shampoo's preconditioner."""

import dataclasses
import functools
import types
from collections.abc import Collection
from typing import Annotated, Any, Unpack

import jax
import jax.numpy as jnp

from jaxopt_lessons.engine import (
    Decay,
    NonNegative,
    Range,
    Rule,
    ScalarOrSchedule,
    Slot,
    Slots,
    Transform,
    abs_sq,
    divide,
    from_rule,
    normalize,
    sqrt,
    static,
)
from jaxopt_lessons.engine.hyperparameters import validate_integer
from jaxopt_lessons.engine.signatures import (
    DecayOptions,
    expand_decoupled_options,
)
from jaxopt_lessons.pytree.dataclass import PyTree
from jaxopt_lessons.rules.layerwise import LayerAxis
from jaxopt_lessons.rules.matrix.assignment import Assign, Assignment
from jaxopt_lessons.rules.matrix.products import call_with_auto_axes

# For each side of a stack of matrices, by its axis: the slots of its statistic and of its basis.
_SIDES = {1: ("left", "q_left"), 2: ("right", "q_right")}
_DEFAULT_ASSIGNMENT = Assignment.parse("soap", None, None)

type BySide = dict[int, jax.Array]
type ByName = dict[str, jax.Array]
type Prepared = tuple[jax.Array, jax.Array, jax.Array]


class SOAP(Rule):
    """The rule of `soap`. `route` gives each leaf a copy that knows its axes, if it has any."""

    b1: Decay = 0.95
    b2: Decay = 0.95
    eps: NonNegative = 1e-8
    shampoo_beta: Decay | None = None
    precondition_frequency: Annotated[Any, Range(1)] = 10
    max_precond_dim: int = static(default=10_000)
    assignment: Assignment = static(default=_DEFAULT_ASSIGNMENT)
    axes: PyTree = static(default=None)  # the `MatrixAxes` of one leaf, or None

    def slots(self) -> dict[str, Slot]:
        slots = {"mu": Slot(), "nu": Slot(squared=True)}
        for side, (statistic, basis) in _SIDES.items():
            slots[statistic] = Slot(functools.partial(self._create_diagonal, side, 0), exact=True)
            slots[basis] = Slot(functools.partial(self._create_diagonal, side, 1), exact=True)
        return slots

    def prepare(self, t: jax.Array, shared: Slots) -> Prepared:
        """The first update only finds the bases, so Adam's count is one behind."""
        steps = jnp.maximum(t - 1, 1)
        step_size = self.learning_rate * sqrt(self.b2.correction(steps)) / self.b1.correction(steps)
        return t == 1, steps % self.precondition_frequency == 0, step_size

    def step(self, grad: jax.Array, slots: Slots, prepared: Prepared) -> jax.Array:
        if not self.rotated_sides:
            return self._step_adam(grad, slots, prepared)
        old = {name: getattr(slots, name) for name in ("mu", "nu", *self._side_slots)}
        delta, new = call_with_auto_axes(self._step_rotated_adam, (grad, old), grad, old, prepared)
        for name, slot in new.items():
            setattr(slots, name, slot)
        return delta

    def _step_adam(
        self, grad: jax.Array, slots: Slots | types.SimpleNamespace, prepared: Prepared
    ) -> jax.Array:
        is_first, _, step_size = prepared
        grad = jnp.where(is_first, 0, grad)
        slots.mu = self.b1.average(slots.mu, grad)
        slots.nu = self.b2.average(slots.nu, abs_sq(grad))
        return step_size * normalize(slots.mu, slots.nu, self.eps)

    @jax.default_matmul_precision("highest")
    def _step_rotated_adam(
        self, grad: jax.Array, old: ByName, prepared: Prepared
    ) -> tuple[jax.Array, ByName]:
        g, moments = jax.tree.map(self.axes.as_matrices, (grad, {k: old[k] for k in ("mu", "nu")}))
        bases = {side: old[_SIDES[side][1]] for side in self.rotated_sides}
        rotated = types.SimpleNamespace(**moments)
        delta = _rotate_back(self._step_adam(_rotate(g, bases), rotated, prepared), bases)

        beta = self.b2 if self.shampoo_beta is None else self.shampoo_beta
        statistics = {
            s: beta.average(old[_SIDES[s][0]], _compute_gram_matrix(g, s))
            for s in self.rotated_sides
        }
        is_first, is_due, _ = prepared
        branches = [lambda _, *inputs: inputs, _refresh_bases, _initialize_bases]
        index = jnp.where(is_first, 2, is_due.astype(int))
        bases, moments = jax.lax.switch(index, branches, statistics, bases, vars(rotated))

        new = jax.tree.map(self.axes.as_leaf, moments)
        for side in self.rotated_sides:
            new |= dict(zip(_SIDES[side], (statistics[side], bases[side]), strict=True))
        return self.axes.as_leaf(delta), new

    @property
    def rotated_sides(self) -> list[int]:
        """The sides that are rotated."""
        sizes = (0, 0, 0) if self.axes is None else self.axes.sizes
        return [side for side in _SIDES if 1 < sizes[side] <= self.max_precond_dim]

    @property
    def _side_slots(self) -> list[str]:
        return [name for side in self.rotated_sides for name in _SIDES[side]]

    def _create_diagonal(self, side: int, entry: int, param: jax.Array) -> jax.Array | None:
        if side not in self.rotated_sides:
            return None
        return jnp.tile(entry * jnp.eye(self.axes.sizes[side]), (self.axes.sizes[0], 1, 1))

    def check(self, names: Collection[str]) -> None:
        self.assignment.check(names)

    def route(self, name: str, param: jax.ShapeDtypeStruct) -> Rule:
        axes = self.assignment.get_axes(name, param, hidden_only=False)
        return dataclasses.replace(self, assignment=_DEFAULT_ASSIGNMENT, axes=axes)

    def __str__(self) -> str:
        rotated = " and ".join(("inputs", "outputs")[side - 1] for side in self.rotated_sides)
        return f"SOAP, {self.axes}, rotating the {rotated}" if rotated else "AdamW"


def _rotate(x: jax.Array, bases: BySide) -> jax.Array:
    """Q_Lᵀ X Q_R."""
    x = bases[1].mT @ x if 1 in bases else x
    return x @ bases[2] if 2 in bases else x


def _rotate_back(x: jax.Array, bases: BySide) -> jax.Array:
    return _rotate(x, {side: basis.mT for side, basis in bases.items()})


def _compute_gram_matrix(g: jax.Array, side: int) -> jax.Array:
    """GGᵀ or GᵀG as a mean, which has the eigenvectors of the sum and cannot overflow."""
    g = g if side == 1 else g.mT
    g = g / g.shape[2] ** 0.5
    return g @ g.mT


def _normalize_statistic(statistic: jax.Array) -> jax.Array:
    """Eigenvectors have no derivative where eigenvalues meet, so they count as constants."""
    statistic = jax.lax.stop_gradient(statistic)
    return divide(statistic, statistic.diagonal(0, 1, 2).max(1)[:, None, None])


def _initialize_bases(statistics: BySide, bases: BySide, moments: ByName) -> tuple[BySide, ByName]:
    """The eigenvectors, largest first. The moments are still 0, in any basis."""
    return {
        s: jnp.linalg.eigh(_normalize_statistic(x))[1][..., ::-1] for s, x in statistics.items()
    }, moments


def _refresh_bases(statistics: BySide, bases: BySide, moments: ByName) -> tuple[BySide, ByName]:
    """One step of the power iteration, on columns that are sorted by their eigenvalues."""
    new, nu = {}, moments["nu"]
    for side, basis in bases.items():
        images = _normalize_statistic(statistics[side]) @ jax.lax.stop_gradient(basis)
        order = jnp.argsort((basis * images).sum(1), descending=True)
        new[side] = jnp.linalg.qr(jnp.take_along_axis(images, order[:, None], 2))[0]
        nu = jnp.take_along_axis(nu, jnp.expand_dims(order, 3 - side), side)
    mu = _rotate(_rotate_back(moments["mu"], bases), new)
    # Rotating m leaks rounding errors into directions that have had no gradient, where v is 0.
    leak = 4 * jnp.finfo(mu.dtype).eps * jnp.abs(mu).max((1, 2), keepdims=True)
    return new, {"mu": mu, "nu": jnp.maximum(nu, leak**2)}


@expand_decoupled_options
def soap(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = SOAP.b1,
    b2: ScalarOrSchedule = SOAP.b2,
    eps: ScalarOrSchedule = SOAP.eps,
    weight_decay: ScalarOrSchedule | None = 0.01,
    *,
    shampoo_beta: ScalarOrSchedule | None = SOAP.shampoo_beta,
    precondition_frequency: int = SOAP.precondition_frequency,
    max_precond_dim: int | None = None,
    assign: Assign = None,
    layer_axis: LayerAxis = None,
    **options: Unpack[DecayOptions],
) -> Transform:
    """SOAP (Vyas et al., 2024), with the authors' defaults. For a matrix with gradient G:

        θ ← θ − η(Q_L·Adam(Q_Lᵀ G Q_R)·Q_Rᵀ + λθ)
        L ← βL + (1 − β)GGᵀ       R ← βR + (1 − β)GᵀG

    Q_L and Q_R are the eigenvectors of L and R. As in the authors' code, the first update only
    finds them and moves no weight but by its decay. Biases and norms get plain AdamW. `describe`
    shows which leaf gets what. Derivatives through a run treat Q_L and Q_R as constants.

    State: Adam's `mu` and `nu`, in the rotated basis. L and R are `left` and `right`, divided by
    the length of their sums, and the bases are `q_left` and `q_right`. These four stay float32.

    Args:
        shampoo_beta: β. None means `b2`.
        precondition_frequency: The number of steps between refreshes of the bases.
        max_precond_dim: A side that is longer is not rotated, since it needs two square matrices.
            None means the authors' 10,000.
        assign: As in `muon`, with "soap" for "muon". Embeddings and the head get SOAP too.
        layer_axis: As in `muon`.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> print(jl.describe(jl.soap(0.003), {"embedding": jnp.ones((20000, 8)), "bias": jnp.ones(8)}))
    bias       (8,)        AdamW
    embedding  (20000, 8)  SOAP, 20000 inputs × 8 outputs, rotating the outputs
    """
    limit = SOAP.max_precond_dim if max_precond_dim is None else max_precond_dim
    rule = SOAP(
        learning_rate,
        b1,
        b2,
        eps,
        shampoo_beta,
        validate_integer("SOAP: precondition_frequency", precondition_frequency, 1),
        validate_integer("SOAP: max_precond_dim", limit, 0),
        Assignment.parse("soap", assign, layer_axis),
    )
    return from_rule(rule, weight_decay, **options)
