"""The one mapping of names and layouts that carries weights and their state across.

A mapping takes a leaf's dotted path to the source's name, or to `(name, layout)`. A `*` in the
path stands for anything and is put back into the name; the longest path that fits wins, and a
leaf that none fits keeps its own name. A layout is a function that rearranges a NumPy array from
the source's layout to the leaf's. Several leaves may each take a part of one array.
"""

import dataclasses
import math
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lessons.pytree.dataclass import PyTree
from jaxopt_lessons.pytree.paths import (
    format_names,
    get_leaf_name,
    get_named_leaves,
    normalize_path,
)
from jaxopt_lessons.pytree.patterns import match_pattern, select_names

Layout = Callable[[np.ndarray], np.ndarray]
NameMapping = Mapping[str, str | tuple[str, Layout]] | None
Shape = tuple[int, ...]


def same(array: np.ndarray) -> np.ndarray:
    """The layout that changes nothing."""
    return array


def kernel(array: np.ndarray) -> np.ndarray:
    """torch's linear or convolution weight, (out, in, *window), as Flax's (*window, in, out)."""
    return np.moveaxis(array, (0, 1), (-1, -2))


FLAX: Mapping[str, str | tuple[str, Layout]] = types.MappingProxyType(
    {
        "*.kernel": ("*.weight", kernel),
        "*.embedding": ("*.weight", same),
        "*.scale": ("*.weight", same),
        "*.mean": "*.running_mean",
        "*.var": "*.running_var",
    }
)
"""From Flax's linear, convolution, embedding and norm layers to torch's, if named alike."""


@dataclasses.dataclass
class Route:
    """How one array of the source, and each slot of its state, is spread over leaves."""

    source: str
    layouts: dict[str, Layout | None] = dataclasses.field(default_factory=dict)
    leaves: dict[str, Any] = dataclasses.field(default_factory=dict)

    def spread(self, array: np.ndarray) -> dict[str, np.ndarray]:
        """Each leaf's part of the array."""
        parts = {}
        for name, layout in self.layouts.items():
            try:
                parts[name] = np.asarray((layout or same)(array))
            except (ValueError, IndexError, TypeError) as error:
                raise ValueError(
                    f"The layout for {name!r} fails on {self.source!r}, a NumPy array of shape "
                    f"{array.shape}: {error}"
                ) from error
        return parts

    def gather(self, parts: Mapping[str, Any], shape: Shape) -> np.ndarray:
        """The inverse of `spread`."""
        whole = np.empty(shape, np.result_type(*(_wide(parts[name]) for name in self.leaves)))
        for name, places in self.spread(positions(shape)).items():
            whole.reshape(-1)[places] = _wide(parts[name])
        return whole

    def check_layouts(self, shape: Shape) -> None:
        """Refuse layouts that do not give each entry of the source to exactly one leaf."""
        parts = self.spread(positions(shape))
        for name, part in parts.items():
            if part.shape != (wanted := np.shape(self.leaves[name])):
                raise ValueError(
                    f"{name!r} has shape {wanted}, but {self.source!r} arrives with shape "
                    f"{part.shape}. Give it a layout in mapping, such as presets.kernel."
                )
        if len(parts) == 1 and set(self.layouts.values()) <= {None, same, kernel}:
            return
        taken = np.sort(np.concatenate([part.ravel() for part in parts.values()]))
        if not np.array_equal(taken, np.arange(math.prod(shape))):
            raise ValueError(
                f"{format_names(parts)} must together take each entry of {self.source!r} once. "
                "A layout may only rearrange or slice, and tied weights must be one leaf."
            )

    def check_not_ambiguous(self, shape: Shape) -> None:
        """Refuse to guess whether a renamed square weight is transposed: its shape cannot tell."""
        fits_both = len(shape) > 1 and math.prod(shape) > 1 and (*shape[2:], *shape[1::-1]) == shape
        for name, layout in self.layouts.items():
            renamed = name.rpartition(".")[2] != self.source.rpartition(".")[2]
            if fits_both and renamed and layout is None:
                raise ValueError(
                    f"{self.source!r} has shape {shape}, which fits {name!r} whether transposed or "
                    "not. Give it presets.kernel or presets.same as its layout in mapping."
                )

    def stranger(self, weight: np.ndarray) -> str | None:
        """A leaf that does not hold its part of the source's weight, if there is one."""
        parts = self.spread(weight).items()
        return next((name for name, x in parts if not _is_copy(self.leaves[name], x)), None)


def positions(shape: Shape) -> np.ndarray:
    """An array that numbers its entries, to see where a layout moves each."""
    return np.arange(math.prod(shape)).reshape(shape)


