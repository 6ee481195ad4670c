import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_lessons as jl
from jaxopt_lessons import lab

VALLEY = lab.problems.narrow_valley()


@given(rate=st.floats(1e-3, 0.19), condition=st.floats(1, 10))
def test_descent_follows_its_closed_form(rate, condition):
    run = lab.run(jl.sgd(rate), lab.problems.quadratic(condition), 20)
    curvatures = np.array([1, condition])
    path = [-4, 1] * (1 - rate * curvatures) ** np.arange(21)[:, None]
    steps = np.diff(path, axis=0)
    close = {"rtol": 1e-4, "atol": 1e-6}
    np.testing.assert_allclose(run.path, path, **close)
    np.testing.assert_allclose(run.params, path[-1], **close)
    np.testing.assert_allclose(run.updates, steps, **close)
    np.testing.assert_allclose(run.step_lengths, np.hypot(*steps.T), **close)
    np.testing.assert_allclose(run.losses, path**2 @ curvatures / 2, **close)


def test_new_numbers_compile_nothing(compilations):
    lab.run(jl.adam(0.1), lab.problems.quadratic(10).replace(noise=0.0), 7)
    assert compilations
    compilations.clear()
    lab.run(jl.adam(0.2, b1=0.5), lab.problems.quadratic(30).replace(noise=0.1), 7, seed=3)
    assert not compilations


@pytest.mark.parametrize(
    "tx",
    [optax.lbfgs(), optax.polyak_sgd(), optax.MultiSteps(optax.sgd(0.1), 2)],
    ids=["line search", "needs the loss", "not a tuple"],
)
def test_unusual_transforms_run(tx):
    with jax.numpy_dtype_promotion("standard"):  # optax's own code mixes integers and floats.
        assert lab.run(tx, VALLEY, 200, state=True).losses[-1] < 1e-4


def test_any_pytree_and_the_state_after_each_step():
    def loss(params):
        return (params["a"] - 3) ** 2 + jnp.sum(jnp.abs(params["b"][0] - 1j) ** 2)

    problem = lab.Problem(loss, {"a": 0, "b": [np.ones((2, 3), complex), None]})
    run = lab.run(optax.sgd(0.25, momentum=0.1), problem, 30, state=True)
    assert run.params["a"] == pytest.approx(3)
    np.testing.assert_allclose(run.params["b"][0], 1j, atol=1e-5)
    assert optax.tree.get(run.states, "trace")["a"][:2] == pytest.approx([-6, -3.6])


def test_a_large_path_is_kept_only_when_asked():
    problem = lab.problems.quadratic(10, dimensions=100_000)
    assert lab.run(jl.sgd(0.1), problem, 3).path is None
    with pytest.raises(ValueError, match=r"745\.1 GiB"):
        lab.run(jl.sgd(0.1), problem, 10**6, path=True)


def test_noise_is_seeded_and_as_large_as_asked():
    flat = lab.Problem(lambda x: 0 * x, 0.0, noise=2.0)
    first, again, other = (lab.run(jl.sgd(1.0), flat, 4000, seed=s).updates for s in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert abs(np.corrcoef(first, other)[0, 1]) < 0.05
    assert first.std() == pytest.approx(2, rel=0.05)


@given(
    st.lists(st.sampled_from([0.0, 1.0, 2.0, math.nan]), min_size=1, max_size=9), st.integers(0, 3)
)
def test_settle_step_is_its_definition(losses, hold):
    steps = [k for k in range(len(losses) - hold) if all(loss < 1 for loss in losses[k:])]
    assert lab.settle_step(losses, 1, hold=hold) == min(steps, default=math.inf)


def test_a_last_dip_has_not_settled():
    assert lab.settle_step([1] * 2990 + [0] * 11, 0.5) == math.inf
    assert lab.settle_step([1] * 2900 + [0] * 101, 0.5) == 2900


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((optax.adam, VALLEY, 5), "expected an optax transform"),
        ((optax.adam(0.1), lab.problems.beale, 5), "expected a problem"),
        ((optax.adam(0.1), VALLEY, 0), "steps must be a whole number"),
        ((optax.adam(0.1), VALLEY, 10**12), "to 10,000,000"),
    ],
)
def test_bad_arguments_are_named(arguments, message, compilations):
    with pytest.raises((ValueError, TypeError), match=message):
        lab.run(*arguments)
    assert not compilations
