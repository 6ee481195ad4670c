"""Weights from a torch model into a pytree, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxopt_lessons.presets.mapping import (
    NameMapping,
    Route,
    check_paired,
    imported,
    routes,
    to_numpy,
)
from jaxopt_lessons.pytree.dataclass import PyTree
from jaxopt_lessons.pytree.paths import format_names, normalize_path
from jaxopt_lessons.pytree.patterns import Patterns, normalize_patterns, select_names


def import_weights(
    model: Any, like: PyTree = None, mapping: NameMapping = None, *, unused: Patterns = ()
) -> PyTree:
    """Copy a torch model's weights into a tree with the structure, dtypes and sharding of `like`.

    Args:
        model: A module, whose buffers are there for leaves that want them, or a state dict.
        like: Arrays or `jax.ShapeDtypeStruct`s. By default, a dict with torch's names and
            order, in which tied weights have their first name only.
        mapping: Names and layouts; see `presets.mapping`. `presets.FLAX` has the usual ones.
        unused: torch's names for what is rightly left behind, such as "*.num_batches_tracked".
    """
    tensors = named_tensors(model)
    if like is None:
        first = (names[0] for names in aliases(without_buffers(model, tensors)).values())
        like = {name: to_numpy(tensors[name]) for name in first}
        arrays = import_weights(model, like, mapping, unused=unused)
        return {name: arrays[name] for name in like}  # JAX has sorted the keys
    return imported(like, _paired(model, tensors, like, mapping, unused), tensors)


def export_weights(
    model: Any, params: PyTree, mapping: NameMapping = None, *, unused: Patterns = ()
) -> None:
    """Overwrite a torch model's weights with a tree's. The inverse of `import_weights`."""
    import torch

    tensors = named_tensors(model)
    found = _paired(model, tensors, params, mapping, unused)

    def weight(source: str) -> np.ndarray:
        return found[source].gather(found[source].leaves, tensors[source].shape)

    for source, route in found.items():
        route.check_layouts(tuple(tensors[source].shape))
    for first, *twins in aliases({source: tensors[source] for source in found}).values():
        for twin in twins:
            if not np.array_equal(weight(first), weight(twin), equal_nan=True):
                raise ValueError(
                    f"torch ties {first!r} and {twin!r}, so it cannot hold the different values "
                    f"of {format_names(found[first].leaves | found[twin].leaves)}. "
                    "Make them one leaf."
                )
    for source in found:
        tensors[source].detach().copy_(torch.from_numpy(weight(source)))


def _paired(
    model: Any, tensors: Mapping[str, Any], tree: PyTree, mapping: NameMapping, unused: Patterns
) -> dict[str, Route]:
    found = routes(tree, mapping)
    taken = {identity(tensors[name]) for name in found if name in tensors}
    left = {name for name, x in without_buffers(model, tensors).items() if identity(x) not in taken}
    lacking = [route for name, route in found.items() if name not in tensors]
    check_paired(
        lacking, left - select_names(normalize_patterns(unused), left), "list torch's in unused"
    )
    for source, route in found.items():
        route.check_not_ambiguous(tuple(tensors[source].shape))
    return found


def without_buffers(model: Any, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
    """Those of a model's `named_tensors` that an optimizer could have."""
    return named_tensors(model.named_parameters()) if is_module(model) else tensors


def named_tensors(model: Any) -> dict[str, Any]:
    """The tensors of a module, a dict or `named_parameters()`. Tied ones have all their names."""
    if is_module(model):
        kinds = model.named_parameters, model.named_buffers
        model = [pair for named in kinds for pair in named(remove_duplicate=False)]
    pairs = list(model.items() if isinstance(model, Mapping) else () if model is None else model)
    if not all(isinstance(pair, tuple) and hasattr(pair[-1], "shape") for pair in pairs):
        raise TypeError("Expected a torch module, its named_parameters() or its state_dict().")
    return {normalize_path(name): tensor for name, tensor in pairs}


def is_module(model: Any) -> bool:
    """Whether a model is torch's module itself."""
    return hasattr(model, "named_parameters")


def aliases(tensors: Mapping[str, Any]) -> dict[Any, list[str]]:
    """All the names of each tensor, by its `identity`."""
    names: dict[Any, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(identity(tensor), []).append(name)
    return names


def identity(tensor: Any) -> Any:
    """What a parameter has in common with its tied names, and with its entry in a state dict."""
    if not hasattr(tensor, "data_ptr") or not tensor.data_ptr():  # empty, or on "meta"
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape
