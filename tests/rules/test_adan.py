"""Adan, against a float64 implementation of its paper."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_lessons as jl
from tests.support import assert_float64_result, collect_updates, generate_normal

pytestmark = pytest.mark.usefixtures("quick_compiles")

BETAS = st.floats(0.05, 0.99)


@given(BETAS, BETAS, BETAS, st.floats(1e-3, 1), st.sampled_from([1.0, 1e-5]))
def test_adan_follows_its_paper(b1, b2, b3, decay, scale):
    start, gradients = generate_normal(0, 5), scale * generate_normal(1, 30, 5)
    x, m, v, n, last = start, 0, 0, 0, gradients[0]
    for t, g in enumerate(gradients, 1):
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * (g - last)
        n, last = b3 * n + (1 - b3) * (g + b2 * (g - last)) ** 2, g
        lookahead = m / (1 - b1**t) + b2 * v / (1 - b2**t)
        x = (x - 0.1 * lookahead / (np.sqrt(n / (1 - b3**t)) + 1e-8)) / (1 + 0.1 * decay)
    assert_float64_result(jl.adan(0.1, b1, b2, b3, weight_decay=decay), gradients, start, x)


def test_small_gradients_give_full_size_steps():
    np.testing.assert_allclose(collect_updates(jl.adan(1.0), jnp.full(5, 1e-5)), -1, rtol=2e-3)
