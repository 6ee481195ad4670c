"""What each of Keras's optimizers keeps among its variables."""

import re
from collections.abc import Collection, Sequence

from jaxopt_lessons.presets.keras import optimizers
from jaxopt_lessons.presets.keras.muon import Exclusions, Muon
from jaxopt_lessons.presets.moving import Kept, Kind, Settings, by_name
from jaxopt_lessons.presets.pairing import Parameter
from jaxopt_lessons.presets.unsupported import refusal


def _excluded(settings: Settings, parameters: Sequence[Parameter]) -> Settings:
    """Keras chooses Muon's variables by their paths, which need not be the leaves' names."""
    exclusions = Exclusions.of(settings["exclude_layers"], settings["exclude_embeddings"])
    leaves = [name for p in parameters if exclusions.has(p.key) for name in p.route.leaves]
    return {"exclude_layers": [f"^{re.escape(x)}$" for x in leaves], "exclude_embeddings": False}


def _averaging(settings: Settings, count: int) -> Settings:
    """Every update so far has weighed 1 in schedule-free's average, whatever its rate."""
    return {"b1": float(settings["beta_1"]), "weight_sum": float(count), "max_lr": 0.0}


def _sum_to_mean(settings: Settings, fields: Collection[str]) -> float:
    """Keras's Muon sums a matrix's gradients, where ours averages them."""
    return 1 if "nu" in fields else 1 - settings["momentum"]


# Keras lists its slots block after block. Within a block, each variable's slots are side by side.
# Its SGD holds the momentum negated, and our RMSProp does, as optax's.
_ADAM = {"mu": "momentum", "nu": "velocity", "nu_max": Kept("velocity_hat", block=1)}
_TRACE = Kept("momentum", lambda *_: -1, block=1)
_FACTORS = {"v_row": Kept("r", mean_along=-1), "v_col": Kept("c", mean_along=-2), "v": "v"}
_KINDS = by_name(
    Kind(optimizers.SGD, {"trace": _TRACE}),
    Kind(optimizers.Adagrad, {"sum_of_squares": "accumulator"}),
    Kind(optimizers.RMSprop, {"nu": "velocity", "trace": _TRACE, "mu": Kept("mean", block=2)}),
    Kind(optimizers.Adadelta, {"e_g": "accumulated_grad", "e_x": "accumulated_delta_var"}),
    *(Kind(getattr(optimizers, name), _ADAM) for name in ("Adam", "AdamW", "Adamax", "Lion")),
    Kind(optimizers.Nadam, {**_ADAM, "mu_product": Kept("product", shared=True)}),
    Kind(optimizers.Ftrl, {"accumulator": "accumulator", "linear": "linear"}),
    Kind(optimizers.ScheduleFreeAdamW, {"z": "momentum", "nu": "velocity"}, implied=_averaging),
    Kind(optimizers.Lamb, _ADAM, "rearranging"),
    Kind(optimizers.Adafactor, _FACTORS, "transposing", keeps_unused=True),
    Kind(Muon, {**_ADAM, "mu": Kept("momentum", _sum_to_mean)}, "transposing matrices", _excluded),
)


def kind_named(name: str, module: str) -> Kind:
    """The kind of one of Keras's own classes. A subclass or a namesake may step otherwise."""
    is_keras = module.startswith("keras.")
    if name not in _KINDS or not is_keras:
        raise ValueError(refusal("keras", name if is_keras else f"{module}.{name}"))
    return _KINDS[name]
