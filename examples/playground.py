"""Race optimizers with sliders. Start it with `marimo run examples/playground.py`."""

import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium", app_title="Optimizer playground")

with app.setup:
    import dataclasses
    import warnings

    import marimo as mo
    import numpy as np

    import jaxopt_lessons as jl
    from jaxopt_lessons import lab
    from jaxopt_lessons.lab import evaluation, outcomes
    from jaxopt_lessons.lessons.claims import show
    from jaxopt_lessons.lessons.parts import new_axes, picture, table

    STEPS = 1000
    RATES = [float(f"{rate:.2g}") for rate in np.geomspace(1e-4, 10, 51)]
    MEMORIES = [0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999]
    CHOICES = {"learning_rate": RATES, "eps": [1e-8, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2]}
    CONDITIONED = ("quadratic", "matrix_valley")
    SYMBOLS = {
        "learning_rate": "rate η",
        "momentum": "μ",
        "decay": "β",
        "beta": "β",
        "rho": "ρ",
        "eps": "ε",
        "b1": "β₁",
        "b2": "β₂",
    }
    # Each optimizer's factory, and where its sliders start. Descent starts at its best rate.
    OPTIMIZERS = {
        "descent": (jl.sgd, {"learning_rate": 0.016}),
        "momentum": (jl.sgd, {"learning_rate": 0.025, "momentum": 0.6}),
        "AdaGrad": (jl.adagrad, {"learning_rate": 0.5}),
        "RMSProp": (jl.rmsprop, {"learning_rate": 0.1, "decay": 0.9}),
        "AdaDelta": (jl.adadelta, {"learning_rate": 1.0, "rho": 0.95, "eps": 1e-4}),
        "Adam": (jl.adam, {"learning_rate": 0.2, "b1": 0.9, "b2": 0.999}),
        "Lion": (jl.lion, {"learning_rate": 0.04, "b1": 0.9, "b2": 0.99}),
        "Muon": (jl.muon, {"learning_rate": 0.01, "beta": 0.8}),
        "SOAP": (jl.soap, {"learning_rate": 0.05, "b1": 0.9}),
    }
    warnings.simplefilter("ignore", lab.StandInWarning)  # The table and the legends say it.


@app.function
def slider(values, first):
    return mo.ui.slider(steps=values, value=first)


@app.function
def labelled(name, element):
    """marimo's own label would break 0.00013 over two lines."""
    style = {"white-space": "nowrap", "font-variant-numeric": "tabular-nums"}
    return mo.vstack([mo.md(f"{name} = {show(element.value)}").style(style), element], gap=0)


@app.cell
def _():
    problem_name = mo.ui.dropdown(list(lab.problems.PROBLEMS), "quadratic")
    chosen = mo.ui.multiselect(list(OPTIMIZERS), ["descent", "momentum", "RMSProp", "Adam"])
    shown_steps = slider([5, 10, 20, 50, 100, 200, 500, STEPS], 200)
    noise = slider([0.0, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0], 0.0)
    condition = slider([1, 3, 10, 30, 100, 300, 1000, 10_000], 100)
    sliders = mo.ui.dictionary(
        {
            name: mo.ui.dictionary(
                {key: slider(CHOICES.get(key, MEMORIES), at) for key, at in first.items()}
            )
            for name, (_, first) in OPTIMIZERS.items()
        }
    )
    return chosen, condition, noise, problem_name, shown_steps, sliders


@app.cell
def _(chosen):
    # In one order, whatever order they were switched on in.
    names = [name for name in OPTIMIZERS if name in chosen.value]
    return (names,)


@app.cell
def _(chosen, condition, noise, problem_name, shown_steps):
    _sliders = {"steps drawn": shown_steps, "gradient noise": noise}
    if problem_name.value in CONDITIONED:
        _sliders["condition number"] = condition
    _menus = {"problem": problem_name, "optimizers": chosen}
    _controls = [mo.vstack([mo.md(name), menu], gap=0) for name, menu in _menus.items()]
    _controls += [labelled(*item) for item in _sliders.items()]
    mo.vstack([mo.md("# Optimizer playground"), mo.hstack(_controls, justify="start", wrap=True)])
    return


@app.cell
def _(condition, noise, problem_name):
    _settings = {"condition": condition.value} if problem_name.value in CONDITIONED else {}
    _make = lab.problems.PROBLEMS[problem_name.value or "quadratic"]
    problem = _make(**_settings).replace(noise=float(noise.value))
    return (problem,)


@app.function
def first_steps(run, steps):
    """Cuts a run short. Every run makes STEPS steps, since another length would compile again."""
    return dataclasses.replace(
        run,
        losses=run.losses[: steps + 1],
        step_lengths=run.step_lengths[:steps],
        path=None if run.path is None else run.path[: steps + 1],
    )


@app.cell
def _(names, problem, shown_steps, sliders):
    # These optimizers are pytrees, so a slider changes an argument and not the compiled program.
    whole_runs, runs = {}, {}
    for _name in names:
        _settings = {key: float(value) for key, value in sliders.value[_name].items()}
        whole_runs[_name] = lab.run(OPTIMIZERS[_name][0](**_settings), problem, STEPS)
        _start = first_steps(whole_runs[_name], int(shown_steps.value))
        # A few steps may be too few to show a blow-up, so the whole run decides.
        _unseen = whole_runs[_name].diverged and not _start.diverged
        runs[f"{_name} (diverged)" if _unseen else _name] = _start
    return runs, whole_runs


@app.cell
def _(problem, runs):
    mo.stop(not runs, mo.md("Choose at least one optimizer."))
    _plots = [lab.plots.paths if problem.size == 2 else lab.plots.step_lengths, lab.plots.losses]
    _size = {"width": "30rem", "max-width": "100%"}
    mo.hstack(
        [
            mo.image(picture(plot(runs, new_axes()), "").data_url, plot.__name__, style=_size)
            for plot in _plots
        ],
        justify="center",
        wrap=True,
    )
    return


@app.cell
def _(names, sliders):
    _columns = [
        [mo.md(f"**{name}**"), *(labelled(SYMBOLS[k], s) for k, s in sliders[name].items())]
        for name in names
    ]
    mo.hstack(list(map(mo.vstack, _columns)), justify="start", align="start", wrap=True, gap=1.5)
    return


@app.cell
def _(problem, shown_steps, whole_runs):
    mo.stop(not whole_runs)
    _steps = sorted({int(shown_steps.value), STEPS})
    _header = ["optimizer", "settles at step", *(f"loss at step {step:,}" for step in _steps)]
    _rows = [
        [
            evaluation.labelled(name, run.stand_in),
            outcomes.describe_settling(run.settle_step, run.diverged),
            *(f"{run.losses[k]:.3g}" if np.isfinite(run.losses[k]) else "overflow" for k in _steps),
        ]
        for name, run in whole_runs.items()
    ]
    summary = (
        f"{table(_header, _rows)}\n\nEvery run makes {STEPS:,} steps. It *settles* at the first "
        f"step from which its loss stays under the threshold, {show(problem.threshold)}."
    )
    mo.md(summary)
    return (summary,)


if __name__ == "__main__":
    app.run()
