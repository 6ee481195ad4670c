"""What each of torch's optimizers keeps in its groups and its state."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxopt_lessons.presets.moving import Kept, Kind, Settings, by_name, is_transposed
from jaxopt_lessons.presets.pairing import Parameter
from jaxopt_lessons.presets.torch import optimizers, others
from jaxopt_lessons.presets.unsupported import refusal
from jaxopt_lessons.pytree.paths import format_names

# Keys of a group that are no hyperparameters: kernel flags, and what schedulers note there.
_INCIDENTAL = {
    *("params", "param_names", "foreach", "fused", "capturable", "differentiable"),
    *("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum"),
    *("state_dtype", "stochastic_rounding", "transposed"),
}


def _transposed(settings: Settings, parameters: Sequence[Parameter]) -> Settings:
    leaves = [(p.route, *leaf) for p in parameters for leaf in p.route.leaves.items()]
    turned = [name for to, name, x in leaves if is_transposed(to, np.shape(x)[::-1], "Muon")]
    return {"transposed": turned}


_ADAM = {"mu": "exp_avg", "nu": "exp_avg_sq", "nu_max": "max_exp_avg_sq"}
_RMSPROP = {"nu": "square_avg", "mu": "grad_avg", "trace": "momentum_buffer"}
# timm's buffer, when it holds the rate, is the negative of optax's and ours.
_TIMM_TRACE = Kept("momentum_buffer", lambda given, _: -1 if given.get("lr_in_momentum") else 1)
_FACTORS = {
    "v_row": Kept("row_var", mean_along=-1, keeps_axis=True),
    "v_col": Kept("col_var", mean_along=-2, keeps_axis=True),
}
_TRANSFORMERS_ADAFACTOR = {
    "v_row": Kept("exp_avg_sq_row", mean_along=-1),
    "v_col": Kept("exp_avg_sq_col", mean_along=-2),
    "v": "exp_avg_sq",
    "ema": "exp_avg",
}
_ASGD = {"ax": "ax", "eta": Kept("eta", shared=True), "share": Kept("mu", shared=True)}
KINDS = by_name(
    Kind(optimizers.SGD, {"trace": "momentum_buffer"}),
    Kind(optimizers.Adagrad, {"sum_of_squares": "sum"}),
    Kind(optimizers.RMSprop, _RMSPROP),
    Kind(optimizers.Adadelta, {"e_g": "square_avg", "e_x": "acc_delta"}),
    Kind(optimizers.Adam, _ADAM),
    Kind(optimizers.AdamW, _ADAM),
    Kind(optimizers.Adamax, {"mu": "exp_avg", "nu": "exp_inf"}),
    Kind(optimizers.NAdam, {**_ADAM, "mu_product": Kept("mu_product", shared=True)}),
    Kind(optimizers.RAdam, _ADAM),
    Kind(optimizers.Adafactor, {**_FACTORS, "v": "variance"}, "transposing"),
    Kind(optimizers.SparseAdam, _ADAM, "nothing"),
    Kind(optimizers.Rprop, {"step_sizes": "step_size", "prev_updates": "prev"}),
    Kind(optimizers.ASGD, _ASGD),
    Kind(optimizers.Muon, {"mu": "momentum_buffer"}, "transposing", _transposed),
    Kind(others.RMSpropTF, {**_RMSPROP, "trace": _TIMM_TRACE}),
)
KINDS["transformers.Adafactor"] = Kind(others.Adafactor, _TRANSFORMERS_ADAFACTOR, "transposing")
COUNTLESS = ("SGD", "Muon")
"""The optimizers that keep no `step`."""


def settings_of(kind: Kind, group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's hyperparameters, as keywords of the preset."""
    settings, keywords = _hyperparameters(kind, group), kind.keywords - _INCIDENTAL
    if kind.name == "AdamW" and not settings.pop("decoupled_weight_decay", True):
        raise ValueError("This group's decoupled_weight_decay is False: it is Adam, not AdamW.")
    if unknown := settings.keys() - keywords:
        raise ValueError(
            f"A group has {format_names(unknown)}, which torch's {kind.name} does not take. Remove "
            "what has no effect on training, and put the rest into the group's own keys."
        )
    # Older releases of torch lack some switches, which were then off.
    if missing := ({"lr", "betas", "alpha", "rho", "momentum"} & keywords) - set(settings):
        raise ValueError(f"A group lacks {format_names(missing)}, so it is not {kind.name}'s.")
    return settings


def _hyperparameters(kind: Kind, group: Mapping[str, Any]) -> dict[str, Any]:
    """A string that is no keyword is a label, such as a name for the logs."""
    labels = {key for key, x in group.items() if isinstance(x, str)} - kind.keywords
    return {key: x for key, x in group.items() if key not in _INCIDENTAL | labels}


def kind_named(name: str) -> Kind:
    """The kind with one of torch's class names."""
    if name not in KINDS:
        raise ValueError(refusal("torch", name))
    return KINDS[name]


def kind_of(optimizer: Any) -> Kind:
    """The kind of a live optimizer. A subclass or a namesake may do other mathematics."""
    cls = type(optimizer)
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(
            f"Expected a torch optimizer, got a {cls.__name__}. For a dict, use from_state_dict."
        )
    if (cls.__module__, cls.__name__) == ("transformers.optimization", "Adafactor"):
        return KINDS["transformers.Adafactor"]
    home = "rmsprop_tf" if cls.__name__ == "RMSpropTF" else "torch.optim."
    if home not in f"{cls.__module__}.":
        raise ValueError(
            f"{cls.__module__}.{cls.__name__} is not torch's own. If it steps as one of torch's "
            "does, give its state_dict() to from_state_dict, with that class's name as optimizer."
        )
    return kind_named(cls.__name__)


def kind_from_keys(group: Mapping[str, Any]) -> Kind:
    """The kind that has exactly a saved group's keys."""
    for kind in KINDS.values():
        # AdamW saves Adam's keys. Without decoupled_weight_decay, they could be either's.
        if kind.name != "AdamW" and kind.keywords - _INCIDENTAL == {*_hyperparameters(kind, group)}:
            return kind
    keys = format_names(group.keys() - _INCIDENTAL)
    raise ValueError(
        f"torch does not save the optimizer's class, and the keys {keys} do not settle it. "
        f"Give optimizer= one of {', '.join(KINDS)}."
    )
