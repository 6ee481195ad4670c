import json
import re
import runpy
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_lessons as jl
from jaxopt_lessons.cli import values, words


def test_list_names_the_lessons_in_order(command):
    listed = re.findall(r"^ (\w+)  ", command("list").stdout, re.M)
    first_six = ["momentum", "schedules", "adagrad", "rmsprop", "adadelta", "adam"]
    assert listed == ["name", *first_six, "muon", "precision"]


def test_compare_prints_the_published_figures_and_keeps_older_plots(command, tmp_path):
    (tmp_path / "compare.png").write_text("mine")
    result = command("compare", "Toy", "SGD", "lr=0.1,1", "RMSProp", "lr=0.03", "--steps", "3e3")
    assert re.search(r"rmsprop lr=0.03 .* 129 .*\n sgd .*learning_rate=1 \* +183 ", result.stdout)
    assert (tmp_path / "compare.png").read_text() == "mine"
    assert (tmp_path / "compare-2.png").read_bytes().startswith(b"\x89PNG")

    refused = command("compare", "toy", "adam", "--plot", "compare.png")
    assert (refused.exit_code, "--force" in refused.stderr) == (2, True)


def test_json_is_strict_and_alone_on_stdout(command):
    def strict(*arguments):
        printed = command(*arguments, "valley", "sgd", "lr=0.1,1", "--json").stdout
        return json.loads(printed, parse_constant=pytest.fail)["results"][0]

    swept = strict("sweep", "--plot", "plots/rates.svg")
    assert swept["axes"] == {"learning_rate": [0.1, 1]}
    assert (swept["settle_steps"], swept["diverged"]) == ([54, None], [False, True])
    best = strict("compare")
    assert (best["settings"], best["settle_step"]) == ({"learning_rate": 0.1}, 54)


def test_a_large_sweep_shows_its_best_rows(command, tmp_path):
    result = command(
        "sweep", "valley", "sgd", "lr=0.1..0.3x21", "momentum=0..0.9x10", "weight_decay=0.0,1"
    )
    assert "The best 10 of 420" in result.stdout
    assert (tmp_path / "sweep.png").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare toy rmsporp", "Did you mean rmsprop?"),
        ("compare rosenbrok", "Did you mean rosenbrock?"),
        ("compare toy sgd momentun=0.9", "Did you mean momentum?"),
        ("run adagard", "Did you mean adagrad?"),
        ("compare toy adam sgd lr=-1", "learning_rate"),
        ("compare toy sgd lr=open('evaluated','w')", "not a finite number"),
        ("compare toy sgd lr=nan", "not a finite number"),
        ("compare toy sgd lr=0,1", "write a decimal as 0.1"),
        ("compare toy sgd lr=0.1 0.3", "commas between values"),
        ("compare toy sgd lr=1 rate=2", "given twice"),
        ("compare toy sgd nesterov=2", "true or false"),
        ("compare quadratic dimensions=1e12", "dimensions must be"),
        ("compare quadratic dimensions=1e6 --steps 1e6", "1,000,000 parameters are over the"),
        ("sweep toy sgd nesterov=true,false", "only numbers can be listed"),
        ("compare toy rmsprop beta=2", "decay must be in"),
        ("compare toy --steps 1e12", "steps must be"),
        ("compare toy --plot picture.doc", ".png"),
        ("sweep toy sgd lr=1e-3..1x1e12", "number of values"),
        ("sweep toy sgd lr=1e-3..1x1e5 momentum=0..0.9x1e5", "over the limit"),
        ("sweep toy sgd lr=0.1", "nothing to sweep"),
        ("check nothing.py", "not a file"),
        ("compare toy sgd --steps 1.000", "ambiguous"),
        ("compare toy sgd --seeds 2.000", "ambiguous"),
        ("compare toy sgd --steps 1,5", "not a finite number"),
        ("compare quadratic dimensions=2.000", "ambiguous"),
        ("compare quadratic condition=1,000", "as in 1000"),
        ("sweep toy sgd lr=1e-3..1x1.000", "ambiguous"),
        ("compare toy sgd lr=1,5e-3", "write a decimal as 1.5e-3, or a list as 1.0,5e-3"),
        ("compare toy sgd lr=1e-3,2,5e-3", "write a decimal as 2.5e-3"),
        ("compare toy sgd lr=0,01,0,03", "write a decimal as 0.01"),
        ("compare toy sgd lr=0,1,0,3", "write a decimal as 0.1"),
        ("compare toy sgd lr=1,5,2,5", "write a decimal as 1.5"),
        ("compare toy sgd lr=0,10", "write a decimal as 0.10"),
        ("compare toy schedule_free_sgd warmup_steps=1,500", "a number as 1500"),
        ("compare toy prodigy betas=0.9", "takes 2 numbers"),
        ("compare toy muon ns_steps=2.5", "not a whole number"),
        ("compare toy muon preconditioning=fast", "frobenius"),
        ("compare toy adam b1=none", "not a finite number"),
        ("starter ~no-such-user/steps.py", "no home folder"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(command, tmp_path, line, message):
    result = command(*line.split())
    assert result.exit_code == 2
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


@given(
    rate=st.floats(1e-9, 1e3),
    form=st.sampled_from(
        [
            "sgd lr={} momentum=.5",
            "SGD:learning-rate = {}, Momentum=0.5",
            "sgd(lr={},momentum=5E-1)",
        ]
    ),
)
def test_settings_read_the_same_however_they_are_typed(rate, form):
    _, (entrant,) = words.parse(["Narrow-Valley", *form.format(rate).split()])
    assert entrant.settings == {"learning_rate": rate, "momentum": 0.5}


@given(whole=st.integers(0, 999), fraction=st.integers(1, 999), power=st.integers(-9, 0))
def test_a_decimal_comma_is_never_read_as_a_list(whole, fraction, power):
    typed = f"{whole},{str(fraction).rstrip('0')}{f'e{power}' if power else ''}"
    with pytest.raises(ValueError, match="ambiguous"):
        words.parse(["toy", "sgd", f"lr={typed}"])


@given(st.lists(st.floats(0, 1e3), min_size=2, max_size=5))
def test_a_list_of_floats_as_python_prints_it_is_a_list(rates):
    _, (entrant,) = words.parse(["toy", "sgd", f"lr={rates}"])
    assert entrant.settings["learning_rate"].tolist() == rates


@given(st.integers(1000, 999_999), st.sampled_from(["", ",", "_", "'", " ", "\u202f"]))
def test_thousands_are_read_unless_a_dot_separates_them(steps, separator):
    assert values.count(f"{steps:,}".replace(",", separator)) == steps
    with pytest.raises(ValueError, match="ambiguous"):
        values.count(f"{steps:,}".replace(",", "."))


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("sgd lr=1,3,10", [1, 3, 10]),
        ("sgd lr=1,10", [1, 10]),
        ("sgd lr=1,1e-1,1e-2", [1, 0.1, 0.01]),
        ("sgd weight_decay=0,1e-4,1e-2", [0, 1e-4, 1e-2]),
        ("muon ns_steps=3,5", [3, 5]),
        ("muon ns_steps=1..4", [1, 2, 3, 4]),
        ("Muon ns-coeffs=Polar-Express", "polar_express"),
        ("muon preconditioning=AOL", "aol"),
        ("prodigy betas=(0.8, 0.99)", (0.8, 0.99)),
        ("adafactor clipping_threshold=None", None),
        ("Schedule-Free-AdamW warmup_steps=1,000", 1000),
    ],
)
def test_a_setting_is_read_as_the_kind_that_its_keyword_takes(typed, expected):
    _, (entrant,) = words.parse(["toy", typed])
    (value,) = entrant.settings.values()
    assert (value.tolist() if isinstance(value, np.ndarray) else value) == expected


