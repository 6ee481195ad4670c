"""Muon: momentum whose singular values are all brought near 1."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Annotated, Literal, Unpack

import jax
import jax.numpy as jnp

from jaxopt_lessons.backends.reference import Backend
from jaxopt_lessons.engine import (
    Decay,
    DType,
    Mask,
    NonNegative,
    Range,
    Rule,
    ScalarOrSchedule,
    Slot,
    Slots,
    StateSchema,
    Transform,
    divide,
    from_rule,
    normalize,
    sqrt,
    static,
)
from jaxopt_lessons.engine.hyperparameters import (
    DECAY,
    NON_NEGATIVE,
    Scalar,
    omit_zero,
    validate_hyperparameter,
    validate_integer,
)
from jaxopt_lessons.engine.signatures import (
    DecayOptions,
    expand_decoupled_options,
    merge_mask,
)
from jaxopt_lessons.pytree.dataclass import PyTree
from jaxopt_lessons.rules.adam import Adam
from jaxopt_lessons.rules.layerwise import LayerAxis
from jaxopt_lessons.rules.matrix.assignment import Assign, Assignment
from jaxopt_lessons.rules.matrix.axes import MatrixAxes
from jaxopt_lessons.rules.matrix.newton_schulz import (
    STANDARD,
    Coefficients,
    Preconditioning,
    orthogonalize,
    validate_coefficients,
)
from jaxopt_lessons.rules.matrix.products import call_with_auto_axes

_DEFAULT_ASSIGNMENT = Assignment.parse("muon", None, None)


class AdamW(Adam):
    """Adam for the leaves that are not hidden matrices, with a weight decay of its own."""

    weight_decay: NonNegative | None = None

    def override_weight_decay(self, weight_decay: Scalar | None) -> Scalar | None:
        return self.weight_decay


class _MuonSchema(StateSchema):
    is_partitioned_in_optax = True

    def import_fields(self, fields: dict[str, PyTree], location: str) -> dict[str, PyTree]:
        return {name: x for name, x in fields.items() if name != "ns_coeffs"}


class Muon(Rule):
    """The rule of `muon`. `route` gives each matrix a copy that knows its axes."""

    state_schema = _MuonSchema()

    beta: Decay = 0.95
    eps: NonNegative = 1e-8
    ns_coeffs: Coefficients = (STANDARD,)
    ns_steps: Annotated[int, Range(1)] = 5
    nesterov: bool = True
    adaptive: bool = False
    preconditioning: Preconditioning = "frobenius"
    consistent_rms: NonNegative | None = None
    normuon_beta: Decay | None = None
    matmul_precision: Literal["highest", "high", "default"] = "highest"
    bias_correction: bool = True
    scale_by_width: bool = True
    fallback_rule: Rule | None = None
    assignment: Assignment = static(default=_DEFAULT_ASSIGNMENT)
    axes: MatrixAxes = static(default=None)

    def slots(self) -> dict[str, Slot]:
        if self.normuon_beta is None:
            return {"mu": Slot()}
        return {
            "mu": Slot(),
            "nu_outputs": Slot(self._initialize_nu_outputs, squared=True, exact=True),
        }

    def step(self, grad: jax.Array, slots: Slots, t: jax.Array) -> jax.Array:
        slots.mu = self.beta.average(slots.mu, grad)
        if self.bias_correction:
            m = (
                self.beta.look_ahead(slots.mu, grad)
                if self.nesterov
                else self.beta.unbiased(slots.mu)
            )
        else:
            m = self.beta.average(slots.mu, grad) if self.nesterov else slots.mu
        if self.normuon_beta is None:
            direction = call_with_auto_axes(
                functools.partial(self._orthogonalize, slots.backend), m, m
            )
        else:
            old = slots.nu_outputs
            normuon = functools.partial(self._apply_normuon, slots.backend)
            direction, slots.nu_outputs = call_with_auto_axes(normuon, (m, old), m, old)
        return self.learning_rate * self._scale * direction

    @property
    def _scale(self) -> Scalar:
        _, inputs, outputs = self.axes.sizes
        if self.consistent_rms is not None:
            return self.consistent_rms * max(inputs, outputs) ** 0.5
        return max(1, outputs / inputs) ** 0.5 if self.scale_by_width else 1

    def _orthogonalize(self, backend: Backend, m: jax.Array) -> jax.Array:
        m, options = self.axes.as_matrices(m), (self.preconditioning, self.matmul_precision)
        o = orthogonalize(backend, m, self.ns_coeffs, self.ns_steps, self.eps, *options)
        return self.axes.as_leaf(o * (m * o).sum((1, 2), keepdims=True) if self.adaptive else o)

    def _apply_normuon(
        self, backend: Backend, m: jax.Array, v: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Normalize the step of each output, and keep each matrix's norm."""
        o, beta = self.axes.as_matrices(self._orthogonalize(backend, m)), self.normuon_beta
        v = beta.average(v, (o**2).mean(1))  # type: ignore[union-attr]
        normalized = normalize(o, v[:, None], 1e-10)
        before, after = (sqrt((x**2).sum((1, 2), keepdims=True)) for x in (o, normalized))
        return self.axes.as_leaf(normalized * divide(before, after)), v

    def _initialize_nu_outputs(self, param: jax.Array) -> jax.Array:
        layers, _, outputs = self.axes.sizes
        return jnp.zeros((layers, outputs))

    def for_tree(self, params: PyTree) -> Rule:
        return dataclasses.replace(self, assignment=self.assignment.for_tree(params))

    def check(self, names: Collection[str]) -> None:
        self.assignment.check(names)

    def route(self, name: str, param: jax.ShapeDtypeStruct) -> Rule:
        axes = self.assignment.get_axes(name, param, hidden_only=True)
        if axes is not None:
            return dataclasses.replace(
                self, fallback_rule=None, assignment=_DEFAULT_ASSIGNMENT, axes=axes
            )
        if self.fallback_rule is None:
            raise ValueError(f"Muon has no rule for {name!r}, which is no hidden matrix.")
        return self.fallback_rule

    def __str__(self) -> str:
        return f"Muon, {self.axes}"


