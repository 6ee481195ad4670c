"""Plots of sweeps: curves over one hyperparameter and heat maps over two."""

from collections.abc import Mapping
from typing import Literal

import matplotlib as mpl
import numpy as np
from matplotlib import colors, patches, ticker
from matplotlib.axes import Axes

from jaxopt_lessons.lab import evaluation
from jaxopt_lessons.lab.plots import style
from jaxopt_lessons.lab.sweeps import Sweep

Metric = Literal["settle_steps", "final_losses"]

_NEVER, _DIVERGED = "#eeeeee", "#9a9a9a"
_LOWEST_LOSS = 1e-12


def sweep_curves(
    sweeps: Mapping[str, Sweep] | Sweep, ax: Axes | None = None, *, metric: Metric | None = None
) -> Axes:
    """A metric against the one swept hyperparameter; with seeds, the median and their range.

    The default metric is the settle step, or the last loss if no run settled. A curve has a gap
    where runs never settled, and crosses along the top mark those that diverged.
    """
    drawn = list(style.styled(sweeps))
    names = [_swept_names(sweep, 1)[0] for sweep, _ in drawn]
    metric = _choose(metric, [sweep for sweep, _ in drawn])
    ax = style.axes(ax)
    rows = 0
    for (sweep, line), name in zip(drawn, names, strict=True):
        order = np.argsort(sweep.axes[name])
        x, typical = sweep.axes[name][order], sweep.over_seeds()
        y, diverged = _values(typical, metric)[order], typical.diverged[order]
        ax.plot(x, y, marker="o" if len(x) <= 60 else "", markersize=3.5, **line)
        if "seed" in sweep.axes:
            spread = np.ma.masked_invalid(_values(sweep, metric)[order])
            ax.fill_between(x, spread.min(1), spread.max(1), color=line["color"], alpha=0.2, lw=0)
        if diverged.any():
            rows += 1
            top = np.full(diverged.sum(), 1.015 - 0.035 * rows)
            look = {"color": line["color"], "markersize": 4, "transform": ax.get_xaxis_transform()}
            ax.plot(x[diverged], top, "x", **look)

    tried = np.concatenate([s.axes[name] for (s, _), name in zip(drawn, names, strict=True)])
    shown = np.concatenate([_values(sweep, metric).ravel() for sweep, _ in drawn])
    ax.set(xscale=_grid_scale(tried), yscale=_scale(shown[np.isfinite(shown)]))
    # Show every value tried, gaps included, and leave room for the rows of crosses.
    ax.update_datalim([(tried.min(), 1), (tried.max(), 1)], updatey=False)
    ax.set_ymargin(0.05 + 0.04 * rows)
    ax.autoscale_view()
    ax.grid(color="0.92")
    first = drawn[0][0]
    style.label_axes(ax, first.problem.name, ", ".join(dict.fromkeys(names)), _title(first, metric))
    notes = {
        "gap: never settles": metric == "settle_steps" and np.isnan(shown).any(),
        "× diverged": rows,
    }
    key = "   ".join(note for note, needed in notes.items() if needed)
    ax.set_title(key, loc="right", fontsize="small", color="0.35")
    style.legend(ax)
    return ax


def heatmap(sweep: Sweep, ax: Axes | None = None, *, metric: Metric | None = None) -> Axes:
    """A metric over two swept hyperparameters, with a star on the best; with seeds, the median."""
    x_name, y_name = _swept_names(sweep, 2)
    sweep = sweep.over_seeds()
    metric = _choose(metric, [sweep])
    (x, columns), (y, rows) = (np.unique(v, return_index=True) for v in sweep.axes.values())
    cells = np.ix_(columns, rows)
    values = np.ma.masked_invalid(_values(sweep, metric)[cells].T)

    ax = style.axes(ax)
    ax.set(xscale=_grid_scale(x), yscale=_grid_scale(y))
    edges = _edges(x), _edges(y)
    greys = colors.ListedColormap([_NEVER, _DIVERGED])
    ax.pcolormesh(*edges, sweep.diverged[cells].T, cmap=greys, vmin=0, vmax=1, rasterized=True)
    if values.count():
        shades = mpl.colormaps["viridis_r"]
        norm = _scale(values.compressed())
        mesh = ax.pcolormesh(*edges, values, cmap=shades, norm=norm, rasterized=True)
        bar = ax.figure.colorbar(mesh, ax=ax, label=_title(sweep, metric))
        if metric == "settle_steps":
            bar.ax.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
        best = sweep.settings(sweep.ranking()[0]).values()
        ax.plot(*best, "*", color="white", markeredgecolor=style.INK, ms=13, clip_on=False)
    style.label_axes(ax, evaluation.labelled(sweep.problem.name, sweep.stand_in), x_name, y_name)
    keys = {"diverged": _DIVERGED} | ({"never settles": _NEVER} if metric == "settle_steps" else {})
    style.legend(ax, [patches.Patch(color=shade, label=label) for label, shade in keys.items()])
    return ax


def _swept_names(sweep: Sweep, count: int) -> list[str]:
    names = [name for name in sweep.axes if name != "seed"]
    if len(names) != count:
        raise ValueError(
            f"sweep_curves draws one swept hyperparameter and heatmap two; this sweep has {names}"
        )
    return names


def _choose(metric: Metric | None, sweeps: list[Sweep]) -> Metric:
    if metric is None:
        settled = any(np.isfinite(sweep.over_seeds().settle_steps).any() for sweep in sweeps)
        return "settle_steps" if settled else "final_losses"
    if metric not in ("settle_steps", "final_losses"):
        raise ValueError(f'metric must be "settle_steps" or "final_losses", got {metric!r}')
    return metric


def _values(sweep: Sweep, metric: Metric) -> np.ndarray:
    """The metric, with NaN where there is nothing to draw, and clear of 0 for a log axis."""
    values = getattr(sweep, metric)
    if metric == "final_losses":
        values = np.where(np.abs(values) < _LOWEST_LOSS, _LOWEST_LOSS, values)
    return np.where(np.isfinite(values) & ~sweep.diverged, values, np.nan)


def _title(sweep: Sweep, metric: Metric) -> str:
    if metric == "settle_steps":
        return f"steps to settle under {sweep.problem.threshold:g}"
    return f"loss after {sweep.steps:,} steps"


def _scale(values: np.ndarray) -> str:
    wide = values.size and values.min() > 0 and values.max() >= 20 * values.min()
    return "log" if wide else "linear"


def _grid_scale(values: np.ndarray) -> str:
    """Evenly spaced settings were meant for a linear axis, however wide their range."""
    gaps = np.diff(np.unique(values))
    even = len(gaps) > 1 and np.allclose(gaps, gaps[0], rtol=1e-2, atol=0)
    return "linear" if even else _scale(values)


def _edges(centres: np.ndarray) -> np.ndarray:
    """Cell borders halfway between the values, as the axis shows them."""
    log = _grid_scale(centres) == "log"
    shown = np.log(centres) if log else centres
    gaps = np.diff(shown) if len(shown) > 1 else np.maximum(np.abs(shown), 1e-3)
    edges = np.concatenate(
        [shown[:1] - gaps[0] / 2, shown + np.append(gaps, gaps[-1])[: len(shown)] / 2]
    )
    return np.exp(edges) if log else edges
