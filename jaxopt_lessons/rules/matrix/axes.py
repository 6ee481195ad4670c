"""A leaf of any rank, seen as a stack of matrices."""

import dataclasses
import math
from typing import Self

import jax
import numpy as np

from jaxopt_lessons.pytree.buffers import Shape
from jaxopt_lessons.pytree.dataclass import PyTree


@dataclasses.dataclass(frozen=True)
class MatrixAxes:
    """The axes of a leaf that a layer's inputs and its outputs run along. The rest stack layers."""

    shape: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @classmethod
    def parse(cls, name: str, shape: Shape, reduction_axis: PyTree, output_axis: PyTree) -> Self:
        """Each argument is one axis or several, counted from either end."""
        inputs, outputs = (np.atleast_1d(x).tolist() for x in (reduction_axis, output_axis))
        axes = [axis % len(shape) for axis in inputs + outputs if -len(shape) <= axis < len(shape)]
        if not (inputs and outputs) or len(set(axes)) != len(inputs + outputs):
            raise ValueError(
                f"Parameter {name!r}: reduction_axis={reduction_axis} and "
                f"output_axis={output_axis} must be disjoint axes of shape {shape}."
            )
        return cls(shape, tuple(axes[: len(inputs)]), tuple(axes[len(inputs) :]))

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple(a for a in range(len(self.shape)) if a not in self.inputs + self.outputs)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of matrices, of their inputs and of their outputs."""
        groups = self.layers, self.inputs, self.outputs
        return tuple(math.prod(self.shape[axis] for axis in group) for group in groups)

    def as_matrices(self, leaf: jax.Array) -> jax.Array:
        """The leaf in the shape `sizes`."""
        return leaf.transpose(self.layers + self.inputs + self.outputs).reshape(self.sizes)

    def as_leaf(self, matrices: jax.Array) -> jax.Array:
        """The inverse of `as_matrices`."""
        order = self.layers + self.inputs + self.outputs
        return matrices.reshape([self.shape[a] for a in order]).transpose(np.argsort(order))

    def __str__(self) -> str:
        layers, inputs, outputs = self.sizes
        stack = f"{layers} layers of " if self.layers and layers > 1 else ""
        return f"{stack}{inputs} inputs × {outputs} outputs"
