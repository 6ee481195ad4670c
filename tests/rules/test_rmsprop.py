"""RMSProp: oscillation, overflow, and the centered variance."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lessons as jl
from tests.rules.problems import (
    NEVER,
    QUADRATIC,
    compute_sigmoid_loss,
    count_steps_to_converge,
    record_trajectory,
)
from tests.support import collect_updates


@pytest.mark.usefixtures("enable_x64")
def test_steps_to_converge_at_each_learning_rate():
    learning_rates = (0.001, 0.01, 0.03, 0.3, 1, 3, 10)
    assert [
        count_steps_to_converge(jl.rmsprop(learning_rate)) for learning_rate in learning_rates
    ] == [NEVER, 385, 129, *4 * [NEVER]]


@pytest.mark.usefixtures("enable_x64")
def test_convergence_is_chaotic_at_a_learning_rate_of_a_tenth():
    starts = -2 + 1e-7 * np.random.default_rng(0).normal(size=(41, 2))
    steps = [
        count_steps_to_converge(jl.rmsprop(0.1), (compute_sigmoid_loss, start)) for start in starts
    ]
    assert 100 <= np.median(steps) <= 160
    assert np.ptp(steps) > 30


@pytest.mark.usefixtures("enable_x64")
def test_the_oscillation_amplitude_is_half_the_learning_rate():
    losses, path = record_trajectory(jl.rmsprop(0.05), *QUADRATIC, 2000)
    assert count_steps_to_converge(jl.rmsprop(0.05), QUADRATIC, 1e-4) == NEVER
    np.testing.assert_allclose(losses[-10:], 0.0034, atol=5e-5)
    np.testing.assert_allclose(np.abs(path[-1]), 0.025, rtol=1e-2)
    np.testing.assert_allclose(path[-1], -path[-2], rtol=1e-2)


@pytest.mark.usefixtures("enable_x64")
def test_a_decaying_learning_rate_damps_the_oscillation():
    tx = jl.rmsprop(jl.schedules.inverse_time_decay(0.05, 0.01))
    assert record_trajectory(tx, *QUADRATIC, 2000)[0][-1] == pytest.approx(7.7e-6, abs=5e-8)


@pytest.mark.contract
@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
@pytest.mark.parametrize("eps_in_sqrt", [True, False])
def test_the_centered_variance_is_never_negative(state_dtype, eps_in_sqrt):
    tx = jl.rmsprop(0.01, centered=True, eps_in_sqrt=eps_in_sqrt, state_dtype=state_dtype)
    assert np.isfinite(collect_updates(tx, jnp.tile(jnp.linspace(0.1, 3, 100), (300, 1)))).all()


@pytest.mark.contract
def test_rmsprop_recovers_from_a_gradient_whose_square_overflows():
    updates = collect_updates(jl.rmsprop(0.1), jnp.ones(2000).at[0].set(1e20))
    np.testing.assert_allclose(updates[np.array([0, -1])], [-0.1 / 0.1**0.5, -0.1], rtol=1e-5)
