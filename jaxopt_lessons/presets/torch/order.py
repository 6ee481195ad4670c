"""Names for the parameters of a saved optimizer, which torch knows only by their places.

A wrong order gives one layer another's moments, and equal shapes hide that. So an order is taken
only if it was stated, or if no other fits.
"""

import collections
import itertools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from jaxopt_lessons.presets.pairing import Parameter, check_numbers_in_order
from jaxopt_lessons.presets.torch.weights import aliases, named_tensors
from jaxopt_lessons.pytree.paths import format_names
from jaxopt_lessons.pytree.patterns import normalize_patterns

Fits = Callable[[str, Parameter], bool]

_MOST_OPEN_READINGS = 20_000
_BY_GROUP = "Give names=[[...], [...]], with each group's names in the order in which it got them."
_FROM_MODEL = (
    "names must be in the order in which the optimizer got them. Give model= in its place."
)


def stated_order(
    names: Any, parameters: list[Parameter], groups: Sequence[Any], weights: Any, fits: Fits
) -> Sequence[str]:
    """Each parameter's name, from a list per group, those lists joined, or the model's order."""
    names = [names] if isinstance(names, str) else list(names)
    by_group = all(isinstance(entry, list | tuple) for entry in names)
    sizes = [len(group["params"]) for group in groups]
    flat = normalize_patterns(name for entry in names for name in (entry if by_group else [entry]))
    if (
        len({*flat}) != len(flat)
        or len(flat) != sum(sizes)
        or (by_group and [*map(len, names)] != sizes)
    ):
        raise ValueError(
            f"names must have one distinct name for each of the optimizer's {sum(sizes)} "
            f"parameters, in groups of {sizes}, got {format_names(flat)}."
        )
    if all(parameter.names for parameter in parameters):
        return flat
    for part in names if by_group else [flat]:
        check_numbers_in_order(part, _FROM_MODEL)
    tensors = named_tensors(weights)
    like_weights = not by_group and flat == tuple(filter(set(flat).__contains__, tensors))
    # A safetensors file loads as a plain dict, and a model's own state dict is an OrderedDict.
    if like_weights and type(weights) is dict and list(flat) == sorted(flat):
        _check_shapes_differ(flat, tensors)
    # The parameters that do not decay are strewn over a model, so its order is not the groups'.
    is_strewn = like_weights and len({bool(group.get("weight_decay")) for group in groups}) > 1
    if by_group or (all(map(fits, flat, parameters)) and not is_strewn):
        return flat
    return _only_order(flat, parameters, fits, _BY_GROUP) or flat


def _check_shapes_differ(names: Sequence[str], tensors: Mapping[str, Any]) -> None:
    stems = collections.defaultdict(set)
    for name in names:
        stems[tuple(tensors[name].shape)].add(re.sub(r"\d+", "*", name))
    if twins := next((each for each in stems.values() if len(each) > 1), None):
        raise ValueError(
            f"names and weights are in alphabetical order, as in a safetensors file, and "
            f"{format_names(twins)} have one shape, so they may be mixed up. {_FROM_MODEL}"
        )


def model_order(
    tensors: Mapping[str, Any],
    still: Collection[str],
    parameters: list[Parameter],
    *tests: Fits,
    advice: str = _BY_GROUP,
) -> list[str]:
    """Each parameter's name, if every group got its parameters in the model's order.

    `still` names those that the optimizer is unlikely to have. The first test that fits counts.
    """
    names = [tied[0] for tied in aliases(tensors).values()]
    trained = [name for name in names if getattr(tensors[name], "requires_grad", False)]
    likely = [name for name in trained or names if name not in still]
    candidates = likely if len(likely) >= len(parameters) else names
    for fits in tests:
        if (order := _only_order(candidates, parameters, fits, advice)) is not None:
            return order
    raise ValueError(f"The saved state does not fit the model's parameters in order. {advice}")


def _only_order(
    names: Sequence[str], parameters: list[Parameter], fits: Fits, advice: str
) -> list[str] | None:
    """Deal names out to the groups, each of which keeps their order. Some may be left over.

    Return each parameter's name, or None if no way fits. More than one way is an error.
    """
    groups = [list(group) for _, group in itertools.groupby(parameters, lambda p: p.group)]
    ways: list[tuple[tuple[str, ...], ...]] = [((),) * len(groups)]  # what each group has so far
    for index, name in enumerate(names):
        onward = collections.defaultdict(list)
        for way in ways:
            if index - sum(map(len, way)) < len(names) - len(parameters):
                onward[*map(len, way)].append(way)
            for g, (dealt, group) in enumerate(zip(way, groups, strict=True)):
                if len(dealt) < len(group) and fits(name, group[len(dealt)]):
                    longer = (*way[:g], (*dealt, name), *way[g + 1 :])
                    onward[*map(len, longer)].append(longer)
        if len(onward) > _MOST_OPEN_READINGS:
            raise ValueError(f"torch saved no names, and the shapes do not settle them. {advice}")
        # Ways that have come equally far go on alike, and two are enough to show a doubt.
        ways = [way for alike in onward.values() for way in alike[:2]]
    orders = [[*itertools.chain(*way)] for way in ways if sum(map(len, way)) == len(parameters)]
    if len(orders) > 1:
        parameter, *pair = next(x for x in zip(parameters, *orders, strict=True) if x[1] != x[2])
        raise ValueError(
            f"torch saved no names, and its parameter {parameter.key} (group {parameter.group}) "
            f"could be {pair[0]!r} or {pair[1]!r}. {advice}"
        )
    return next(iter(orders), None)
