"""Two bfloat16 arrays in one uint32 array."""

import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from jaxopt_lessons.numerics import bfloat16x2


@settings(max_examples=10)
@given(arrays.arrays("uint32", st.integers(1, 9)))
def test_pack_inverts_unpack(packed):
    unpacked = bfloat16x2.unpack_bfloat16x2(jnp.asarray(packed))
    is_number = ~np.isnan(np.stack(unpacked).astype("float32")).any(0)
    np.testing.assert_array_equal(
        bfloat16x2.pack_bfloat16x2(*unpacked)[is_number], packed[is_number]
    )
