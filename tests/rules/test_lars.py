"""LARS: the scale of its update."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_lessons as jl
from tests.support import compute_first_update, flatten_to_float64, generate_normal

pytestmark = [pytest.mark.contract, pytest.mark.usefixtures("quick_compiles")]


@pytest.mark.parametrize("shape", [(2, 3), (128, 128)])
@given(st.integers(-100, 120), st.integers(-100, 120))
def test_the_update_scales_with_the_weights_and_not_the_gradients(
    shape, weight_exponent, gradient_exponent
):
    params, grads = (generate_normal(seed, *shape).astype("float32") for seed in (0, 1))
    update = compute_first_update(
        jl.lars(100.0), params * 2.0**weight_exponent, grads * 2.0**gradient_exponent
    )
    expected = -0.1 * grads * np.linalg.norm(params) / np.linalg.norm(grads)
    np.testing.assert_allclose(
        flatten_to_float64(update) / 2.0**weight_exponent,
        flatten_to_float64(expected),
        rtol=1e-4,
        atol=1e-5,
    )
