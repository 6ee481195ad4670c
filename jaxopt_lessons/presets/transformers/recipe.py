"""All that a Trainer does to a gradient: accumulate, clip, and step with two groups."""

import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any

from jaxopt_lessons.engine import DType, Transform
from jaxopt_lessons.engine.hyperparameters import omit_zero, validate_scalar
from jaxopt_lessons.engine.transform import as_optax
from jaxopt_lessons.engine.validation import validate_argument
from jaxopt_lessons.presets.arguments import Beta, Count, Number, Scalar, Share, Whole
from jaxopt_lessons.presets.clipping import Clipped
from jaxopt_lessons.presets.groups import apart_from
from jaxopt_lessons.presets.mapping import NameMapping, check_paired, leaves_of, routes
from jaxopt_lessons.presets.torch.groups import param_groups
from jaxopt_lessons.presets.torch.kinds import KINDS
from jaxopt_lessons.presets.torch.weights import aliases, is_module, named_tensors
from jaxopt_lessons.presets.transformers.schedules import get_scheduler
from jaxopt_lessons.pytree.dataclass import PyTree
from jaxopt_lessons.pytree.paths import format_names
from jaxopt_lessons.pytree.patterns import Patterns, normalize_patterns
from jaxopt_lessons.transforms.accumulation import MultiSteps

DEFAULTS = {
    "learning_rate": 5e-5,
    "weight_decay": 0.0,
    "optim": "adamw_torch",
    "optim_args": None,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "lr_scheduler_type": "linear",
    "lr_scheduler_kwargs": None,
    "warmup_steps": 0,
    "warmup_ratio": None,
    "max_steps": -1,
    "num_train_epochs": 3.0,
    "max_grad_norm": 1.0,
    "gradient_accumulation_steps": 1,
}
"""The keywords of `TrainingArguments` that shape the recipe."""

# Each `optim` that we have: its class, and the `optim_args` that the Trainer passes on.
_OPTIMIZERS = {
    **{f"adamw_torch{kernel}": ("AdamW", "") for kernel in ("", "_fused", "_xla", "_npu_fused")},
    "adafactor": ("transformers.Adafactor", ""),
    "sgd": ("SGD", "momentum dampening nesterov"),
    "adagrad": ("Adagrad", "lr_decay eps"),
    "rmsprop": ("RMSprop", "momentum alpha eps centered"),
}
_Signed = Annotated[Any, validate_scalar]
_ENDLESS = ("constant", "constant_with_warmup", "inverse_sqrt", "reduce_lr_on_plateau", "greedy")
_SPARED = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)")
_LAYER_NORM = re.compile(r"(^|[._])ln_?(\d+|f)?[._]")  # as in GPT-2's ln_1 and ln_f


def from_arguments(
    args: Any = None,
    *,
    batches_per_epoch: int | None = None,
    no_decay: Patterns | Callable[[str, Any], bool] | None = None,
    frozen: Patterns = (),
    model: Any = None,
    params: PyTree = None,
    mapping: NameMapping = None,
    state_dtype: DType = None,
    stochastic_rounding: bool = True,
    **keywords: Any,
) -> Transform:
    """The transform that steps as a Trainer would. Call `update` once for each batch.

    Args:
        args: A `TrainingArguments`, or a dict of its keywords.
        batches_per_epoch: The length of the data loader, if there is no `max_steps`.
        no_decay: The leaves without weight decay: patterns, or a function `(name, leaf)`. By
            default they are the biases and norms, known by their names or from `model`.
        frozen: Leaves that must not train. They do not count towards the norm that is clipped.
        model: The torch module, to tell exactly which leaves decay and which are frozen. It needs
            `params`, and a `mapping` if they have other names.
        **keywords: Any of `DEFAULTS`, in place of those in `args`.

    >>> import jax.numpy as jnp
    >>> tx = from_arguments(optim="sgd", learning_rate=0.5, max_steps=10, max_grad_norm=5.0)
    >>> params = {"weight": jnp.zeros(2)}
    >>> updates, state = tx.update({"weight": jnp.array([30.0, 40.0])}, tx.init(params), params)
    >>> [round(update, 4) for update in updates["weight"].tolist()]
    [-1.5, -2.0]
    """
    given = Arguments("transformers.from_arguments", args, keywords)
    if model is not None:
        spared, still = _from_model(model, params, mapping)
        no_decay, frozen = (
            spared if no_decay is None else no_decay,
            [*normalize_patterns(frozen), *still],
        )
    groups: list[dict[str, Any]] = [{"weight_decay": given.get("weight_decay", Number)}]
    if omit_zero(groups[0]["weight_decay"]) is not None:
        groups.append({"params": _is_spared if no_decay is None else no_decay, "weight_decay": 0.0})
    rate = given.schedule(given.get("learning_rate"), given.total_steps(batches_per_epoch))
    precision: Any = {"state_dtype": state_dtype, "stochastic_rounding": stochastic_rounding}
    tx = param_groups(given.kind.preset, groups, lr=rate, **given.settings(), **precision)
    return given.around(tx, normalize_patterns(frozen))


