"""`packed`: any transform, with the state of small leaves in a few flat buffers."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import optax

from jaxopt_lessons.engine.optimizer import Optimizer
from jaxopt_lessons.engine.state import RuleState
from jaxopt_lessons.engine.transform import (
    FusingTransform,
    Transform,
    UpdateOptions,
    UpdateResult,
    as_optax,
    canonicalize_transform,
    drop_non_arrays,
    from_optax,
    update_inner,
)
from jaxopt_lessons.engine.update import packed_buffer_paths
from jaxopt_lessons.numerics.dtypes import upcast_tree
from jaxopt_lessons.numerics.quantization import is_quantized, unhoist_quantized
from jaxopt_lessons.pytree.buffers import is_small
from jaxopt_lessons.pytree.dataclass import MaybeStatic, PyTree, TreeDef, is_none, pytree_dataclass
from jaxopt_lessons.transforms import pairs
from jaxopt_lessons.transforms.layout import Layout, is_packed

packing_disabled = jax.make_user_context(default_value=False)
"""Within `with packing_disabled(True)`, `init` returns the state of the inner transform."""


def packed(tx: optax.GradientTransformation) -> Transform:
    """Keep a transform's state in fewer buffers, which speeds up trees of many small leaves.

    The results are those of `tx`, which may be any transform. Each part of its state that is
    shaped like the params becomes `Packed(buffers, loose)`. Leaves of up to 1,024 elements are
    concatenated by dtype; larger leaves, and leaves on a mesh of several devices, stay loose.

    It gains most where `tx` is or holds one of this library's optimizers, which then do their
    arithmetic on the buffers too. If `tx` itself is one and keeps bfloat16 state, two slots of each
    large leaf share one uint32 array, which a CPU updates faster. That has no derivative.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> state = jl.packed(jl.adam(0.1)).init([jnp.ones(4)] * 10)
    >>> [buffer.shape for buffer in state.mu.buffers.values()]
    [(40,)]
    """
    return as_optax(_Packing(canonicalize_transform("packed: tx", tx)))


def pack_like(template: optax.OptState, state: optax.OptState) -> optax.OptState:
    """Pack state from `packing_disabled` as `template` is, which may hold shapes alone."""

    def pack_node(template: PyTree, node: PyTree) -> PyTree:
        if slot_pairs := pairs.get_pairs(template):
            unpaired_template = jax.eval_shape(pairs.unpack_pairs, template)
            return pairs.pack_pairs(pack_like(unpaired_template, node), slot_pairs)
        return Layout.create(node, template.loose).pack(node) if is_packed(template) else node

    return jax.tree.map(
        pack_node, template, state, is_leaf=lambda node: is_packed(node) or pairs.has_pairs(node)
    )


@pytree_dataclass
class _Packing(FusingTransform):
    inner: MaybeStatic[Transform]

    def init(self, params: optax.Params) -> optax.OptState:
        weights, treedef = jax.tree.flatten(params)

        def pack_node(node: PyTree, min_small_count: int = 2) -> PyTree:
            if (subtrees := _flatten_like(treedef, node)) is None:
                return node
            flags = [
                is_small(weight) and not is_quantized(leaf) and is_small(leaf)
                for weight, subtree in zip(weights, subtrees, strict=True)
                for leaf in jax.tree.leaves(subtree, is_quantized)
            ]
            loose = {str(index) for index, flag in enumerate(flags) if not flag}
            return Layout.create(node, loose).pack(node) if sum(flags) >= min_small_count else node

        state = self.inner.unwrap().init(params)
        if packing_disabled.value:
            return state
        if self._can_pair(state):
            all_packed = type(state)(*(x if jnp.isscalar(x) else pack_node(x, 0) for x in state))
            if slot_pairs := list(pairs.select_pairs(all_packed)):
                return pairs.pack_pairs(all_packed, slot_pairs)
        return jax.tree.map(
            pack_node, state, is_leaf=lambda node: _flatten_like(treedef, node) is not None
        )

    def _can_pair(self, state: optax.OptState) -> bool:
        """Only a bare optimizer has pairs. Inside another transform, they would be copied."""
        inner = from_optax(self.inner.unwrap())
        is_elementwise = isinstance(inner, Optimizer) and inner.settings.rule.elementwise
        return is_elementwise and any(x.dtype == "bfloat16" for x in jax.tree.leaves(state))

    def update_with(
        self,
        options: UpdateOptions,
        gradients: optax.Updates,
        state: optax.OptState,
        params: optax.Params,
        /,
        **extra: PyTree,
    ) -> UpdateResult:
        optimizer = from_optax(self.inner.unwrap())
        if not (isinstance(optimizer, Optimizer) and isinstance(state, RuleState)):
            return _update_packed(self.inner, options, gradients, state, params, **extra)
        # One dispatch, even if the caller does not jit. Other transforms may not be traceable.
        inner = MaybeStatic.wrap(as_optax(optimizer.evaluate_schedules(state.count)))
        params = drop_non_arrays(params, gradients)
        return _update_packed_jitted(inner, options, gradients, state, params)


def _update_packed(
    inner: MaybeStatic[Transform],
    options: UpdateOptions,
    gradients: optax.Updates,
    state: optax.OptState,
    params: optax.Params,
    /,
    **extra: PyTree,
) -> UpdateResult:
    if slot_pairs := pairs.get_pairs(state):
        options = dataclasses.replace(options, has_paired_slots=True)
        state = pairs.unpack_pairs(state)
        updates, state = _update_packed(inner, options, gradients, state, params, **extra)
        return updates, pairs.pack_pairs(state, slot_pairs)
    treedef: TreeDef
    nodes, treedef = jax.tree.flatten(state, is_leaf=is_packed)
    if not any(map(is_packed, nodes)):
        return update_inner(inner.unwrap(), options, gradients, state, params, **extra)
    for weights in _get_possible_init_arguments(params, gradients):
        weights = upcast_tree(weights) if options.upcast else weights
        if layouts := _find_layouts(inner, nodes, treedef, weights):
            break
    else:
        raise ValueError(
            "`state` is not what this packed optimizer's `init` returns for these `params`. "
            "If you left `params` out, pass them. If it was saved in format 1, give it to "
            "jl.convert_state."
        )

    state = treedef.unflatten(
        layouts[i].unpack(node) if i in layouts else node for i, node in enumerate(nodes)
    )
    with packed_buffer_paths(max(layouts.values(), key=lambda x: len(x.groups)).get_buffer_paths()):
        updates, state = update_inner(inner.unwrap(), options, gradients, state, params, **extra)
    return updates, treedef.unflatten(
        layouts[i].pack(node) if i in layouts else node
        for i, node in enumerate(treedef.flatten_up_to(state))
    )


_update_packed_jitted = jax.jit(_update_packed, inline=True)


def _find_layouts(
    inner: MaybeStatic[Transform], nodes: Sequence[PyTree], treedef: TreeDef, params: optax.Params
) -> dict[int, Layout]:
    """The layout of each packed node of a state, or none if `init` would not produce them."""
    shapes = _flatten_like(treedef, _init_unpacked.eval_shape(inner, params))
    if shapes is None:
        return {}
    layouts = {i: Layout.create(shapes[i], x.loose) for i, x in enumerate(nodes) if is_packed(x)}
    return layouts if all(layout.matches(nodes[i]) for i, layout in layouts.items()) else {}


def _get_possible_init_arguments(params: optax.Params, gradients: PyTree) -> Iterator[PyTree]:
    """All the weights, or only those with a gradient, as after `equinox.filter`."""
    if params is None:
        yield gradients
        return
    yield drop_non_arrays(params, gradients)
    yield jax.tree.map(lambda g, p: None if g is None else p, gradients, params, is_leaf=is_none)


@jax.jit  # for its cache of traces
def _init_unpacked(inner: MaybeStatic[Transform], params: optax.Params) -> optax.OptState:
    return inner.unwrap().init(params)


def _flatten_like(treedef: TreeDef, node: PyTree) -> list[PyTree] | None:
    try:
        return treedef.flatten_up_to(unhoist_quantized(node))
    except ValueError:
        return None
