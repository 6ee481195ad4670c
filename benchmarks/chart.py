"""A table of speedups as bars, which start from the peer's speed."""

import math

import numpy as np
from matplotlib.figure import Figure

FASTER, SLOWER = "#0072B2", "#D55E00"


def draw(ratios):
    """One panel for each column of the table."""
    rows = list(dict.fromkeys(row for column in ratios.values() for row in column))
    octaves = np.log2([1, *(ratio for column in ratios.values() for ratio in column.values())])
    lowest, highest = math.floor(octaves.min() - 0.6), math.ceil(octaves.max() + 0.6)
    figure = Figure(figsize=(4 + 3 * len(ratios), 1.2 + 0.3 * len(rows)), layout="constrained")
    panels = figure.subplots(1, len(ratios), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (title, column) in zip(panels, ratios.items(), strict=True):
        values = np.array(list(column.values()))
        places, colors = [rows.index(row) for row in column], np.where(values < 1, SLOWER, FASTER)
        bars = axes.barh(places, np.log2(values), color=colors)
        axes.bar_label(bars, [f"{value:.2f}" for value in values], padding=3)
        axes.axvline(0, color="black", linewidth=1)
        axes.set(title=title, xlabel="our speed over the peer's")
        axes.xaxis.set_major_formatter(lambda octave, _: f"{2.0**octave:g}×")
        axes.set_xticks(range(lowest, highest + 1))
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(left=False)
    panels[0].set_yticks(range(len(rows)), rows)
    panels[0].invert_yaxis()
    return figure
