"""Copying the arrays of one field of a saved state into a new state, by their paths."""

from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import KeyPath

from jaxopt_lessons.numerics.dtypes import get_upcast_dtype
from jaxopt_lessons.numerics.quantization import (
    Coded,
    decoded,
    hoist_quantized,
    is_quantized,
    unhoist_quantized,
)
from jaxopt_lessons.numerics.storage import StoredSlot, quantize_like
from jaxopt_lessons.pytree.dataclass import PyTree, get_fields
from jaxopt_lessons.pytree.paths import PathKeys, format_names, get_path_keys
from jaxopt_lessons.transforms.layout import Layout, Packed

type ArraysByPath = dict[PathKeys, PyTree]


def flatten_by_path(tree: PyTree) -> ArraysByPath:
    """The leaves of `tree`, under paths that serialization does not change."""
    entries = jax.tree.leaves_with_path(tree, is_leaf=_is_saved_quantized)
    return {
        get_path_keys(path): Coded(*jax.tree.leaves(x)) if _is_saved_quantized(x) else x
        for path, x in entries
    }


def _is_saved_quantized(node: object) -> bool:
    """A `Coded` may be restored as a dict. Its dtype distinguishes it from weights so named."""
    if isinstance(node, Mapping) and node.keys() == set(Coded._fields):
        return [jnp.result_type(x) for x in jax.tree.leaves(node["scales"])] == [np.uint8]
    return is_quantized(node)


def read_field(old: PyTree, template: PyTree, location: str, params: optax.Params) -> ArraysByPath:
    """The arrays of an old field that corresponds to `template`, unpacked if they were packed."""
    arrays = flatten_by_path(old)
    is_packed = get_fields(old).keys() - {"loose"} == {"buffers"}
    if not is_packed or arrays.keys() == flatten_by_path(template).keys():
        return arrays
    packed = Packed(
        *({path[1]: x for path, x in arrays.items() if path[0] == name} for name in Packed._fields)
    )
    for layout in _get_possible_layouts(packed, template, params):
        if layout.matches(packed):
            return flatten_by_path(layout.unpack(packed))
    raise ValueError(f"{location} was packed for other names or shapes than those of `params`.")


def _get_possible_layouts(
    packed: Packed, template: PyTree, params: optax.Params
) -> Iterator[Layout]:
    """Leaves were grouped by dtype, and the old dtypes need not be those of `template`."""
    weights = flatten_by_path(params)
    floats = [x.dtype for x in packed.buffers.values() if jnp.issubdtype(x.dtype, jnp.floating)]

    def get_possible_dtypes(path: KeyPath, leaf: jax.Array) -> list[np.dtype]:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return 3 * [leaf.dtype]
        param_dtype = jnp.result_type(weights.get(get_path_keys(path), leaf))
        return [floats[0] if floats else param_dtype, get_upcast_dtype(param_dtype), param_dtype]

    entries, treedef = jax.tree.flatten_with_path(unhoist_quantized(template), is_leaf=is_quantized)
    for dtypes in zip(*(get_possible_dtypes(*entry) for entry in entries), strict=True):
        shapes = map(jax.ShapeDtypeStruct, (leaf.shape for _, leaf in entries), dtypes)
        layout = Layout.create(jax.tree.unflatten(treedef, shapes), packed.loose)
        yield from (layout, layout.to_format_1())


def fill_template(template: PyTree, arrays: ArraysByPath, location: str) -> PyTree:
    """A tree with the structure, dtypes and shardings of `template`, and copies of `arrays`."""
    expected = flatten_by_path(template).keys()
    if expected != arrays.keys():
        unmatched = {
            "the old state": arrays.keys() - expected,
            "`tx`'s state": expected - arrays.keys(),
        }
        findings = (
            f"only {owner} has {format_names('.'.join(path) or 'one array' for path in paths)}"
            for owner, paths in unmatched.items()
            if paths
        )
        raise ValueError(f"{location} does not fit: {'; '.join(findings)}.")

    def copy_leaf(path: KeyPath, leaf: PyTree) -> StoredSlot:
        array, name = arrays[get_path_keys(path)], ".".join((location, *get_path_keys(path)))
        if not is_quantized(leaf):
            return _copy_like(dequantize_slot(array), leaf, name)
        if not is_quantized(array):
            floats = _copy_like(array, jnp.empty_like(leaf.codes, leaf.dtype), name)
            array = quantize_like(floats, leaf)
        return jax.tree.map(lambda x, template: _copy_like(x, template, name), array, leaf)

    leaves = unhoist_quantized(template)
    return hoist_quantized(jax.tree.map_with_path(copy_leaf, leaves, is_leaf=is_quantized))


def dequantize_slot(stored: PyTree) -> jax.Array:
    """A slot as one array, whether or not it is quantized."""
    return jax.jit(decoded)(stored) if is_quantized(stored) else stored


def _copy_like(array: PyTree, template: PyTree, name: str) -> jax.Array:
    template = jnp.asarray(template)
    array = array if isinstance(array, jax.Array) else np.array(array)
    category = _get_dtype_category(template)
    if category is jax.dtypes.prng_key and array.dtype == np.uint32:
        array = jax.random.wrap_key_data(array, impl=jax.random.key_impl(template))
    if array.shape != template.shape:
        raise ValueError(f"{name} has shape {array.shape} in the old state, not {template.shape}.")
    if _get_dtype_category(array) is not category:
        raise TypeError(
            f"{name} is {array.dtype} in the old state, and cannot be {template.dtype}."
        )
    if category is jnp.floating:  # saturate at the range of the new dtype
        limit = min(float(jnp.finfo(x.dtype).max) for x in (array, template))
        array = array.clip(-limit, limit)
    if array.dtype != template.dtype:
        array = array.astype(template.dtype)
    sharding = template.sharding if getattr(template, "committed", False) else None
    return jax.device_put(array, sharding, may_alias=False)


def _get_dtype_category(array: jax.Array) -> type | None:
    categories = jax.dtypes.prng_key, jnp.complexfloating, jnp.floating
    return next((x for x in categories if jnp.issubdtype(array.dtype, x)), None)
