"""Initialization of the optimizer state, and its step count."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lessons as jl
from tests.support import flatten_to_float64, generate_tree, run_steps

pytestmark = pytest.mark.contract


def test_the_count_saturates():
    tx, params = jl.adam(0.1), generate_tree(0)
    state = tx.init(params)._replace(count=jnp.int32(2**31 - 2))
    params, state = run_steps(tx, params, generate_tree(1, steps=3), state)
    assert state.count == 2**31 - 1
    assert np.isfinite(flatten_to_float64(params)).all()


def test_init_accepts_shape_dtype_structs():
    state = jl.adagrad(0.1).init(jax.ShapeDtypeStruct((2,), "bfloat16"))
    np.testing.assert_array_equal(state.sum_of_squares, np.full(2, 0.1, "float32"), strict=True)
