"""The memory format of a slot. A storage owns dtype and rounding, and depends on no rule."""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxopt_lessons.numerics import dtypes, quantization
from jaxopt_lessons.numerics.arithmetic import apply_straight_through, clamp
from jaxopt_lessons.numerics.blocks import get_grid_shape
from jaxopt_lessons.numerics.quantization import Coded
from jaxopt_lessons.numerics.rounding import round_stochastically
from jaxopt_lessons.pytree.buffers import Shape

type StoredSlot = jax.Array | Coded

_MIN_QUANTIZED_SIZE = 4096  # smaller leaves, such as biases and norms, save too little memory


class Storage[Stored](Protocol):
    """Converts between a slot in the compute dtype and its stored form."""

    @property
    def max_value(self) -> float:
        """The largest magnitude that can be stored."""

    @property
    def rounding_error(self) -> float:
        """The largest relative error that `write` adds to that of float32."""

    def initialize(self, value: jax.Array) -> Stored:
        """Store `value`, rounded to the nearest."""

    def read(self, stored: Stored, compute_dtype: DTypeLike) -> jax.Array:
        """The stored value in the precision of `compute_dtype`."""

    def write(self, value: jax.Array, random_bits: jax.Array | None) -> Stored:
        """Store `value`. Only a storage that rounds needs `random_bits`."""

    def read_written(self, stored: Stored, value: jax.Array, compute_dtype: DTypeLike) -> jax.Array:
        """`read`, for the result of `write(value)`, with the derivative of `value`."""


@dataclasses.dataclass(frozen=True)
class FloatStorage:
    """One array of floats. Below 32 bits, writing rounds stochastically."""

    dtype: np.dtype

    @property
    def max_value(self) -> float:
        return float(jnp.finfo(self.dtype).max)

    @property
    def rounding_error(self) -> float:
        return float(jnp.finfo(self.dtype).eps) if dtypes.is_low_precision(self.dtype) else 0.0

    def initialize(self, value: jax.Array) -> jax.Array:
        return self.saturate(value).astype(self.dtype)

    def read(self, stored: jax.Array, compute_dtype: DTypeLike) -> jax.Array:
        return dtypes.cast_to_precision(stored, compute_dtype)

    def write(self, value: jax.Array, random_bits: jax.Array | None) -> jax.Array:
        if random_bits is not None:
            value = round_stochastically(value, self.dtype, random_bits)
        return self.cast(value)

    def read_written(
        self, stored: jax.Array, value: jax.Array, compute_dtype: DTypeLike
    ) -> jax.Array:
        return self.read(stored, compute_dtype)

    def cast(self, rounded: jax.Array) -> jax.Array:
        """Convert a value that the dtype represents exactly."""
        return rounded.astype(self.dtype)

    def saturate(self, value: jax.Array) -> jax.Array:
        """Clamp `value` to the finite range of the dtype. NaN is preserved."""
        return clamp(value, min(self.max_value, float(jnp.finfo(value.dtype).max)))


@dataclasses.dataclass(frozen=True)
class QuantizedStorage:
    """8-bit codes. `write` needs the `scales` of the new value, from a separate pass."""

    dtype: np.dtype
    scales: jax.Array | None = None
    max_value = quantization.MAX_QUANTIZED_VALUE
    rounding_error = 0.0  # it has no bound that is small enough to be useful

    def initialize(self, value: jax.Array, grid_shape: Shape | None = None) -> Coded:
        grid_shape = grid_shape or get_grid_shape(value.shape)
        # The factor lets a power of two be the scale of its own block, so that dequantized values
        # are quantized exactly.
        (scales,) = quantization.compute_scales([value * (1 - 2**-23)], grid_shape, value * 0)
        return quantization.quantize_array(value, scales, self.dtype)

    def read(self, stored: Coded, compute_dtype: DTypeLike) -> jax.Array:
        return dtypes.cast_to_precision(quantization.decoded(stored), compute_dtype)

    def write(self, value: jax.Array, random_bits: jax.Array | None) -> Coded:
        assert self.scales is not None and random_bits is not None
        return quantization.quantize_array(value, self.scales, self.dtype, random_bits)

    def read_written(self, stored: Coded, value: jax.Array, compute_dtype: DTypeLike) -> jax.Array:
        surrogate = dtypes.cast_to_precision(value, compute_dtype)
        return apply_straight_through(self.read(stored, compute_dtype), surrogate)


def select_storage(value: jax.Array, state_dtype: str | None, *, squared: bool) -> Storage:
    """The storage for a slot with this initial value. Complex values have no low precision."""
    if state_dtype == "int8":
        if value.size >= _MIN_QUANTIZED_SIZE and not jnp.iscomplexobj(value):
            return QuantizedStorage(np.dtype("uint8" if squared else "int8"))
        state_dtype = None
    real_dtype = state_dtype or dtypes.get_compute_dtype(value.dtype)
    return FloatStorage(dtypes.get_dtype_with_precision(value.dtype, real_dtype))


def get_storage(stored: StoredSlot) -> Storage:
    """The storage of an existing slot. An update never changes the format of the state."""
    if isinstance(stored, Coded):
        return QuantizedStorage(np.dtype(stored.codes.dtype))
    return FloatStorage(np.dtype(stored.dtype))


@jax.jit
def quantize_like(value: jax.Array, template: Coded) -> Coded:
    """Round `value` to the nearest codes, with the blocks and the dtype of `template`."""
    return QuantizedStorage(template.codes.dtype).initialize(value, template.scales.shape)


def is_rounded(stored: StoredSlot) -> bool:
    """Whether writing this slot or parameter needs random bits."""
    return isinstance(stored, Coded) or dtypes.is_low_precision(stored.dtype)
