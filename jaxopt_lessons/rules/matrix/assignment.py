"""Which leaves are updated as matrices, and along which axes, from the user's options."""

import dataclasses
from collections.abc import Callable, Collection, Mapping

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath
from optax.contrib import MuonDimensionNumbers

from jaxopt_lessons.pytree.dataclass import ConstantTree, PyTree, is_tree_function
from jaxopt_lessons.pytree.paths import get_leaf_name
from jaxopt_lessons.pytree.patterns import PerLeafOption
from jaxopt_lessons.pytree.variables import unwrap_variables
from jaxopt_lessons.rules.layerwise import LayerAxis, get_layer_axis
from jaxopt_lessons.rules.matrix import roles
from jaxopt_lessons.rules.matrix.axes import MatrixAxes

type Choice = str | MuonDimensionNumbers | None
type Assign = Choice | Mapping[str, Choice] | Callable[[str, jax.ShapeDtypeStruct], Choice]


@dataclasses.dataclass(frozen=True)
class Assignment:
    """Decides for each leaf between an optimizer for matrices, named `owner`, and AdamW."""

    owner: str
    assign: PerLeafOption[Choice]
    layer_axis: PerLeafOption[int]
    dimension_numbers: Callable[[PyTree], PyTree] | None = None

    @classmethod
    def parse(
        cls, owner: str, assign: Assign, layer_axis: LayerAxis, numbers: PyTree = None
    ) -> "Assignment":
        """`numbers` is optax's form: a tree of axes or of None for AdamW, or a function."""
        if numbers is not None and assign is not None:
            raise TypeError(f"{owner}: give assign or muon_weight_dimension_numbers, not both.")
        if isinstance(assign, Mapping):
            assign = {pattern: _make_hashable(choice) for pattern, choice in assign.items()}
        if numbers is not None and not is_tree_function(numbers):
            leaves, treedef = jax.tree.flatten(numbers, is_leaf=_is_choice)
            numbers = ConstantTree(tuple(map(_make_hashable, leaves)), treedef)
        return cls(
            owner,
            PerLeafOption.parse(f"{owner}: assign", _make_hashable(assign)),
            PerLeafOption.parse(f"{owner}: layer_axis", layer_axis),
            numbers,
        )

    def for_tree(self, params: PyTree) -> "Assignment":
        """The same, with optax's tree of axes turned into a choice for each name."""
        if self.dimension_numbers is None:
            return self
        tree, params = map(unwrap_variables, (self.dimension_numbers(params), params))
        choices = {}

        def record_choices(path: KeyPath, numbers: PyTree, subtree: PyTree) -> None:
            for rest, _ in jax.tree.leaves_with_path(subtree):
                choices[get_leaf_name(path + rest)] = (
                    "adamw" if numbers is None else _make_hashable(numbers)
                )

        jax.tree.map_with_path(record_choices, tree, params, is_leaf=_is_choice)
        label = f"{self.owner}: muon_weight_dimension_numbers"
        return Assignment(self.owner, PerLeafOption.parse(label, choices), self.layer_axis)

    def check(self, names: Collection[str]) -> None:
        """Raise an error for a pattern that matches no leaf."""
        self.assign.check_patterns(names)
        self.layer_axis.check_patterns(names)

    def get_axes(
        self, name: str, leaf: jax.ShapeDtypeStruct, *, hidden_only: bool
    ) -> MatrixAxes | None:
        """The leaf's matrices, or None if it is for AdamW."""
        choice = self.assign.get_value(name, leaf)
        if isinstance(choice, MuonDimensionNumbers):
            axes = MatrixAxes.parse(name, leaf.shape, *choice)
        elif choice in ("adamw", "adam"):
            return None
        elif choice in (self.owner, None):
            layer_axis = get_layer_axis(self.layer_axis, name, leaf)
            shape = roles.get_layer_shape(leaf.shape, layer_axis)
            is_outer = hidden_only and (roles.is_embedding(name) or roles.is_head(name))
            if choice is None and (roles.is_vector(name, shape) or is_outer):
                return None
            if len(shape) < 2:
                raise ValueError(f"{self.owner} takes matrices, but {name!r} has shape {shape}.")
            axes = roles.infer_matrix_axes(name, leaf.shape, layer_axis)
        else:
            raise ValueError(
                f"{self.assign.label} gives {choice!r} for {name!r}. It takes {self.owner!r}, "
                "'adamw', an optax.contrib.MuonDimensionNumbers, or None to decide by the name."
            )
        if jnp.issubdtype(leaf.dtype, jnp.complexfloating):
            raise TypeError(
                f"{self.owner} takes real matrices, but {name!r} is {leaf.dtype}. Give "
                f"assign={{{name or '*'!r}: 'adamw'}}."
            )
        return axes


def _is_choice(node: object) -> bool:
    return node is None or isinstance(node, MuonDimensionNumbers)


def _make_hashable(choice: PyTree) -> PyTree:
    if not isinstance(choice, MuonDimensionNumbers):
        return choice
    return MuonDimensionNumbers(*(x if isinstance(x, int) else tuple(x) for x in choice))
