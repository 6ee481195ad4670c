"""The one way in which state moves between a framework and a preset.

A `Kind` says how the framework keeps each slot. A `Mover` carries plain arrays through the layouts
of the mapping, and `convert_state` takes them into and out of whatever storage the preset has.
"""

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jaxopt_lessons.engine import Transform
from jaxopt_lessons.engine.state import RuleState
from jaxopt_lessons.presets.adapters import as_pairs
from jaxopt_lessons.presets.mapping import Route, Shape, positions, to_numpy
from jaxopt_lessons.presets.pairing import Parameter
from jaxopt_lessons.presets.signatures import parameters_of
from jaxopt_lessons.pytree.dataclass import PyTree
from jaxopt_lessons.pytree.paths import format_names, get_named_leaves, map_with_names

Settings = Mapping[str, Any]
# "rearranging" is anything but splitting, and "transposing" swaps the last two axes.
Freedom = Literal["anything", "rearranging", "transposing", "transposing matrices", "nothing"]
_ON_WHOLE_WEIGHTS = "clipnorm", "caution"  # the options that measure each weight as a whole


@dataclasses.dataclass(frozen=True)
class Kept:
    """How a framework keeps one of a rule's slots."""

    key: str
    # Ours over theirs, given the settings and the names of the leaf's slots.
    factor: Callable[[Settings, Collection[str]], float] = lambda settings, fields: 1
    mean_along: int | None = None  # the weight's axis, −1 or −2, that the slot is a mean over
    keeps_axis: bool = False  # that axis is still there, with length 1
    shared: bool = False  # it is one number for all leaves
    block: int = 0  # its place in a framework that keeps one flat list


@dataclasses.dataclass
class Kind:
    """A framework's class of optimizer."""

    preset: Callable[..., Transform]
    slots: Mapping[str, Any]  # for each field of our state, a `Kept` or only its key
    freedom: Freedom = "anything"  # what a layout may do to a weight without changing its steps
    # Further keywords of the preset, which depend on the leaves' names or layouts.
    for_leaves: Callable[[Settings, Sequence[Parameter]], Settings] = lambda *given: {}
    # The fields that the framework lacks, because they follow from the count.
    implied: Callable[[Settings, int], Settings] = lambda settings, count: {}
    keeps_unused: bool = False  # the framework keeps every slot for every weight, needed or not

    def __post_init__(self) -> None:
        self.name = self.preset.__name__
        self.keywords = {parameter.name for parameter in parameters_of(self.preset)}
        self.slots = {name: Kept(x) if isinstance(x, str) else x for name, x in self.slots.items()}

    def shape_in(self, state: Mapping[str, Any]) -> Shape | None:
        """The shape of the weight that a parameter's state is for, if it has any slot to tell."""
        held = [x for x in self.slots.values() if x.key in state and not x.shared]
        shapes = {kept.mean_along: tuple(state[kept.key].shape) for kept in held}
        if None in shapes or len(shapes) < 2:
            return shapes.get(None)
        rows = shapes[-1][:-1] if held[0].keeps_axis else shapes[-1]
        return *rows, shapes[-2][-1]


def by_name(*kinds: Kind) -> dict[str, Kind]:
    """Kinds under the names of their classes."""
    return {kind.name: kind for kind in kinds}


def is_transposed(route: Route, shape: Shape, owner: str, freedom: Freedom = "transposing") -> bool:
    """Refuse a layout that would change the optimizer's steps. Say if it takes a transpose."""
    if freedom == "anything" or (freedom == "transposing matrices" and len(shape) != 2):
        return False
    if len(route.leaves) > 1:
        raise ValueError(
            f"{owner} works on {route.source!r} as a whole, so it cannot go on with that "
            f"split into {format_names(route.leaves)}. Keep it as one leaf."
        )
    ((name, part),) = route.spread(whole := positions(shape)).items()
    if freedom == "rearranging" or np.array_equal(part, whole):
        return False
    if freedom == "nothing" or len(shape) < 2 or not np.array_equal(part, whole.swapaxes(-1, -2)):
        raise ValueError(
            f"{owner} works along the last two axes of {route.source!r}, which the layout of "
            f"{name!r} moves. Keep that leaf in the source's layout."
        )
    return True


