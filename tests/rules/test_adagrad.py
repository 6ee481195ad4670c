"""AdaGrad: the decay of its step size."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lessons as jl
from tests.rules.problems import record_trajectory
from tests.support import collect_updates


@pytest.mark.usefixtures("enable_x64")
def test_steps_decay_as_the_inverse_square_root():
    path = record_trajectory(jl.adagrad(1.0, 0.0, 0.0), jnp.sum, 0.0, 100)[1]
    np.testing.assert_allclose(-np.diff(path), np.arange(1, 101) ** -0.5)


@pytest.mark.contract
def test_the_accumulator_keeps_growing_with_bfloat16_weights():
    tx = jl.adagrad(1.0, stochastic_rounding=False)
    updates = collect_updates(tx, jnp.ones((5000, 1), "bfloat16"))
    assert float(updates[-1, 0]) == pytest.approx(-(5000.1**-0.5), rel=2**-8)
