"""The commands for an experiment: compare and sweep."""

import functools
import inspect
import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxopt_lessons import lab
from jaxopt_lessons.cli import output, values, words
from jaxopt_lessons.lab import comparisons, evaluation, outcomes, plots, sweeps
from jaxopt_lessons.lab.plots import style

USUAL = ["sgd", "momentum", "adagrad", "rmsprop", "adadelta", "adam"]
MOST_ROWS, BEST_ROWS = 40, 10
MOST_WORK = 10**12  # runs × steps × parameters

Words = Annotated[
    list[str],
    typer.Argument(
        metavar="WORDS",
        help="A problem, then optimizers; `jaxopt-lessons list` shows the names. After any name, "
        "add KEY=VALUE settings. A value is a number, a list `0.1,0.3`, or a range `1e-3..10x40` "
        "of 40 values.",
    ),
]
_count = values.for_option(values.count)
Steps = Annotated[int, typer.Option(parser=_count, metavar="N", help="Updates in each run.")]
Seeds = Annotated[int, typer.Option(parser=_count, metavar="N", help="Take a median of N.")]
Plot = Annotated[
    Path | None,
    typer.Option(
        "--plot", "--out", parser=values.path, metavar="FILE", help="By default, a new PNG here."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the --plot file if it exists.")]


def compare(
    what: Words,
    steps: Steps = 1000,
    seeds: Seeds = 1,
    plot: Plot = None,
    as_json: AsJson = False,
    force: Force = False,
) -> None:
    """Compare optimizers, each at its best rate unless you give one.

    Example: `jaxopt-lessons compare beale adam sgd momentum=0.5 RMSProp lr=0.01`
    """
    problem, entrants = _read(what)
    grids = {entrant.label: _with_rates(entrant) for entrant in entrants}
    for entrant in entrants:
        _axes(entrant, problem, steps, seeds, grids[entrant.label])
    file = output.plot_file(plot, "compare", force)

    tune = functools.partial(lab.tune, problem=problem, steps=steps, seeds=seeds)
    with output.warnings_as_notes():
        tuned = {e.label: tune(e.factory, **grids[e.label]) for e in entrants}
        results = comparisons.ranked(tuned)
        runs = {label: result.run for label, result in results.items()}
    panels = [plots.paths, plots.losses] if problem.size == 2 else [plots.losses]
    _save([functools.partial(panel, runs) for panel in panels], file)

    used = {label: grids[label] | result.settings for label, result in results.items()}
    if as_json:
        fields = ["settle_step", "final_loss", "diverged", "at_edge", "stand_in"]
        records = [
            {"optimizer": label, "settings": used[label]} | _fields(result, fields)
            for label, result in results.items()
        ]
        _print_json(problem, steps, seeds, file, records)
    else:
        rows = [
            (
                evaluation.labelled(label, result.stand_in),
                _best(used[label], result),
                result.settles,
                f"{result.final_loss:.3g}",
            )
            for label, result in results.items()
        ]
        header = ["optimizer", "at", "settles", "last loss"]
        output.print_table(_title(problem, steps, seeds), header, rows)
        if any(result.at_edge for result in results.values()):
            output.say("* at the end of the range tried; a wider range may do better")
    output.say(f"Saved {file}", stderr=True)


def sweep(
    what: Words,
    steps: Steps = 1000,
    seeds: Seeds = 1,
    plot: Plot = None,
    as_json: AsJson = False,
    force: Force = False,
) -> None:
    """Run every combination of the settings given as lists or ranges; by default, of the rate.

    Example: `jaxopt-lessons sweep valley sgd lr=1e-3..1x40 momentum=0..0.95x20`
    """
    problem, entrants = _read(what)
    grids = {entrant.label: _grid(entrant) for entrant in entrants}
    for entrant in entrants:
        if _axes(entrant, problem, steps, seeds, grids[entrant.label]) == ["seed"]:
            raise ValueError(f"{entrant.label} has nothing to sweep; give a list, as in lr=0.1,1")
    file = output.plot_file(plot, "sweep", force)

    run = functools.partial(lab.sweep, problem=problem, steps=steps, seeds=seeds, keep_losses=False)
    with output.warnings_as_notes():
        results = {e.label: run(e.factory, **grids[e.label]) for e in entrants}
    medians = {label: result.over_seeds() for label, result in results.items()}
    curves = {label: results[label] for label, m in medians.items() if len(m.axes) == 1}
    maps = [functools.partial(_heatmap, *item) for item in medians.items() if item[0] not in curves]
    _save([functools.partial(plots.sweep_curves, curves), *maps] if curves else maps, file)

    if as_json:
        fields = ["axes", "settle_steps", "final_losses", "diverged", "stand_in"]
        records = [{"optimizer": label} | _fields(m, fields) for label, m in medians.items()]
        _print_json(problem, steps, seeds, file, records)
    else:
        for label, median in medians.items():
            name = evaluation.labelled(label, median.stand_in)
            _print_sweep(f"{name} on {_title(problem, steps, seeds)}", median)
    output.say(f"Saved {file}", stderr=True)


def _read(what: list[str]) -> tuple[lab.Problem, list[words.Entrant]]:
    problem, entrants = words.parse(what)
    return (problem, entrants) if entrants else words.parse([*what, *USUAL])


def _axes(
    entrant: words.Entrant, problem: lab.Problem, steps: int, seeds: int, grid: dict[str, Any]
) -> list[str]:
    """The names of a grid's axes. A grid that would never finish is refused."""
    axes, _ = sweeps.plan(entrant.factory, steps, seeds, grid)
    runs = math.prod(map(len, axes.values()))
    if runs * steps * problem.size > MOST_WORK:
        raise ValueError(
            f"{runs:,} runs of {steps:,} steps on {problem.size:,} parameters are over the limit "
            f"of {MOST_WORK:,} for their product; use fewer of one of them"
        )
    return list(axes)


def _grid(entrant: words.Entrant) -> dict[str, Any]:
    """The settings, with the usual rates added if a rate is needed or nothing else varies."""
    rate = inspect.signature(entrant.factory).parameters["learning_rate"]
    varies = any(isinstance(value, np.ndarray) for value in entrant.settings.values())
    if varies and rate.default is not rate.empty:
        return entrant.settings
    return _with_rates(entrant)


def _with_rates(entrant: words.Entrant) -> dict[str, Any]:
    return {"learning_rate": comparisons.usual_rates(entrant.factory)} | entrant.settings


def _title(problem: lab.Problem, steps: int, seeds: int) -> str:
    median = f", median of {seeds:,} seeds" if seeds > 1 else ""
    return f"{problem.name}: {steps:,} steps, threshold {problem.threshold:g}{median}"


def _best(used: dict[str, Any], result: lab.Tuned) -> str:
    names = dict.fromkeys(["learning_rate", *result.settings])
    shown = (f"{name}={used[name]:.3g}" for name in names if used[name] is not None)
    return " ".join(shown) + " *" * result.at_edge


def _print_sweep(title: str, result: lab.Sweep) -> None:
    shown: Iterable[int] = range(result.diverged.size)
    if result.diverged.size > MOST_ROWS:
        shown = result.ranking()[:BEST_ROWS]
        title += f"\nThe best {BEST_ROWS} of {result.diverged.size:,}; --json has them all."
    rows = [
        [
            *(f"{value:.4g}" for value in result.settings(index).values()),
            outcomes.describe_settling(
                result.settle_steps.flat[index], result.diverged.flat[index]
            ),
            f"{result.final_losses.flat[index]:.3g}",
        ]
        for index in shown
    ]
    output.print_table(title, [*result.axes, "settles", "last loss"], rows)


def _fields(result: Any, names: list[str]) -> dict[str, Any]:
    return {name: getattr(result, name) for name in names}


def _print_json(problem: lab.Problem, steps: int, seeds: int, file: Path, results: Any) -> None:
    setup = {
        "problem": problem.name,
        "threshold": problem.threshold,
        "steps": steps,
        "seeds": seeds,
    }
    print(json.dumps(_plain(setup | {"plot": str(file), "results": results}), allow_nan=False))


def _plain(value: Any) -> Any:
    """JSON has no infinity or NaN, so they become null."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, np.ndarray | float):
        return np.where(np.isfinite(value), np.asarray(value, object), np.array(None)).tolist()
    return value


def _heatmap(label: str, result: lab.Sweep, ax: Axes) -> None:
    """Two axes as they are. With more, the slice through the best run."""
    best = list(result.settings(result.ranking()[0]).items())[2:]
    for name, value in best:
        result = result.at(name, value)
    plots.heatmap(result, ax)
    owner = evaluation.labelled(label.split()[0], result.stand_in)
    title = ", ".join([owner, result.problem.name, *(f"{k}={v:.3g}" for k, v in best)])
    style.label_axes(ax, title, ax.get_xlabel(), ax.get_ylabel())


def _save(panels: list[Any], file: Path) -> None:
    columns, rows = min(len(panels), 2), (len(panels) + 1) // 2
    width, height = style.FIGURE_SIZE
    figure = Figure((1.15 * width * columns, height * rows), layout="constrained")
    for position, draw in enumerate(panels, 1):
        draw(figure.add_subplot(rows, columns, position))
    # A long legend gets room of its own, or it would squeeze its plot flat.
    legends = [box.get_window_extent().height for ax in figure.axes if (box := ax.get_legend())]
    figure.set_figheight(rows * (1.15 * height + max(legends, default=0) / figure.dpi))
    figure.savefig(file, dpi=150)
