import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_lessons as jl
from jaxopt_lessons import lab
from jaxopt_lessons.lab import problems


@pytest.mark.parametrize(
    "name", [name for name in problems.PROBLEMS if name not in ("breast_cancer", "matrix_valley")]
)
def test_marked_minima_are_zeros_of_the_loss(name):
    problem = problems.PROBLEMS[name]()
    at_start, *at_minima = jax.jit(jax.vmap(problem.score))(
        np.array([problem.start, *problem.minima])
    ).tolist()
    assert at_start > 0.1
    assert max(at_minima) < 1e-12


@given(st.floats(-3, 3), st.floats(-3, 3))
def test_rosenbrock_is_scipys(x, y):
    loss = jax.jit(problems.rosenbrock().loss)(np.array([x, y]))
    np.testing.assert_allclose(loss, scipy.optimize.rosen([x, y]), rtol=1e-4, atol=1e-4)


def test_a_quadratic_has_the_chosen_condition_number():
    problem = problems.quadratic(250, dimensions=5)
    hessian = jax.jit(jax.hessian(problem.score))(problem.start)
    assert np.linalg.cond(hessian) == pytest.approx(250, rel=1e-5)


@pytest.mark.parametrize("turned", [False, True])
def test_turning_the_matrix_valley_keeps_its_curvatures_and_mixes_its_axes(turned):
    problem = problems.matrix_valley(100, size=3, turned=turned)
    hessian = np.reshape(jax.jit(jax.hessian(problem.score))(problem.start), (9, 9))
    np.testing.assert_allclose(np.linalg.eigvalsh(hessian), np.repeat([0.01, 0.1, 1], 3), 1e-4)
    assert np.allclose(hessian, np.diag(np.diag(hessian))) != turned


def test_minibatches_reach_the_minimum_that_scipy_finds():
    problem = problems.breast_cancer()
    features, labels = (np.asarray(column, float) for column in problem.data)

    def loss(params):
        logits = features @ params[1:] + params[0]
        return np.mean(np.logaddexp(0, logits) - labels * logits) + 5e-4 * params[1:] @ params[1:]

    lowest = scipy.optimize.minimize(loss, np.zeros(31)).fun
    run = lab.run(jl.adam(jl.schedules.inverse_time_decay(0.1, 0.01)), problem, 2000)
    assert lowest == pytest.approx(0.0598, abs=1e-4)
    assert run.losses[0] == pytest.approx(np.log(2))
    assert run.losses[-1] == pytest.approx(lowest, rel=0.02)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"noise": -1.0}, "noise must be"),
        ({"start": {}}, "no parameters"),
        ({"start": [1.0, "relu"]}, "only arrays and numbers"),
        ({"batch_size": 3}, "batch_size must be a whole number from 1 to 2"),
        ({"batch_size": 1, "data": (np.ones(2), np.ones(3))}, "common first axis"),
        ({"loss": lambda params, data: params}, "one real scalar"),
        ({"loss": lambda params, data: (jnp.sum(params), 0)}, "one real scalar"),
    ],
)
def test_a_bad_problem_names_its_fault(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        lab.run(optax.sgd(0.1), problems.narrow_valley().replace(**changes), 3)
