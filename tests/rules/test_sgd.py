"""SGD: convergence, stability, and the options that optax lacks."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lessons as jl
from tests.rules.problems import NEVER, QUADRATIC, count_steps_to_converge, record_trajectory
from tests.support import run_steps


@pytest.mark.usefixtures("enable_x64")
def test_steps_to_converge_at_each_learning_rate():
    learning_rates = (0.001, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)
    assert [count_steps_to_converge(jl.sgd(learning_rate)) for learning_rate in learning_rates] == [
        *3 * [NEVER],
        1815,
        606,
        183,
        62,
        15,
    ]


@pytest.mark.usefixtures("enable_x64")
@pytest.mark.parametrize("momentum", [0.0, 0.5, 0.9])
def test_the_stability_limit_with_momentum(momentum):
    stability_limit = (2 + 2 * momentum) / 10  # the quadratic's larger curvature is 10
    below, above = (
        record_trajectory(jl.sgd(k * stability_limit, momentum), *QUADRATIC, 2000)[0][-1]
        for k in (0.99, 1.01)
    )
    assert below < 1e-10
    assert not above < 1e10


@pytest.mark.usefixtures("enable_x64")
def test_the_optimal_contraction_with_and_without_momentum():
    def measure_contraction(tx):
        distances = np.linalg.norm(record_trajectory(tx, *QUADRATIC, 400)[1], axis=1)
        return (distances[400] / distances[200]) ** (1 / 200)

    root = 10**0.5
    best = (root - 1) / (root + 1)
    assert measure_contraction(jl.sgd(2 / 11)) == pytest.approx(9 / 11)
    assert measure_contraction(jl.sgd(4 / (1 + root) ** 2, best**2)) == pytest.approx(
        best, rel=0.01
    )


@pytest.mark.usefixtures("enable_x64")
def test_lr_in_momentum_matters_only_under_a_schedule():
    def record_paths(learning_rate):
        return [
            record_trajectory(jl.sgd(learning_rate, 0.9, lr_in_momentum=x), *QUADRATIC, 50)[1]
            for x in (False, True)
        ]

    np.testing.assert_allclose(*record_paths(0.05), atol=1e-12)
    assert (
        np.abs(np.subtract(*record_paths(jl.schedules.inverse_time_decay(0.05, 0.5)))).max() > 0.1
    )


@pytest.mark.parametrize(("momentum", "distance"), [(0.5, 1 + 1.25 + 1.375), (0.0, 3)])
def test_dampening_skips_the_first_step_and_zero_momentum(momentum, distance):
    end, _ = run_steps(jl.sgd(1.0, momentum, dampening=0.25), jnp.zeros(()), jnp.ones(3))
    assert end == -distance
