"""Rprop, against a float64 implementation of its paper."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_lessons as jl
from tests.support import assert_float64_result, collect_updates, generate_normal

pytestmark = pytest.mark.usefixtures("quick_compiles")


@given(st.floats(0.1, 0.9), st.floats(1.05, 2), st.integers(0, 99))
def test_rprop_follows_its_paper(eta_minus, eta_plus, seed):
    start, gradients = generate_normal(0, 5), generate_normal(seed, 40, 5).round()
    x, size, last = start, 0.1, 0
    for g in gradients:
        size = np.clip(
            size * np.select([g * last > 0, g * last < 0], [eta_plus, eta_minus], 1), 0.01, 0.3
        )
        last = np.where(g * last < 0, 0, g)
        x = x - size * np.sign(last)
    assert_float64_result(jl.rprop(0.1, eta_minus, eta_plus, 0.01, 0.3), gradients, start, x)


def test_rprop_steps_without_delay_and_follows_a_schedule():
    tx = jl.rprop(lambda count: jnp.array([0.0, 0.5, 0.5, 0.0, 0.125])[count], eta_plus=2.0)
    assert collect_updates(tx, jnp.ones(5)).tolist() == [0, -0.5, -1, 0, -0.25]
    assert collect_updates(jl.rprop(0.5), jnp.array([1e-30, 1e-30])).tolist() == pytest.approx(
        [-0.5, -0.6]
    )