class Mover:
    """Moves the slots of one optimizer. `params` has all the leaves that it keeps state for."""

    def __init__(self, kind: Kind, settings: Settings, params: PyTree) -> None:
        self.kind, self.settings = kind, settings
        plain = jax.eval_shape(lambda: kind.preset(**settings).init(params))  # a slot is one array
        nodes = jax.tree.leaves(plain, is_leaf=lambda node: isinstance(node, RuleState))
        fresh: Any = next(node for node in nodes if isinstance(node, RuleState))
        self.holders = {field: set(get_named_leaves(x)) for field, x in fresh._asdict().items()}

    def slots(self, route: Route) -> dict[str, Kept]:
        """The slots that the preset keeps for a parameter."""
        names = {"", *route.leaves}  # a shared slot is a bare array, whose name is empty
        return {
            f: kept for f, kept in self.kind.slots.items() if names & self.holders.get(f, set())
        }

    def received(self, parameters: Sequence[Parameter], count: int, like: PyTree) -> dict[str, Any]:
        """The parameters' state, as a record that `convert_state` takes."""
        record = {"count": count, **self.kind.implied(self.settings, count)}
        arrays: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        for parameter in parameters:
            route, shape = parameter.route, self.kind.shape_in(parameter.state)
            if shape is not None and parameter.weight is None:  # or else pairing has checked them
                route.check_layouts(shape)
            for field, kept, factor in self._sources(route, shape):
                slot = to_numpy(parameter.state[kept.key])
                slot = slot if factor == 1 else factor * slot
                if kept.shared:
                    record[field] = np.float64(slot)
                elif kept.mean_along is None:
                    arrays[field] |= as_pairs(route.spread(slot))
                else:
                    slot = slot.squeeze(kept.mean_along) if kept.keeps_axis else slot
                    arrays[field] |= dict.fromkeys(route.leaves, slot)
        return record | {field: as_tree(parts, like) for field, parts in arrays.items()}

    def sent(self, state: Any, parameter: Parameter) -> Iterator[tuple[str, np.ndarray]]:
        """A parameter's slots for the framework, from plain arrays by field and by leaf."""
        route, shape = parameter.route, tuple(parameter.weight.shape)
        for field, kept, factor in self._sources(route, shape):
            names = [""] if kept.shared else route.leaves
            parts = {name: np.asarray(state[field][name]) for name in names}
            if kept.shared or kept.mean_along is not None:
                (slot,) = parts.values()
                slot = np.expand_dims(slot, kept.mean_along or 0) if kept.keeps_axis else slot
            else:
                if parameter.weight.is_complex():
                    parts = {name: pair[..., 0] + 1j * pair[..., 1] for name, pair in parts.items()}
                slot = route.gather(parts, shape)
            yield kept.key, slot / factor

    def _sources(self, route: Route, shape: Shape | None) -> Iterator[tuple[str, Kept, float]]:
        """Each of a parameter's fields, with the framework's slot for it and their ratio."""
        slots = self.slots(route)
        if shape is not None:
            for option in filter(self.settings.get, _ON_WHOLE_WEIGHTS):
                is_transposed(route, shape, option, "rearranging")
            if is_transposed(route, shape, self.kind.name, self.kind.freedom):
                means = {field: x for field, x in slots.items() if x.mean_along is not None}
                slots |= zip(means, reversed(means.values()), strict=True)  # rows for columns
        return ((field, kept, kept.factor(self.settings, slots)) for field, kept in slots.items())


def as_tree(arrays: Mapping[str, Any], like: PyTree) -> PyTree:
    """A tree that holds the arrays of its leaves' names, and None elsewhere."""
    return map_with_names(lambda name, leaf: arrays.get(name), like)
