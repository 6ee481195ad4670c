"""The update of a whole tree: plan it, prepare its scalars, and have the backend run each group."""

import collections
import dataclasses
import itertools
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import optax

from jaxopt_lessons.backends import select_backend
from jaxopt_lessons.backends.reference import GroupTraits
from jaxopt_lessons.engine.hyperparameters import bind_to_step
from jaxopt_lessons.engine.inputs import Leaf, Settings, StepContext
from jaxopt_lessons.engine.leaf import LeafResult, compute_summands, update_leaf
from jaxopt_lessons.engine.plan import LeafUpdate, Route, plan_update
from jaxopt_lessons.engine.rule import Rule, collect_slots
from jaxopt_lessons.engine.slots import Slots
from jaxopt_lessons.engine.transform import UpdateOptions, UpdateResult
from jaxopt_lessons.numerics.quantization import hoist_quantized
from jaxopt_lessons.pytree import buffers
from jaxopt_lessons.pytree.dataclass import PyTree
from jaxopt_lessons.pytree.masks import MaskFunction
from jaxopt_lessons.pytree.paths import get_path_keys

packed_buffer_paths = jax.make_user_context(default_value=())
"""For each buffer of `packed`, the paths of its leaves.

`packed` splits its buffers before the update and concatenates them after it. When the leaves are
concatenated here in the same order, XLA cancels both, and the arithmetic runs on the buffers. It
is a context because any of optax's wrappers may stand between `packed` and the optimizer.
"""


# One dispatch, even if the caller does not jit. If it does, inlining saves XLA a copy of the graph.
@jax.jit(static_argnums=1, inline=True)
@jax.numpy_dtype_promotion("standard")  # rules multiply complex arrays by real ones
def update_tree(
    settings: Settings,
    mask: MaskFunction | None,
    options: UpdateOptions,
    gradients: PyTree,
    state: PyTree,
    params: PyTree,
) -> UpdateResult:
    """Return the updates and the new state. `settings` has values in place of its schedules."""
    count = optax.safe_increment(state.count)
    t = count.astype(float)
    settings = bind_to_step(settings, t)
    plan = plan_update(settings, mask, gradients, state, params, t, options.upcast)

    backend = select_backend((gradients, params))
    seeds = backend.compute_seeds(count) if any(x.leaf.salts for x in plan.leaf_updates) else None
    shared = {k: getattr(state, k) for k, x in collect_slots(settings.rule).items() if x.shared}
    context = StepContext(settings, options, seeds, shared, t, backend)
    shared, prepared = _prepare_routes(context, plan.leaf_updates)

    for group, is_buffer in _group_leaves(plan.leaf_updates):
        first, leaves = group[0], [x.leaf for x in group]
        group_context = dataclasses.replace(
            context,
            settings=first.settings,
            shared=shared,
            prepared=prepared[first.group_key.route],
        )
        if is_buffer:
            results = _update_buffer(group_context, buffers.transpose_leaves(leaves))
        else:
            traits = GroupTraits(
                _is_elementwise(first.settings.rule, first.leaf),
                bool(first.leaf.salts),
                len(plan.leaf_updates),
            )
            results = backend.update_group(update_leaf, group_context, leaves, traits)
        for leaf_update, (update, slots) in zip(group, results, strict=True):
            plan.updates[leaf_update.position] = update
            for name, slot in slots.items():
                plan.slots[name][leaf_update.position] = slot

    fields = {name: hoist_quantized(plan.treedef.unflatten(x)) for name, x in plan.slots.items()}
    for name, value in {"count": count, **shared}.items():
        fields[name] = options.select(value, getattr(state, name))
    return plan.treedef.unflatten(plan.updates), type(state)(**fields)


def _prepare_routes(
    context: StepContext, leaf_updates: Sequence[LeafUpdate]
) -> tuple[dict[str, jax.Array], Mapping[Route, PyTree]]:
    """Return the new shared slots, and the result of `prepare` for each route."""
    sums: dict[str, jax.Array] = {}
    for x in leaf_updates:
        if type(x.settings.rule).summands is not Rule.summands:
            terms = compute_summands(dataclasses.replace(context, settings=x.settings), x.leaf)
            sums |= {name: sums[name] + t if name in sums else t for name, t in terms.items()}
    shared = dict(context.shared)

    def write(name: str, value: jax.Array) -> jax.Array:
        shared[name] = jnp.asarray(value, context.shared[name].dtype)
        return shared[name]

    def get_dependency() -> jax.Array:
        return jnp.nan_to_num(sum(jnp.abs(x).sum() for x in sums.values()))

    prepared = {}
    for route in dict.fromkeys(x.group_key.route for x in leaf_updates):
        values = route.rule.prepare(context.prepared, Slots(sums, context.shared, write))
        # The sums read the old slots, so every slot is written after them.
        prepared[route] = context.backend.order_after(values, get_dependency) if sums else values
    return shared, prepared


def _group_leaves(leaf_updates: Sequence[LeafUpdate]) -> Iterator[tuple[list[LeafUpdate], bool]]:
    """Each group of leaves, and whether they are adjacent in a buffer of `packed`."""

    def get_buffer_key(x: LeafUpdate) -> Hashable:
        is_flat = _can_flatten(x.settings.rule, x.leaf)
        return x.group_key._replace(shape=(), sharding=None) if is_flat else x.group_key

    buffer_paths, in_buffers = packed_buffer_paths.value, set[int]()
    by_path = {get_path_keys(x.path): x for x in leaf_updates} if buffer_paths else {}
    for paths in buffer_paths:
        members = [by_path[path] for path in paths if path in by_path]
        for _, adjacent in itertools.groupby(members, get_buffer_key):
            if len(group := list(adjacent)) > 1:
                in_buffers.update(x.position for x in group)
                yield group, True

    groups = collections.defaultdict(list)
    for x in leaf_updates:
        if x.position not in in_buffers:
            groups[x.group_key].append(x)
    yield from ((group, False) for group in groups.values())


def _is_elementwise(rule: Rule, leaf: Leaf) -> bool:
    return rule.elementwise and all(x.shape == leaf.grad.shape for x in leaf.slots.values())


def _can_flatten(rule: Rule, leaf: Leaf) -> bool:
    """Whether flattening a leaf keeps its update. Noise depends on the index within the leaf."""
    return _is_elementwise(rule, leaf) and not leaf.salts


@jax.jit  # traced once for all equal buffers
def _update_buffer(context: StepContext, columns: PyTree) -> list[LeafResult]:
    """Update concatenated leaves: as one flat leaf if possible, and otherwise as a stack."""
    first = buffers.map_columns(operator.itemgetter(0), columns)
    is_flat = _can_flatten(context.settings.rule, first)

    def concatenate(column: list[jax.Array]) -> jax.Array:
        buffer = buffers.concatenate_leaves(column)
        return buffer if is_flat else buffer.reshape(len(column), *column[0].shape)

    def get_shapes(column: list[jax.Array]) -> tuple[buffers.Shape, ...]:
        return tuple(x.shape for x in column)

    update = update_leaf if is_flat else jax.vmap(update_leaf, (None, 0))
    updates, slots = update(context, buffers.map_columns(concatenate, columns))
    updates = context.backend.split_updates(updates.ravel(), get_shapes(columns.grad))
    slots = jax.tree.map(
        lambda x, column: buffers.split_buffer(x.ravel(), get_shapes(column)), slots, columns.slots
    )
    return [
        (update, buffers.map_columns(operator.itemgetter(index), slots))
        for index, update in enumerate(updates)
    ]
