"""Blockwise 8-bit quantization: a code for each element, and a power of two for each block.

A code is a small float relative to the scale of its block. The binades just below the scale have
16 codes each. Lower binades have fewer, which extends the range. Within a binade both the codes
and the bit patterns of float32 are evenly spaced, so integer arithmetic converts between them, and
adding noise to the bit pattern rounds without bias.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxopt_lessons.numerics.blocks import broadcast_blocks, compute_block_maxima, split_blocks
from jaxopt_lessons.pytree.buffers import Shape
from jaxopt_lessons.pytree.dataclass import PyTree
from jaxopt_lessons.pytree.variables import get_variable_value, is_variable

MAX_QUANTIZED_VALUE = 2.0**127

_MANTISSA_BITS = 23
_DROPPED_BITS = _MANTISSA_BITS - 4  # where a binade has 16 codes
_EXPONENT_OF_ONE, _EXPONENT_OF_NAN = 127, 255
_INFINITY = _EXPONENT_OF_NAN << 8  # as leading bits
_MAGNITUDE_MASK, _SIGN_MASK = np.int32(2**31 - 1), np.int32(-(2**31))


class Coded(NamedTuple):
    """A quantized array. `codes` has its shape, and `scales` has one exponent for each block."""

    codes: jax.Array
    scales: jax.Array

    @property
    def shape(self) -> Shape:
        return self.codes.shape

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the dequantized array."""
        return np.dtype("float32")


def is_quantized(node: object) -> TypeGuard[Coded]:
    """An `is_leaf` predicate for `Coded`."""
    return isinstance(node, Coded)


def hoist_quantized(tree: PyTree) -> PyTree:
    """Turn each NNX variable of a `Coded` into a `Coded` of two variables, which NNX can update."""
    if not any(map(is_quantized, jax.tree.leaves(tree, is_quantized))):
        return tree

    def hoist_node(node: PyTree) -> PyTree:
        if not (is_variable(node) and is_quantized(value := get_variable_value(node))):
            return node
        return jax.tree.map(lambda x: jax.tree.map(lambda _: x, node, is_leaf=is_quantized), value)

    return jax.tree.map(hoist_node, tree, is_leaf=is_variable)


def unhoist_quantized(tree: PyTree) -> PyTree:
    """The inverse of `hoist_quantized`, after which each `Coded` has the path of its parameter."""
    if not any(map(is_quantized, jax.tree.leaves(tree, is_quantized))):
        return tree
    return jax.tree.map(
        lambda x: jax.tree.map(Coded, *x) if is_quantized(x) else x, tree, is_leaf=is_quantized
    )


@dataclasses.dataclass(frozen=True)
class _QuantizationFormat:
    max_code: int  # represents the scale itself
    fine_binades: int
    coarse_shift: int  # below the fine binades, codes are 2**coarse_shift times as far apart

    @property
    def min_fine_code(self) -> int:
        return self.max_code - 16 * self.fine_binades

    def get_min_fine_bits(self, scale_exponent: jax.Array | int) -> jax.Array | int:
        """The float32 bit pattern that `min_fine_code` represents."""
        return (scale_exponent - self.fine_binades) << _MANTISSA_BITS

    @property
    def min_nonzero_bits(self) -> jax.Array | int:
        """The float32 bit pattern that code 1 represents, for a scale of 1."""
        offset = (1 - self.min_fine_code) << _DROPPED_BITS << self.coarse_shift
        return self.get_min_fine_bits(_EXPONENT_OF_ONE) + offset


# Signed codes reach down to 2**-28 of the scale. Squares need no sign, and reach 2**-45.
_FORMATS = {"int8": _QuantizationFormat(127, 5, 3), "uint8": _QuantizationFormat(255, 6, 2)}


