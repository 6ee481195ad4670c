"""Any rule as an optax transform."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax

from jaxopt_lessons.engine import hyperparameters
from jaxopt_lessons.engine.hyperparameters import ScalarOrSchedule, evaluate_schedules
from jaxopt_lessons.engine.inputs import Settings
from jaxopt_lessons.engine.rule import Rule, canonicalize_rule, collect_slots, route_leaf
from jaxopt_lessons.engine.state import SlotDtypes, get_state_type, initialize_state
from jaxopt_lessons.engine.transform import (
    FusingTransform,
    Transform,
    UpdateOptions,
    UpdateResult,
    as_optax,
    drop_non_arrays,
)
from jaxopt_lessons.engine.update import update_tree
from jaxopt_lessons.engine.validation import validate_argument
from jaxopt_lessons.numerics.dtypes import is_trainable, validate_state_dtype
from jaxopt_lessons.pytree.checks import check_state_type
from jaxopt_lessons.pytree.dataclass import PyTree, pytree_dataclass, static
from jaxopt_lessons.pytree.masks import Mask, MaskFunction, canonicalize_mask
from jaxopt_lessons.pytree.paths import get_leaf_name, get_named_leaves

DType = jax.typing.DTypeLike | None


def from_rule(
    rule: Rule,
    weight_decay: ScalarOrSchedule | None = None,
    decoupled_weight_decay: bool = False,
    mask: Mask = None,
    state_dtype: DType = None,
    stochastic_rounding: bool = True,
    *,
    slot_dtypes: Mapping[str, DType] | None = None,
    descend: bool = True,
) -> Transform:
    """Make an optax transform of a rule. The options before the `*` are those of the optimizers.

    Args:
        rule: The mathematics and its hyperparameters.
        weight_decay: λ. It needs `params` in `update`.
        decoupled_weight_decay: If false, λθ is added to the gradient before the rule sees it. If
            true, ηλθ is added to the step, as in AdamW. An optimizer whose paper fixes the form of
            its weight decay does not take this option.
        mask: Which leaves decay: a tree of booleans shaped like the params or a prefix of them,
            or a function from the params to such a tree.
        state_dtype: "int8", "bfloat16", "float32" or "float64". By default state is float32, or
            float64 for float64 params. "int8" quantizes leaves of 4,096 elements or more, and
            leaves smaller ones at the default. Complex state is at least complex64.
        stochastic_rounding: Round updates so that bfloat16 and float16 weights keep small steps
            on average. It needs `params` in `update`, and changes nothing in float32.
        slot_dtypes: Dtypes of single slots, by name, in place of `state_dtype`. This is what
            optax's `mu_dtype` and `accumulator_dtype` set. A slot of no squares may be float16.
        descend: If false, return Δ in place of −Δ and leave rounding to a later transform.
    """
    rule = canonicalize_rule(rule)
    name = type(rule).__name__
    if weight_decay is not None:
        weight_decay = hyperparameters.canonicalize_hyperparameter(
            f"{name}: weight_decay", weight_decay, hyperparameters.NON_NEGATIVE
        )
    settings = Settings(
        rule,
        hyperparameters.omit_zero(weight_decay),
        validate_argument(f"{name}: decoupled_weight_decay", decoupled_weight_decay),
        validate_argument(f"{name}: stochastic_rounding", stochastic_rounding) and descend,
        descend,
    )
    dtypes = _resolve_slot_dtypes(rule, state_dtype, slot_dtypes or {})
    return as_optax(Optimizer(settings, canonicalize_mask(mask), dtypes))


def _resolve_slot_dtypes(rule: Rule, default: DType, overrides: Mapping[str, DType]) -> SlotDtypes:
    owner, slots = type(rule).__name__, collect_slots(rule)
    default = validate_state_dtype(f"{owner}: state_dtype", default, allow_int8=True)
    dtypes: dict[str, str | None] = dict.fromkeys(slots, default)
    for name, dtype in overrides.items():
        if dtype is None:
            continue
        if name not in slots:
            raise ValueError(f"{owner} has no slot {name!r} to store in {dtype}.")
        dtypes[name] = validate_state_dtype(
            f"{owner}: the dtype of {name}", dtype, squared=slots[name].squared, allow_int8=True
        )
    return tuple(dtypes.items())


@pytree_dataclass
class Optimizer(FusingTransform):
    """The `init` and `update` of a rule."""

    settings: Settings
    mask: MaskFunction | None = static()
    slot_dtypes: SlotDtypes = static()
    init_needs_upcast = False

    def init(self, params: optax.Params) -> optax.OptState:
        return initialize_state(self._get_initial_rule(), params, self.slot_dtypes)

    def update_with(
        self,
        options: UpdateOptions,
        gradients: optax.Updates,
        state: optax.OptState,
        params: optax.Params,
        /,
        **extra: PyTree,
    ) -> UpdateResult:
        state_type = get_state_type(self.settings.rule, [name for name, _ in self.slot_dtypes])
        check_state_type(state, state_type, gradients)
        settings = self.evaluate_schedules(state.count).settings
        params = drop_non_arrays(params, gradients)
        return update_tree(settings, self.mask, options, gradients, state, params)

    def get_stochastic_rounding(self) -> bool | None:
        return self.settings.stochastic_rounding if self.settings.descend else None

    def evaluate_schedules(self, count: jax.Array) -> "Optimizer":
        """This optimizer with each schedule replaced by its value after `count` updates."""
        return evaluate_schedules(self, count) if self._has_schedules else self

    def route_leaves(self, params: optax.Params) -> dict[str, Rule | None]:
        """The rule of each leaf by name, or None for a leaf that cannot be trained."""
        rule = self._get_initial_rule().for_tree(params)
        rule.check([get_leaf_name(path) for path, _ in jax.tree.leaves_with_path(params)])
        rules = {}
        for name, leaf in get_named_leaves(params).items():
            leaf = jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf))
            rules[name] = route_leaf(rule, name, leaf) if is_trainable(leaf.dtype) else None
        return rules

    def _get_initial_rule(self) -> Rule:
        return evaluate_schedules(self.settings.rule, jnp.zeros([], jnp.int32))

    @functools.cached_property
    def _has_schedules(self) -> bool:
        return hyperparameters.has_schedules(self.settings)


def find_optimizers(tx: optax.GradientTransformation) -> list[Optimizer]:
    """The optimizers in `tx`, as far as this library's transforms enclose them."""
    nodes = jax.tree.leaves(tx.update, is_leaf=lambda node: isinstance(node, Optimizer))
    # A transform holds an inner optimizer twice: in that one's `init` and in its `update`.
    return list({id(node): node for node in nodes if isinstance(node, Optimizer)}.values())


def describe(tx: optax.GradientTransformation, params: optax.Params) -> str:
    """A table of each leaf's name, shape and rule, for an optimizer such as `muon` that routes.

    Args:
        tx: One of this library's optimizers, alone or inside its transforms.
        params: The params, or their shapes alone.

    >>> import jaxopt_lessons as jl
    >>> params = {"hidden": {"kernel": jnp.ones((4, 8))}, "head": {"kernel": jnp.ones((8, 2))}}
    >>> print(jl.describe(jl.muon(0.02), params))
    head.kernel    (8, 2)  AdamW
    hidden.kernel  (4, 8)  Muon, 4 inputs × 8 outputs
    """
    if len(optimizers := find_optimizers(tx)) != 1:
        raise ValueError(
            f"describe finds {len(optimizers)} of our optimizers in `tx`. Pass exactly one."
        )
    rules = optimizers[0].route_leaves(params)
    shapes = {name: str(jnp.shape(leaf)) for name, leaf in get_named_leaves(params).items()}
    name_width, shape_width = (max(map(len, x), default=0) for x in (shapes, shapes.values()))
    return "\n".join(
        f"{name:{name_width}}  {shapes[name]:{shape_width}}  {rule or 'not trained'}"
        for name, rule in rules.items()
    )
