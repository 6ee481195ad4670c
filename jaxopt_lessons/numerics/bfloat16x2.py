"""Two bfloat16 arrays in one array of uint32."""

from collections.abc import Mapping
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxopt_lessons.numerics.arithmetic import Arrays
from jaxopt_lessons.numerics.storage import FloatStorage, StoredSlot

_MIN_PAIRED_SIZE = 2**15  # smaller leaves stay in a CPU's cache between passes


def select_paired_slots(slots: Mapping[str, StoredSlot]) -> list[str]:
    """The names of the two slots of a leaf that `packed` stores in one array, or none."""
    names = [
        name
        for name, slot in slots.items()
        if slot.dtype == jnp.bfloat16 and np.prod(slot.shape) >= _MIN_PAIRED_SIZE
    ]
    return sorted(names)[:2] if len(names) > 1 else []


def pack_bfloat16x2(high: jax.Array, low: jax.Array) -> jax.Array:
    """`high` in the upper 16 bits, and `low` in the lower."""
    high, low = (_reject_derivative(x).view(np.uint16).astype(np.uint32) for x in (high, low))
    return high << 16 | low


def unpack_bfloat16x2(packed: jax.Array) -> list[jax.Array]:
    """The inverse of `pack_bfloat16x2`."""
    return [(packed >> shift).astype(np.uint16).view(jnp.bfloat16) for shift in (16, 0)]


class TruncatingStorage(FloatStorage):
    """bfloat16 for a slot that will be packed. Truncating a rounded value is a cheaper cast."""

    def cast(self, rounded: jax.Array) -> jax.Array:
        return unpack_bfloat16x2(_reject_derivative(rounded).view(np.uint32))[0]


@jax.custom_jvp
def _reject_derivative(x: jax.Array) -> jax.Array:
    return x


@_reject_derivative.defjvp
def _reject_derivative_jvp(primals: Arrays, tangents: Arrays) -> NoReturn:
    raise TypeError(
        "`packed` stores the bfloat16 state of large leaves in integers, which have no "
        "derivative. To differentiate through this optimizer, leave `packed` out."
    )
