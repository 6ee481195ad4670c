"""Optimizers whose weights to score, or whose rule, are not the obvious ones."""

import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_lessons as jl
from jaxopt_lessons import lab

SLOPE = lab.Problem(lambda x: x, 0.0)
STEPS = np.arange(6)
# On a slope of 1, z is −ηk after k steps, and x is the mean of z₁ to z_k.
MEAN_OF_STEPS = np.where(STEPS > 0, -(STEPS + 1) / 2, 0)


@given(rate=st.floats(0.01, 10), b1=st.floats(0.1, 0.99))
def test_schedule_free_is_scored_at_its_average(rate, b1):
    run = lab.run(jl.schedule_free_sgd(rate, b1=b1), SLOPE, 5)
    for recorded in (run.losses, run.path):
        np.testing.assert_allclose(recorded, rate * MEAN_OF_STEPS, rtol=1e-4)
    assert run.params == run.path[-1]


def test_a_sweep_scores_the_average_even_where_b1_is_zero():
    result = lab.sweep(jl.schedule_free_sgd, SLOPE, 5, b1=[0, 0.9])
    np.testing.assert_allclose(result.losses, [MEAN_OF_STEPS] * 2, rtol=1e-5)


@pytest.mark.usefixtures("standard_promotion")
def test_optaxs_schedule_free_is_scored_alike():
    run = lab.run(optax.contrib.schedule_free(optax.sgd(1.0), 1.0), SLOPE, 5)
    np.testing.assert_allclose(run.losses, MEAN_OF_STEPS, rtol=1e-5)


def test_an_average_of_the_weights_is_scored():
    run = lab.run(jl.chain(jl.sgd(1.0), jl.weight_ema(0.5)), SLOPE, 3)
    assert run.losses.tolist() == [0, -1, -1.5, -2.25]


def test_muon_without_a_matrix_warns_and_is_labelled():
    valley = lab.problems.narrow_valley()
    with pytest.warns(lab.StandInWarning, match="Muon .* runs as AdamW"):
        run = lab.run(jl.chain(jl.clip_by_global_norm(99.0), jl.muon(0.1)), valley, 5)
    legend = lab.plots.losses({"Muon": run}).get_legend()
    assert legend.get_texts()[0].get_text() == "Muon (as AdamW)"
    with pytest.warns(lab.StandInWarning, match="SOAP"):
        assert lab.tune(jl.soap, valley, 5, learning_rate=[0.1, 1]).stand_in == "AdamW"
    assert lab.run(jl.muon(0.1), lab.problems.matrix_valley(size=2), 5).stand_in is None


def test_a_tuple_is_one_value_where_the_default_is_a_tuple():
    result = lab.sweep(jl.prodigy, SLOPE, 5, betas=(0.8, 0.99), learning_rate=(0.5, 1.0))
    assert list(result.axes) == ["learning_rate"]


def test_lars_is_tried_at_rates_large_enough_for_it():
    (lars,) = lab.compare({"LARS": jl.lars}, lab.problems.narrow_valley(), 300).values()
    assert lars.settings["learning_rate"] > 10
    assert not lars.at_edge