class Arguments:
    """A Trainer's arguments."""

    def __init__(self, owner: str, args: Any, changes: Mapping[str, Any]) -> None:
        if unknown := changes.keys() - DEFAULTS.keys():
            raise TypeError(
                f"{owner} does not take {format_names(unknown)}. Of TrainingArguments' keywords, "
                f"only these shape the recipe: {', '.join(DEFAULTS)}."
            )
        if not (args is None or isinstance(args, Mapping) or hasattr(args, "learning_rate")):
            raise TypeError(f"{owner}: args must be a TrainingArguments or a dict, got {args!r}.")
        stated = (args if isinstance(args, Mapping) else getattr(args, "__dict__", {})).items()
        given = {**DEFAULTS, **{key: x for key, x in stated if key in DEFAULTS}, **changes}
        self.owner, self.given = owner, {key: getattr(x, "value", x) for key, x in given.items()}
        if (optim := self.given["optim"]) not in _OPTIMIZERS:
            raise ValueError(
                f"{owner} has no optim={optim!r}, only {', '.join(_OPTIMIZERS)}. For a new "
                'run with 8-bit AdamW, use optim="adamw_torch" with state_dtype="int8".'
            )
        self.kind = KINDS[_OPTIMIZERS[optim][0]]
        self.accumulation_steps = self.get("gradient_accumulation_steps", Count)

    def get(self, name: str, hint: Any = Scalar) -> Any:
        """An argument, which is checked only if it is needed."""
        return validate_argument(f"{self.owner}: {name}", self.given[name], hint)

    def settings(self) -> dict[str, Any]:
        """The optimizer's keywords, but for the rate and the weight decay."""
        if self.kind.name == "AdamW":
            betas = self.get("adam_beta1", Beta), self.get("adam_beta2", Beta)
            return {"betas": betas, "eps": self.get("adam_epsilon", Number)}
        if self.given["optim"] == "adafactor":
            return {"scale_parameter": False, "relative_step": False}
        entries = dict(re.findall(r"(\w+)\s*=\s*([^,\s]*)", self.given["optim_args"] or ""))
        return {
            key: text.lower() in ("true", "1", "yes")
            if key in ("nesterov", "centered")
            else float(text)
            for key, text in entries.items()
            if key in _OPTIMIZERS[self.given["optim"]][1].split()
        }

    def total_steps(self, batches_per_epoch: int | None) -> int | None:
        """The number of updates in the run, if it is known."""
        if self.get("max_steps", _Signed) > 0:
            return self.get("max_steps", Whole)
        if batches_per_epoch is None:
            return None
        batches = validate_argument(f"{self.owner}: batches_per_epoch", batches_per_epoch, Count)
        per_epoch = math.ceil(batches / self.accumulation_steps)
        return math.ceil(self.get("num_train_epochs") * per_epoch)

    def schedule(self, rate: Any, total: int | None) -> Any:
        """The schedule for a base rate and a number of updates."""
        name, options = self.given["lr_scheduler_type"], self.given["lr_scheduler_kwargs"]
        warmup = self.get("warmup_steps") or self.get("warmup_ratio", Share | None) or 0
        is_share = 0 < warmup < 1 or (warmup == 1 and not self.given["warmup_steps"])
        if total is None and (is_share or name not in _ENDLESS):
            raise ValueError(
                f"{self.owner} needs the length of the run for its {name!r} schedule. Give "
                "max_steps, or batches_per_epoch with num_train_epochs."
            )
        options = json.loads(options) if isinstance(options, str) else options
        steps = math.ceil(warmup * (total or 0)) if is_share else int(warmup)
        return get_scheduler(name, rate, steps, total, options)

    def around(self, tx: Transform, frozen: Collection[str]) -> Transform:
        """Add clipping and accumulation to an optimizer, and keep the frozen leaves out of both."""
        is_off = self.given["max_grad_norm"] in (None, math.inf)
        if not is_off and (limit := self.get("max_grad_norm", _Signed)) > 0:
            tx = as_optax(Clipped(tx, "max_grad_norm", limit))
        if self.accumulation_steps > 1:
            tx = MultiSteps(tx, self.accumulation_steps)
        return apart_from(frozen, tx)


def _is_spared(name: str, leaf: Any) -> bool:
    """The Trainer spares these names, and `nn.LayerNorm` under any name."""
    if _SPARED.search(name.lower()):
        return True
    if len(leaf.shape) != 1 or name.rpartition(".")[2] not in ("weight", "scale"):
        return False
    if not _LAYER_NORM.search(name):
        raise ValueError(
            f"A Trainer decays {name!r} unless it is an nn.LayerNorm's, which its name does not "
            "tell. Give model= with params=, or no_decay=lambda name, leaf: leaf.ndim < 2."
        )
    return True


def decayed_names(model: Any) -> set[str]:
    """The parameters of a module that the Trainer puts into its first group."""
    from transformers import Trainer

    return set(Trainer.get_decay_parameter_names(None, model))


def _from_model(model: Any, params: PyTree, mapping: NameMapping) -> tuple[list[str], list[str]]:
    """The leaves that do not decay, and those that do not train."""
    if params is None or not is_module(model):
        raise TypeError("transformers.from_arguments: model must be a module, and needs params=.")
    tensors, decayed = named_tensors(model), decayed_names(model)
    found = routes(params, mapping, optional=tensors)
    check_paired([found[x] for x in found if x not in tensors], (), "leave out model")
    spared, still = list[str](), list[str]()
    for names in aliases(tensors).values():
        leaves = sorted(leaves_of(found[name] for name in names if name in found))
        if not tensors[names[0]].requires_grad:
            still += leaves
        elif names[0] not in decayed:
            spared += leaves
    return spared, still