@expand_decoupled_options
def muon(
    learning_rate: ScalarOrSchedule,
    ns_coeffs: str | Sequence[float] | Sequence[Sequence[float]] = STANDARD,
    ns_steps: int = Muon.ns_steps,
    beta: ScalarOrSchedule = Muon.beta,
    eps: ScalarOrSchedule = Muon.eps,
    weight_decay: ScalarOrSchedule | None = 0.0,
    weight_decay_mask: Mask = None,
    mu_dtype: DType = None,
    *,
    nesterov: bool = Muon.nesterov,
    adaptive: bool = Muon.adaptive,
    preconditioning: Preconditioning = Muon.preconditioning,
    adam_b1: ScalarOrSchedule = Adam.b1,
    adam_b2: ScalarOrSchedule = Adam.b2,
    adam_eps_root: ScalarOrSchedule = Adam.eps_root,
    adam_weight_decay: ScalarOrSchedule | None = 0.0,
    adam_learning_rate: ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: PyTree = None,
    consistent_rms: ScalarOrSchedule | None = Muon.consistent_rms,
    normuon_beta: ScalarOrSchedule | None = Muon.normuon_beta,
    assign: Assign = None,
    layer_axis: LayerAxis = None,
    matmul_precision: Literal["highest", "high", "default"] = Muon.matmul_precision,
    **options: Unpack[DecayOptions],
) -> Transform:
    """Muon (Jordan et al., 2024) for hidden matrices, and AdamW for all other leaves.

        m ← βm + (1 − β)g
        O = NewtonSchulz(m̂),   which is m̂ with its singular values near 1
        θ ← θ − η(√max(1, outputs / inputs)·O + λθ)

    m̂ is as in `nadam`. Embeddings, the output head, biases and norms are recognised by their names,
    and get AdamW. `describe` shows which leaf gets what.

    State: m is `mu`. AdamW's leaves have `mu` and `nu`. NorMuon adds `nu_outputs`.

    Args:
        ns_coeffs: (a, b, c) for X ← aX + b(XXᵀ)X + c(XXᵀ)²X, a table with a row for each step, or
            one of "standard", "polar_express" and "dion".
        ns_steps: With fewer steps than rows the last rows are used, and with more the last repeats.
        eps: It is added to the norm that m̂ is divided by, and is AdamW's ε.
        weight_decay: λ of the matrices. The mask applies to `adam_weight_decay` too.
        adaptive: Multiply O by its inner product with m̂.
        preconditioning: How m̂ is scaled before the iteration, as in optax.
        adam_learning_rate: AdamW's rate, if it is not η.
        muon_weight_dimension_numbers: optax's way to give every leaf's axes, in place of `assign`.
        consistent_rms: Scale O by this times √max(inputs, outputs). With 0.2, steps are as large as
            AdamW's, and its rate and weight decay carry over (Liu et al., 2025).
        normuon_beta: Use NorMuon (Li et al., 2025), usually with 0.95: divide each output's step by
            its recent root mean square, and keep the matrix's norm.
        assign: A dict from patterns such as "blocks.*.kernel" to "muon", "adamw" or an
            `optax.contrib.MuonDimensionNumbers`, or a function from `(name, leaf)` to one of
            those. With None, or where no pattern fits, the name decides.
        layer_axis: The axis along which layers are stacked, as under `scan`: a number, a dict by
            pattern, or a function of `(name, leaf)`.
        matmul_precision: "highest" gives float32's accuracy on every device. "default" lets a GPU
            use TF32 and a TPU bfloat16, which is faster there and less accurate.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.muon(0.1), {"kernel": jnp.zeros((2, 2))}
    >>> updates, state = tx.update({"kernel": jnp.diag(jnp.array([9.0, 1.0]))}, tx.init(params))
    >>> [round(update, 2) for update in updates["kernel"].diagonal().tolist()]
    [-0.07, -0.08]
    """
    adam_rate = validate_hyperparameter("Muon: learning_rate", learning_rate, NON_NEGATIVE)
    if adam_learning_rate is not None:
        adam_rate = validate_hyperparameter(
            "Muon: adam_learning_rate", adam_learning_rate, NON_NEGATIVE
        )
    if adam_weight_decay is not None:
        adam_weight_decay = validate_hyperparameter(
            "Muon: adam_weight_decay", adam_weight_decay, NON_NEGATIVE
        )
    adamw = AdamW(
        adam_rate,
        validate_hyperparameter("Muon: adam_b1", adam_b1, DECAY),
        validate_hyperparameter("Muon: adam_b2", adam_b2, DECAY),
        eps,
        validate_hyperparameter("Muon: adam_eps_root", adam_eps_root, NON_NEGATIVE),
        nesterov,
        weight_decay=omit_zero(adam_weight_decay),
    )
    rule = Muon(
        learning_rate,
        beta,
        eps,
        validate_coefficients("Muon: ns_coeffs", ns_coeffs),
        validate_integer("Muon: ns_steps", ns_steps, 1),
        nesterov,
        adaptive,
        preconditioning,
        consistent_rms,
        normuon_beta,
        matmul_precision,
        fallback_rule=adamw,
        assignment=Assignment.parse("muon", assign, layer_axis, muon_weight_dimension_numbers),
    )
    options = merge_mask(options, weight_decay_mask)
    return from_rule(rule, weight_decay, slot_dtypes={"mu": mu_dtype}, **options)