def decoded(coded: Coded) -> jax.Array:
    """Dequantize to float32. Values below the smallest normal float32 are 0 on every device."""
    layout, codes = _FORMATS[coded.codes.dtype.name], coded.codes.astype(jnp.int32)
    offset = ((codes & layout.max_code) - layout.min_fine_code) << _DROPPED_BITS
    bits = jnp.minimum(offset, offset << layout.coarse_shift)
    bits = bits + layout.get_min_fine_bits(_EXPONENT_OF_ONE)
    exponents = coded.scales.astype(jnp.int32)
    # One comparison finds code 0 and the subnormal products. In a block with a tiny scale, zeros
    # are stored as 2**-127, which a GPU would not flush.
    min_normal_bits = (_EXPONENT_OF_ONE + 1 - exponents) << _MANTISSA_BITS
    min_bits = jnp.maximum(min_normal_bits, layout.min_nonzero_bits)
    bits = jnp.where(bits < broadcast_blocks(min_bits, coded.shape), 0, bits) | (codes & _SIGN_MASK)
    is_nan = (exponents + 1) >> 8  # the bit pattern of ∞, plus 1, is a NaN
    scales = ((exponents << _MANTISSA_BITS) + is_nan).view(jnp.float32)
    return bits.view(jnp.float32) * broadcast_blocks(scales, coded.shape)


def quantize_array(
    x: jax.Array, scales: jax.Array, dtype: DTypeLike, random_bits: ArrayLike = 2**31
) -> Coded:
    """Round to codes of `dtype`: stochastically, or without `random_bits` to the nearest."""
    layout, bits = _FORMATS[np.dtype(dtype).name], _get_bits(x)
    magnitude = bits & _MAGNITUDE_MASK
    min_fine_bits = jnp.asarray(layout.get_min_fine_bits(scales.astype(jnp.int32)))
    offset = magnitude - broadcast_blocks(min_fine_bits, x.shape)
    noise = (jnp.uint32(random_bits) >> (32 - _DROPPED_BITS)).astype(jnp.int32)
    if dtype == np.uint8:
        noise += _compute_rsqrt_bias(noise) >> jnp.where(offset < 0, 0, layout.coarse_shift)
    offset = jnp.maximum(offset, offset >> layout.coarse_shift) + noise
    magnitude_code = jnp.clip((offset >> _DROPPED_BITS) + layout.min_fine_code, 0, layout.max_code)
    if dtype == np.int8:
        return Coded(magnitude_code.astype(dtype) | ((bits >> 24) & -128).astype(dtype), scales)
    # A nonzero square never becomes 0, since steps are divided by its root.
    return Coded(jnp.maximum(magnitude_code.astype(dtype), (magnitude != 0).astype(dtype)), scales)


def _compute_rsqrt_bias(noise: jax.Array) -> jax.Array:
    """u(1 − u) / 8 for noise u, which biases rounding upwards where a binade has four codes.

    Steps follow 1/√v, which is convex, so rounding that is unbiased in v makes them too long: by
    half after a long decay. With this term it is unbiased in 1/√v, and exact values do not change.
    """
    u = noise >> (_DROPPED_BITS - 15)
    return (u * (2**15 - u)) >> (30 - _DROPPED_BITS + 3)


def compute_scales(
    arrays: Sequence[jax.Array], grid_shape: Shape, nonfinite_source: jax.Array
) -> list[jax.Array]:
    """For each array and block, the exponent of the least power of two above its magnitudes.

    That scale seldom changes, and while it does not, a constant element is not rounded again. A
    block that holds a NaN, or where `nonfinite_source` is not finite, dequantizes to NaN.
    """
    leading_bits = [get_leading_bits(x) for x in (*arrays, nonfinite_source)]
    *maxima, source_maximum = compute_block_maxima(
        [split_blocks(x, grid_shape) for x in leading_bits]
    )
    return [compute_exponent(maximum, source_maximum >= _INFINITY) for maximum in maxima]


def get_leading_bits(x: jax.Array) -> jax.Array:
    """The 8 exponent bits, and the 8 leading mantissa bits, which distinguish NaN from ∞."""
    return (_get_bits(x) >> (_MANTISSA_BITS - 8)).astype(jnp.uint16)


def compute_exponent(leading_bits: jax.Array, is_nan: ArrayLike = False) -> jax.Array:
    """The scale of a block, from the leading bits of its largest magnitude."""
    exponent = jnp.minimum((leading_bits >> 8) + 1, _EXPONENT_OF_NAN - 1)
    is_nan = (leading_bits > _INFINITY) | is_nan
    return jnp.where(is_nan, _EXPONENT_OF_NAN, exponent).astype(jnp.uint8)


def _get_bits(x: jax.Array) -> jax.Array:
    return jax.lax.stop_gradient(x).astype(jnp.float32).view(jnp.int32)