def test_a_tilde_is_the_home_folder(command, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    assert command("compare", "valley", "sgd", "lr=0.1,1", "--plot=~/x.png").exit_code == 0
    assert command("starter", "~/x.py").exit_code == 0
    assert "not started" in command("check", "~/x.py", "momentum").stdout
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["home", "x.png", "x.py"]


@pytest.mark.parametrize("plot", ["new/x.pgf", "taken/x.png", "folder.png"])
def test_a_plot_that_cannot_be_written_fails_before_the_run(
    plot, command, tmp_path, monkeypatch, compilations
):
    monkeypatch.setenv("PATH", "")  # PGF needs LaTeX.
    (tmp_path / "taken").touch()
    (tmp_path / "folder.png").mkdir()
    result = command("compare", "toy", "sgd", "--steps", "77", "--plot", plot, "--force")
    assert (result.exit_code, "cannot write" in result.stderr) == (2, True)
    assert not any("scan" in name for name in compilations)
    assert len(list(tmp_path.iterdir())) == 2


def test_muon_on_a_vector_is_shown_as_adamw(command):
    result = command("compare", "toy", "muon", "lr=0.1", "--steps", "50")
    assert "muon lr=0.1 (as AdamW)" in result.stdout
    assert result.stderr.count("runs as AdamW") == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", jl.OPTIMIZERS)
def test_every_optimizer_is_tuned_to_a_low_loss(name, command):
    result = command("compare", "matrix", "size=4", "condition=10", name, "--json")
    (best,) = json.loads(result.stdout)["results"]
    assert best["final_loss"] < 1e-3
    assert best["stand_in"] is None


def test_wide_ranges_go_by_factors_and_narrow_ones_by_steps():
    problem, (entrant,) = words.parse(
        ["quadratic condition=50 noise=1", "sgd lr=.01..1x3 momentum=0..1x3"]
    )
    np.testing.assert_allclose(list(entrant.settings.values()), [[0.01, 0.1, 1], [0, 0.5, 1]])
    assert (problem.data[-1], problem.noise) == (pytest.approx(50), 1)


def test_without_the_extra_the_command_says_how_to_install_it(monkeypatch):
    monkeypatch.delitem(sys.modules, "jaxopt_lessons.cli")
    monkeypatch.delitem(sys.modules, "jaxopt_lessons.__main__", raising=False)
    monkeypatch.setitem(sys.modules, "typer", None)
    with pytest.raises(SystemExit, match=r'pip install "\.\[lab\]"'):
        runpy.run_module("jaxopt_lessons", run_name="__main__")
