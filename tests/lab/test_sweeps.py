import functools
import math

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_lessons as jl
from jaxopt_lessons import lab

VALLEY = lab.problems.narrow_valley()


def heavy_ball_losses(rate, momentum, steps):
    x, velocity, curvatures, losses = np.array([-4.0, 1.0]), 0, np.array([1, 10]), []
    for _ in range(steps + 1):
        losses.append(curvatures @ x**2 / 2)
        velocity = momentum * velocity + curvatures * x
        x = x - rate * velocity
    return losses


@given(
    rates=st.lists(st.floats(1e-3, 0.15), min_size=3, max_size=3),
    momenta=st.lists(st.floats(0, 0.9), min_size=2, max_size=2),
    chunk_size=st.sampled_from([None, 5]),
)
def test_a_grid_matches_a_numpy_loop(rates, momenta, chunk_size):
    result = lab.sweep(
        optax.sgd, VALLEY, 15, momentum=momenta, learning_rate=rates, chunk_size=chunk_size
    )
    expected = [[heavy_ball_losses(rate, momentum, 15) for rate in rates] for momentum in momenta]
    np.testing.assert_allclose(result.losses, expected, rtol=1e-3, atol=1e-6)


def test_uneven_chunks_compile_once_and_need_no_curves(compilations):
    rates = [0.001, 0.01, 0.03, 0.1, 0.3, 1, 3]
    toy = lab.problems.sigmoid_toy()
    compilations.clear()
    result = lab.sweep(optax.sgd, toy, 2999, learning_rate=rates, chunk_size=3, keep_losses=False)
    assert len(compilations) == 1
    assert result.losses is None
    assert result.settle_steps.tolist() == [math.inf] * 3 + [1815, 606, 183, 62]


def test_diverged_runs_are_marked_and_harm_no_others():
    result = lab.sweep(optax.sgd, VALLEY, 100, learning_rate=[1e30, 0.1, 0.21, math.nan])
    assert result.diverged.tolist() == [True, False, True, True]
    np.testing.assert_allclose(result.losses[1], heavy_ball_losses(0.1, 0, 100), rtol=1e-4)
    assert result.settings(result.ranking()[0]) == {"learning_rate": 0.1}


def test_seeds_are_the_last_axis_and_repeat_single_runs():
    noisy = VALLEY.replace(noise=1.0, jitter=0.1)
    result = lab.sweep(jl.sgd, noisy, 20, seeds=[7, 3, 5], learning_rate=[0.01, 0.1])
    singles = [lab.run(jl.sgd(0.1), noisy, 20, seed=seed).losses for seed in (7, 3, 5)]
    np.testing.assert_allclose(result.losses[1], singles, rtol=1e-4)
    median = result.over_seeds().at("learning_rate", 0.1)
    np.testing.assert_allclose(median.losses, np.median(singles, axis=0), rtol=1e-4)


def test_swept_values_do_not_promote_half_precision():
    problem = lab.Problem(lambda x: x**2 / 2, jnp.ones((), jnp.bfloat16))
    result = lab.sweep(optax.sgd, problem, 1, learning_rate=0.5, momentum=[0, 1])
    assert result.losses.tolist() == [[0.5, 0.125]] * 2


def test_a_lucky_last_bounce_does_not_win():
    # Steps of 1 hop between 0 and −1 and end at the minimum; steps of 0.3 stay within 0.2 of it.
    vee = lab.Problem(jnp.abs, 1.001, threshold=0.0)
    best = lab.tune(optax.sgd, vee, 41, learning_rate=[1.0, 0.3])
    assert best.sweep.final_losses[0] < best.sweep.final_losses[1]
    assert best.settings == {"learning_rate": 0.3}


def test_compare_finds_the_known_best_settings():
    # With curvatures 1 and 10, descent's best rate is 2/11, and momentum does better.
    heavy = functools.partial(optax.sgd, momentum=0.3)
    problem, rates = VALLEY.replace(threshold=1e-12), np.arange(1, 30) / 110
    results = lab.compare({"sgd": optax.sgd, "heavy": heavy}, problem, 200, learning_rate=rates)
    assert list(results) == ["heavy", "sgd"]
    assert results["sgd"].settings == {"learning_rate": pytest.approx(2 / 11)}
    assert results["sgd"].settle_step == math.ceil(math.log(1e-12 / 13) / math.log((9 / 11) ** 2))
    assert not results["sgd"].at_edge


@pytest.mark.parametrize(
    ("factory", "keywords", "message"),
    [
        (jl.sgd(0.1), {}, "takes a factory"),
        (jl.sgd, {"learning_rate": []}, "non-empty list"),
        (jl.sgd, {"learning_rate": [0.1, -1]}, "learning_rate"),
        (jl.sgd, {"learning_rate": 0.1, "nesterov": [True, False]}, "list of numbers"),
        (jl.sgd, {"learning_rate": range(10**9)}, "over the limit"),
        (jl.sgd, {"learning_rate": np.ones(10**6)}, "keep_losses=False"),
        (jl.sgd, {"learning_rate": 0.1, "seeds": [0.5]}, "a seed must be a whole number"),
        (lambda a: optax.sgd(1.0 if a > 0 else 2.0), {"a": [1, 2]}, "needs a concrete value"),
    ],
)
def test_bad_grids_are_refused_before_compiling(factory, keywords, message, compilations):
    with pytest.raises((ValueError, TypeError), match=message):
        lab.sweep(factory, VALLEY, 10_000, **keywords)
    assert not compilations
