"""AdEMAMix: its slow average in half precision."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lessons as jl
from tests.support import flatten_to_float64, repeat_gradient

pytestmark = [pytest.mark.contract, pytest.mark.usefixtures("quick_compiles")]


@pytest.mark.parametrize(
    "options", [{}, {"mu_dtype": "bfloat16"}, {"b3": optax.constant_schedule(0.9999)}]
)
def test_the_slow_average_accumulates_with_bfloat16_weights(options):
    _, state = repeat_gradient(
        jl.ademamix(1e-4, **options), *2 * [jnp.ones(256, "bfloat16")], 10_000
    )
    assert flatten_to_float64(state.m2).mean() == pytest.approx(1 - 0.9999**10_000, rel=0.02)
    np.testing.assert_allclose(state.nu, 1, rtol=1e-3)