def routes(tree: PyTree, mapping: NameMapping, optional: Collection[str] = ()) -> dict[str, Route]:
    """The route of each source name that a leaf asks for.

    Every entry of the mapping must serve a leaf, but for `FLAX`'s and those to `optional` sources.
    """
    leaves = get_named_leaves(tree)
    entries = {
        normalize_path(path): _entry(path, target) for path, target in (mapping or {}).items()
    }
    longest_first = sorted(entries, key=lambda path: ("*" in path, -len(path)))
    found: dict[str, Route] = {}
    unused = {
        normalize_path(path)
        for path, entry in (mapping or {}).items()
        if entry not in FLAX.values()
    }
    for name, leaf in leaves.items():
        if hasattr(leaf, "detach"):
            raise TypeError(f"The leaf {name!r} is a torch tensor. import_weights makes arrays.")
        source, layout = name, None
        for path in longest_first:
            if (stars := match_pattern(path, name)) is not None:
                source, layout = entries[path]
                for star in stars:
                    source = source.replace("*", star, 1)
                unused.discard(path)
                break
        source = source.removeprefix(".")
        route = found.setdefault(source, Route(source))
        route.layouts[name], route.leaves[name] = layout, leaf
    if unused := {path for path in unused if not select_names(entries[path][:1], optional)}:
        raise ValueError(
            f"mapping has {format_names(unused)}, used by none of {format_names(leaves)}."
        )
    return found


def _entry(path: str, target: Any) -> tuple[str, Layout | None]:
    match target:
        case str(name):
            return normalize_path(name), None
        case (str(name), layout) if callable(layout):
            return normalize_path(name), layout
    raise TypeError(f"mapping[{path!r}] must be a name or (name, function), got {target!r}.")


def check_paired(lacking: Collection[Route], unused: Collection[str], advice: str) -> None:
    """Refuse leaves that have no source, and sources that have no leaf."""
    sources, leaves = (
        format_names(route.source for route in lacking),
        format_names(leaves_of(lacking)),
    )
    missing = f"The source has no {sources}, for the leaves {leaves}. " if lacking else ""
    spare = f"No leaf takes the source's {format_names(unused)}. " if unused else ""
    if lacking or unused:
        raise ValueError(f"{missing}{spare}Pair them in mapping, or {advice}.")


def leaves_of(found: Iterable[Route]) -> set[str]:
    """The names of the leaves that some routes lead to."""
    return {name for route in found for name in route.leaves}


def imported(like: PyTree, found: Mapping[str, Route], weights: Mapping[str, Any]) -> PyTree:
    """A tree like `like` that holds the source's weights. Leaves that are not arrays stay."""
    arrays: dict[str, jax.Array] = {}
    for source, route in found.items():
        route.check_layouts(tuple(weights[source].shape))
        parts = route.spread(to_numpy(weights[source]))
        arrays |= {name: _placed(parts[name], leaf) for name, leaf in route.leaves.items()}
    return jax.tree.map_with_path(lambda path, leaf: arrays.get(get_leaf_name(path), leaf), like)


def _placed(array: Any, like: Any) -> jax.Array:
    """A copy of an array, with the dtype and sharding of `like`."""
    dtype = jax.dtypes.canonicalize_dtype(getattr(like, "dtype", type(like)))
    if np.iscomplexobj(array) and not jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(
            f"A complex array of shape {np.shape(array)} cannot go into a {dtype} leaf."
        )
    # JAX may keep the buffer that it is handed, so it gets one of its own.
    copy = np.array(array, dtype=dtype, order="C")
    sharding = getattr(like, "sharding", None)
    return jax.device_put(copy, sharding if getattr(like, "committed", True) else None)


def to_numpy(tensor: Any) -> np.ndarray:
    """A tensor from any device as a NumPy array, which may share its memory."""
    if not hasattr(tensor, "detach"):
        return np.asarray(tensor.numpy() if hasattr(tensor, "assign") else tensor)  # as in Keras
    tensor = tensor.detach().to_dense()  # SGD's momentum is sparse if the gradients are
    if str(tensor.dtype) == "torch.bfloat16":
        return tensor.float().numpy(force=True).astype(jnp.bfloat16)
    return tensor.numpy(force=True)


def _wide(array: Any) -> np.ndarray:
    """An array in NumPy, with half precision widened to float32."""
    array = np.asarray(array)
    return array.astype(np.float32) if array.dtype.itemsize < 4 else array


def _is_copy(leaf: Any, source: np.ndarray) -> bool:
    """Whether a leaf holds the source's values, up to the rounding of either dtype."""
    leaf = np.asarray(leaf)
    if leaf.shape != source.shape:
        return False
    floats = [x.dtype for x in (leaf, source) if jnp.issubdtype(x.dtype, jnp.inexact)]
    tolerance = max([1e-5, *(float(jnp.finfo(dtype).eps) for dtype in floats)])
    # The first few entries rule out most strangers without reading a large array.
    return all(
        np.allclose(ours, theirs, tolerance, tolerance * np.abs(theirs).max(initial=0), True)
        for ours, theirs in (map(_wide, (leaf.flat[:n], source.flat[:n])) for n in (64, None))
    )
