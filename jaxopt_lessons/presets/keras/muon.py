"""`keras.optimizers.Muon`."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Annotated, Any

from optax.contrib import MuonDimensionNumbers

from jaxopt_lessons.engine import Rule
from jaxopt_lessons.engine.hyperparameters import DECAY, NON_NEGATIVE, validate_scalar
from jaxopt_lessons.presets.arguments import Beta, Number, Steps, Term, positive
from jaxopt_lessons.presets.curves import Curve, product
from jaxopt_lessons.presets.keras.recipe import preset
from jaxopt_lessons.rules.matrix import muon
from jaxopt_lessons.rules.matrix.assignment import Assignment
from jaxopt_lessons.rules.matrix.newton_schulz import validate_coefficients

Size = Annotated[float, validate_scalar, NON_NEGATIVE]


@dataclasses.dataclass(frozen=True)
class Exclusions:
    """Keras's choice between Muon and AdamW, from a variable's path and rank."""

    patterns: tuple[str, ...]
    embeddings: bool

    @classmethod
    def of(cls, patterns: Sequence[str] | None, embeddings: bool) -> "Exclusions":
        return cls((patterns,) if isinstance(patterns, str) else tuple(patterns or ()), embeddings)

    def has(self, path: str) -> bool:
        """Whether a path, with dots or with Keras's slashes, is left to AdamW."""
        paths = path, path.replace(".", "/")
        is_named = any(re.search(pattern, each) for pattern in self.patterns for each in paths)
        return is_named or (self.embeddings and "embedding" in path.lower())

    def __call__(self, name: str, leaf: Any) -> Any:
        return "adamw" if leaf.ndim != 2 or self.has(name) else MuonDimensionNumbers(0, 1)


@preset
def Muon(
    learning_rate: Number = 1e-3,
    adam_beta_1: Beta = 0.9,
    adam_beta_2: Beta = 0.999,
    adam_weight_decay: Size | None = 4e-3,
    epsilon: Number = 1e-7,
    weight_decay: Term | None = 4e-3,
    *,
    exclude_layers: Sequence[str] | None = None,
    exclude_embeddings: bool = True,
    muon_a: float = 3.4445,
    muon_b: float = -4.775,
    muon_c: float = 2.0315,
    adam_lr_ratio: Annotated[float, positive] = 1,
    momentum: Annotated[float, validate_scalar, DECAY] = 0.95,
    ns_steps: Steps = 5,
    nesterov: bool = True,
    rms_rate: Size | None = 0.2,
) -> Rule:
    """`keras.optimizers.Muon`: AdamW gets embeddings, `exclude_layers` and all but matrices."""
    rate: Any = learning_rate
    adamw = muon.AdamW(
        Curve.of(product, rate, adam_lr_ratio) if callable(rate) else rate * adam_lr_ratio,
        adam_beta_1,
        adam_beta_2,
        epsilon,
        eps_before_correction=True,
        # AdamW's leaves decay at the base rate, not at their own.
        weight_decay=None if adam_weight_decay is None else adam_weight_decay / adam_lr_ratio,
    )
    return muon.Muon(
        rate,
        momentum,
        1e-7 * (1 - momentum),  # Keras adds it to the norm of a sum, and m is a mean
        validate_coefficients("keras.Muon: muon_a, muon_b, muon_c", (muon_a, muon_b, muon_c)),
        ns_steps,
        nesterov,
        consistent_rms=rms_rate,
        bias_correction=False,
        scale_by_width=False,
        fallback_rule=adamw,
        assignment=Assignment.parse(
            "muon", Exclusions.of(exclude_layers, exclude_embeddings), None
        ),
    )
