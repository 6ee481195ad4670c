"""AdaDelta: its step size, and complex gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lessons as jl
from tests.rules.problems import QUADRATIC, SIGMOID, count_steps_to_converge, record_trajectory
from tests.support import apply_step, collect_updates


@pytest.mark.usefixtures("enable_x64")
@pytest.mark.parametrize(
    ("problem", "lengths"), [(QUADRATIC, 2 * [0.0045]), (SIGMOID, [0.0035, 0.0039])]
)
def test_the_length_of_the_first_step(problem, lengths):
    path = record_trajectory(jl.adadelta(), *problem, 1)[1]
    np.testing.assert_allclose(np.abs(path[1] - path[0]), lengths, atol=5e-5)


@pytest.mark.usefixtures("enable_x64")
def test_eps_sets_the_initial_step_size():
    steps = [count_steps_to_converge(jl.adadelta(eps=eps)) for eps in (1e-8, 1e-6, 1e-4, 1e-2)]
    assert steps == [1902, 348, 210, 184]


@pytest.mark.contract
def test_adadelta_descends_without_a_learning_rate():
    tx, x = jl.adadelta(), jnp.ones(())
    end, _ = jax.lax.fori_loop(0, 200, lambda _, c: apply_step(tx, *c, 2 * c[0]), (x, tx.init(x)))
    assert 0 < end < 0.5


@pytest.mark.contract
def test_adadelta_steps_along_a_complex_gradient():
    update = collect_updates(jl.adadelta(1.0, rho=0.9), jnp.array([4j]))[0]
    assert update == pytest.approx(-0.003162j, abs=1e-6)
