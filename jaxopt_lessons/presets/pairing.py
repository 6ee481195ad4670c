"""Which leaves hold each parameter of a framework's optimizer, and which are frozen."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxopt_lessons.presets.groups import only
from jaxopt_lessons.presets.mapping import NameMapping, Route, Shape, check_paired, routes, to_numpy
from jaxopt_lessons.pytree.dataclass import PyTree
from jaxopt_lessons.pytree.paths import format_names, get_named_leaves
from jaxopt_lessons.pytree.patterns import Patterns, normalize_patterns, select_names

_COPY_WEIGHTS = "use import_weights with the same mapping"


@dataclasses.dataclass
class Parameter:
    """One parameter of an optimizer. `shape` is what its state shows. Tied ones have more names."""

    key: Any
    names: list[str]
    weight: Any = None
    group: int = 0
    state: dict[str, Any] = dataclasses.field(default_factory=dict)
    shape: Shape | None = None
    frozen: bool = False
    route: Route = dataclasses.field(default_factory=lambda: Route(""))

    def __str__(self) -> str:
        shape = tuple(self.weight.shape)
        return f"the optimizer's parameter {self.key} (group {self.group}, shape {shape})"


class Pairing:
    """`params`, with the route of each source that they ask for, and the frozen leaves' names.

    `tensors` are the model's, if it is known. They may be more than the optimizer's and `params`.
    """

    def __init__(
        self, params: PyTree, mapping: NameMapping, frozen: Patterns, tensors: Mapping[str, Any]
    ) -> None:
        self.params, self.tensors, self.parameters = params, tensors, list[Parameter]()
        self.routes = routes(params, mapping, optional=tensors)
        self.frozen = select_names(
            normalize_patterns(frozen), get_named_leaves(params), required_by="frozen"
        )

    def moves(self, route: Route) -> bool:
        """Whether any of a route's leaves trains."""
        return not self.frozen.issuperset(route.leaves)

    def fits(self, name: str, parameter: Parameter) -> bool:
        """Whether a parameter's state could be for a name's tensor, or else for its leaves."""
        if parameter.shape is None or not (name in self.tensors or name in self.routes):
            return True
        if name in self.tensors:
            return parameter.shape == self.tensors[name].shape
        shapes = [np.shape(leaf) for leaf in self.routes[name].leaves.values()]
        if [*self.routes[name].layouts.values()] == [None]:
            return [parameter.shape] == shapes
        return math.prod(parameter.shape) == sum(map(math.prod, shapes))

    def pair(self, parameters: list[Parameter], remedy: str = _COPY_WEIGHTS) -> None:
        """Give each parameter its route. What the model has and the optimizer lacks is frozen."""
        self.parameters, left, unused = parameters, dict(self.routes), []
        for parameter in parameters:
            names = parameter.names or _names_by_value(parameter, left, remedy)
            taken = [left.pop(name) for name in names if name in left]
            if len(taken) > 1:
                raise ValueError(
                    f"torch ties {format_names(names)}, so they must be one leaf of params."
                )
            if taken:
                parameter.route = taken[0]
                _check_weight(parameter, remedy)
            if parameter.frozen:
                self.frozen.update(parameter.route.leaves)
            elif not taken:
                unused.append(names[0])
        self.frozen.update(*(left[source].leaves for source in left if source in self.tensors))
        lacking = list(filter(self.moves, left.values()))
        check_paired(lacking, unused, "list leaves that do not train in frozen")

    @property
    def trained(self) -> list[Parameter]:
        """The parameters that train."""
        return [parameter for parameter in self.parameters if self.moves(parameter.route)]

    @property
    def moving(self) -> PyTree:
        """`params` without the frozen leaves."""
        names = get_named_leaves(self.params).keys() - self.frozen
        return only(names, self.params) if self.frozen else self.params


def _check_weight(parameter: Parameter, remedy: str) -> None:
    """Refuse leaves that differ from the source's weight: their state would be wrong too."""
    if parameter.weight is not None:
        parameter.route.check_layouts(tuple(parameter.weight.shape))
        if (name := parameter.route.stranger(to_numpy(parameter.weight))) is not None:
            raise ValueError(
                f"{name!r} does not hold the values of {parameter.route.source!r}. Either mapping "
                f"gives it the wrong name or layout, or the weights are not copied yet: {remedy}."
            )


def _names_by_value(parameter: Parameter, found: Mapping[str, Route], remedy: str) -> list[str]:
    """torch keeps no names unless it was given some, but the leaves are copies of its tensors."""
    weight, names = to_numpy(parameter.weight), []
    for source, route in found.items():
        with contextlib.suppress(ValueError):  # the layout is for a tensor of another shape
            size = sum(map(np.size, route.leaves.values()))
            if size == weight.size and route.stranger(weight) is None:
                names.append(source)
    if len(names) > 1:
        raise ValueError(f"{format_names(names)} all equal {parameter}. Give model= to tell.")
    if not names and not parameter.frozen:
        raise ValueError(
            f"No leaf holds the values of {parameter}. Give model= to pair them by name. If the "
            f"weights are not copied yet, {remedy}."
        )
    return names


def check_numbers_in_order(names: Sequence[str], advice: str) -> None:
    """Refuse names in which layer 10 comes before layer 2, as after sorting."""
    by_stem: dict[str, list[str]] = {}
    for name in names:
        by_stem.setdefault(re.sub(r"\d+", "*", name), []).append(name)
    for alike in by_stem.values():
        numbers = [[*map(int, re.findall(r"\d+", name))] for name in alike]
        falls = [i for i in range(1, len(alike)) if numbers[i] < numbers[i - 1]]
        if falls and len(alike) > 2 and alike == sorted(alike):
            raise ValueError(
                f"names has {alike[falls[0] - 1]!r} before {alike[falls[0]]!r}, so it looks "
                f"sorted, as a safetensors file and JAX sort their keys. But {advice}"
            )
