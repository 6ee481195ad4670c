"""Plots over the plane of a two-parameter problem: contours, paths and a race."""

import functools
from typing import Any

import jax
import jax.flatten_util
import numpy as np
from matplotlib import animation, colors, figure, patheffects
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jaxopt_lessons.lab.plots import style
from jaxopt_lessons.lab.plots.curves import Runs
from jaxopt_lessons.lab.problem import Problem, Window, require_count
from jaxopt_lessons.lab.runs import Run, require_problem

RESOLUTION = 120
MOST_DOTS = 150
_SHADES = colors.LinearSegmentedColormap.from_list("depth", ["#ffffff", "#c5ced8"])
_HALO = [patheffects.withStroke(linewidth=2.6, foreground="white", alpha=0.7)]


def contours(problem: Problem, ax: Axes | None = None, *, window: Window | None = None) -> Axes:
    """The loss over the plane, lighter where lower, with a ring at the start and starred minima."""
    problem = require_problem(problem)
    _require_plane(problem)
    start = _points(jax.tree.map(lambda leaf: np.asarray(leaf)[None], problem.start))
    window = window or _window(problem, start)
    x, y = np.meshgrid(*(np.linspace(*limits, RESOLUTION) for limits in window))
    height = np.asarray(_heights(problem, np.stack([x.ravel(), y.ravel()], 1)), float)
    height = np.ma.masked_invalid(height.reshape(x.shape))

    ax = style.axes(ax)
    # Levels at quantiles suit any loss, however steep or flat; squaring adds detail low down.
    finite = height.compressed() if height.count() else np.zeros(1)
    levels = np.unique(np.quantile(finite, np.linspace(0, 1, 15) ** 2))
    if len(levels) > 1:
        ax.contourf(x, y, height, levels, colors=_SHADES(np.linspace(0, 1, len(levels))))
        ax.contour(x, y, height, levels, colors="#aab4c0", linewidths=0.4, linestyles="solid")
    ax.plot(*start.T, "o", color=style.INK, markerfacecolor="white", markersize=7, zorder=5)
    for point in problem.minima:
        ax.plot(*point, "*", color=style.INK, markeredgecolor="white", markersize=12, zorder=4)
    ax.set(xlim=window[0], ylim=window[1])
    style.label_axes(ax, problem.name, *problem.coordinates)
    return ax


def paths(runs: Runs, ax: Axes | None = None, *, window: Window | None = None) -> Axes:
    """Each run's path over the contours of their problem. Short runs get a dot at every step."""
    return _draw_paths(runs, ax, window)[0]


def race(
    runs: Runs, ax: Axes | None = None, *, frames: int = 60, window: Window | None = None
) -> animation.FuncAnimation:
    """Animates `paths`. Keep the result, and call `.save("race.gif")` or `.to_jshtml()` on it."""
    require_count("frames", frames, 10_000, least=2)
    ax, lines = _draw_paths(runs, ax, window)
    tracks = [np.asarray(line.get_xydata()) for line in lines]
    heads = [
        ax.plot([], [], "o", color=line.get_color(), markeredgecolor="white", ms=8, zorder=6)[0]
        for line in lines
    ]
    clock = ax.set_title("step 0", loc="right", fontsize="medium")

    def draw(step: int) -> list[Any]:
        for line, head, track in zip(lines, heads, tracks, strict=True):
            line.set_data(track[: step + 1].T)
            head.set_data(track[: step + 1][-1:].T)
        clock.set_text(f"step {step:,}")
        return [*lines, *heads, clock]

    canvas = ax.get_figure(root=True)
    assert isinstance(canvas, figure.Figure)
    # Lay out once: doing it for every frame is slow and makes the picture shake.
    canvas.draw_without_rendering()
    canvas.set_layout_engine(None if canvas.get_layout_engine() is None else "none")
    # Time speeds up, since most of the distance is covered early.
    steps = np.round(np.linspace(0, 1, frames) ** 2 * (max(map(len, tracks)) - 1)).astype(int)
    return animation.FuncAnimation(canvas, draw, steps.tolist(), interval=80, repeat_delay=1500)


def ends_outside(track: np.ndarray, ax: Axes) -> bool:
    """Whether the last of a path's points lies outside the axes."""
    return not ax.viewLim.contains(*track[-1])


def _draw_paths(runs: Runs, ax: Axes | None, window: Window | None) -> tuple[Axes, list[Line2D]]:
    drawn = [(run, _track(run), line) for run, line in style.styled(runs)]
    problem = drawn[0][0].problem
    visited = np.concatenate([track[:1] if run.diverged else track for run, track, _ in drawn])
    ax = contours(problem, ax, window=window or _window(problem, visited))
    lines = []
    for run, track, line in drawn:
        if run.diverged:
            line["label"] = f"{line['label']} (diverged)".strip()
        elif ends_outside(track, ax) and "diverged" not in line["label"]:
            line["label"] = f"{line['label']} (ends outside)".strip()
        dots = "." if len(track) <= MOST_DOTS else ""
        lines += ax.plot(*track.T, marker=dots, markersize=4, path_effects=_HALO, **line)
    style.legend(ax)
    return ax, lines


def _track(run: Run) -> np.ndarray:
    _require_plane(run.problem)
    if run.path is None:
        raise ValueError("this run kept no path; pass path=True to lab.run")
    points = _points(run.path)
    # Far outside any window, and matplotlib is slow to dash a line that long.
    return np.where(np.abs(points) < 1e6 * (1 + np.abs(points[0]).max()), points, np.nan)


def _points(path: Any) -> np.ndarray:
    columns = [np.asarray(leaf, float).reshape(len(leaf), -1) for leaf in jax.tree.leaves(path)]
    return np.concatenate(columns, axis=1)


def _window(problem: Problem, points: np.ndarray) -> Window:
    """The problem's own window if it shows the start, or else a box around the points."""
    if problem.window is not None:
        low, high = np.transpose(problem.window)
        if np.all((low <= points[0]) & (points[0] <= high)):
            return problem.window
    low, high = np.nanmin(points, axis=0), np.nanmax(points, axis=0)
    margin = np.where(high > low, 0.15 * (high - low), np.maximum(np.abs(high), 1))
    low, high = low - margin, high + margin
    return (low[0], high[0]), (low[1], high[1])


def _require_plane(problem: Problem) -> None:
    if problem.size != 2:
        raise ValueError(
            f"contours need exactly 2 parameters, and {problem.name!r} has {problem.size:,}; "
            "plot its losses instead"
        )


@jax.jit
def _heights(problem: Problem, points: jax.Array) -> jax.Array:
    start, unravel = jax.flatten_util.ravel_pytree(problem.start)
    score = functools.partial(jax.lax.map, lambda point: problem.score(unravel(point)))
    return score(points.astype(start.dtype), batch_size=RESOLUTION)
