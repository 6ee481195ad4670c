import matplotlib.pyplot as plt
import numpy as np
import optax
import PIL.Image
import pytest

import jaxopt_lessons as jl
from jaxopt_lessons import lab
from jaxopt_lessons.lab import plots

VALLEY = lab.problems.narrow_valley()


@pytest.fixture(scope="module")
def runs():
    rates = {"momentum": 0.05, r"_momentum $\oops{ $": 0.1, "wild": 1e3}
    return {label: lab.run(jl.sgd(r, 0.5), VALLEY, 40, state=True) for label, r in rates.items()}


@pytest.mark.parametrize(
    ("plot", "first_value"),
    [
        (plots.losses, 13),
        (plots.step_lengths, 0.05 * np.hypot(4, 10)),
        (lambda runs, ax: plots.state(runs, "trace", ax), np.hypot(4, 10)),
        (plots.paths, 1),
    ],
)
def test_runs_are_drawn_on_the_given_axes_with_labels_as_typed(runs, plot, first_value):
    _, ax = plt.subplots()
    assert plot(runs, ax) is ax
    ax.figure.canvas.draw()
    texts = [text.get_text() for text in ax.get_legend().get_texts()]
    assert texts == ["momentum", r"_momentum $\oops{ $", "wild (diverged)"]
    first, second, _ = (line for line in ax.lines if line.get_label() in texts)
    assert first.get_ydata()[0] == pytest.approx(first_value)
    assert first.get_color() == second.get_color() == "#0072B2"
    assert first.get_linestyle() != second.get_linestyle()
    assert ax.get_ylim()[1] < 1e8, "a diverged run must not flatten the others"


def test_state_in_8_bits_is_drawn_as_the_numbers_it_stands_for():
    slope = lab.Problem(lambda x: 3 * x.sum(), np.zeros(4096))
    run = lab.run(jl.sgd(0.1, 0.5, state_dtype="int8"), slope, 2, state=True)
    drawn = plots.state(run, "trace").lines[0].get_ydata()
    np.testing.assert_allclose(drawn, [3 * 64, 4.5 * 64], rtol=0.01)


def test_a_run_that_diverges_after_a_warm_up_stays_in_view():
    run = lab.run(jl.sgd(optax.linear_schedule(0.0, 5.0, 10)), VALLEY, 40)
    low, high = plots.step_lengths(run).get_ylim()
    assert low < 0.5 * np.hypot(4, 10) < high / 100


def test_every_optimizer_has_its_own_colour():
    assert len({plots.color(name.upper()) for name in jl.OPTIMIZERS}) == len(jl.OPTIMIZERS)


def test_lines_of_like_colour_differ_in_dashes(runs):
    assert plots.color("Schedule-free AdamW") == plots.color("schedule_free_adamw")
    blues = plots.losses(dict.fromkeys(["lars", "adabelief"], runs["momentum"])).lines
    assert [line.get_linestyle() for line in blues[:2]] == ["-", "--"]


def test_a_path_that_ends_outside_the_picture_says_so(runs):
    legend = plots.paths({"a": runs["momentum"]}, window=((-5, -1), (-2, 2))).get_legend()
    assert legend.get_texts()[0].get_text() == "a (ends outside)"


def test_a_race_is_saved_frame_by_frame(runs, tmp_path):
    plots.race(runs, frames=3).save(tmp_path / "race.gif", writer="pillow", dpi=40)
    with PIL.Image.open(tmp_path / "race.gif") as image:
        assert image.n_frames == 3


def test_a_users_problem_gets_a_window_around_its_path():
    problem = lab.Problem(lambda p: (p["a"] - 50) ** 2 + p["b"] ** 2 - 9, {"a": 10, "b": 1})
    run = lab.run(optax.sgd(0.5), problem, 3)
    left, right = plots.paths(run).get_xlim()
    assert 0 < left < 10 and 50 < right < 60
    assert plots.losses(run).get_yscale() == "linear", "a negative loss has no logarithm"


def test_sweep_plots_sort_their_axes_and_leave_out_what_diverged():
    result = lab.sweep(optax.sgd, VALLEY, 100, learning_rate=[0.3, 0.1], momentum=[0.0])
    # Along the floor the loss is 8·0.81ᵏ, which first falls under 1e-4 at k = 54.
    mesh = plots.heatmap(result).collections[-1]
    assert mesh.get_array().tolist() == [[54, None]]
    curve = plots.sweep_curves(result.at("momentum", 0)).lines[0]
    np.testing.assert_array_equal(curve.get_xydata(), [[0.1, 54], [0.3, np.nan]])
    with pytest.raises(ValueError, match="heatmap two"):
        plots.sweep_curves(result)


def test_what_cannot_be_drawn_is_explained(runs):
    with pytest.raises(ValueError, match=r"no field 'nu'.*trace"):
        plots.state(runs, "nu")
    with pytest.raises(ValueError, match="exactly 2 parameters"):
        plots.contours(lab.problems.quadratic(dimensions=5))
