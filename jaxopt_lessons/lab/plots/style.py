"""One look for every plot, and one colour for each optimizer."""

import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import colors
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from jaxopt_lessons.lab import evaluation

FIGURE_SIZE = (5.2, 3.6)
INK = "#222222"

# Two palettes made for colour-blind readers: Okabe and Ito's, then colours of Paul Tol's.
COLORS = {
    "sgd": "#333333",
    "descent": "#333333",
    "momentum": "#0072B2",
    "nesterov": "#56B4E9",
    "adagrad": "#009E73",
    "rmsprop": "#D55E00",
    "adadelta": "#CC79A7",
    "adam": "#E69F00",
    "adamw": "#332288",
    "amsgrad": "#117733",
    "adamax": "#999933",
    "adamaxw": "#666633",
    "nadam": "#AA4499",
    "nadamw": "#CC6677",
    "radam": "#44AA99",
    "lion": "#882255",
    "adabelief": "#6699CC",
    "yogi": "#997700",
    "adafactor": "#225555",
    "lamb": "#EE8866",
    "lars": "#77AADD",
    "schedule_free_adamw": "#994455",
    "schedule_free_sgd": "#004488",
    "prodigy": "#EE3377",
    "ademamix": "#663333",
    "adan": "#33BBEE",
    "rprop": "#AAAA00",
    "muon": "#AA3377",
    "soap": "#009988",
}
# Two colours this close in red, green and blue, each from 0 to 1, are hard to tell apart as lines.
_NEAR = 0.3
_DASHES = ["-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (8, 4)), (0, (1, 3))]


def color(label: str) -> str:
    """The colour of the optimizer that a label names first; other labels get a stable one.

    >>> color("RMSProp, η = 0.1") == color("rmsprop")
    True
    """
    plain = re.sub(r"schedule[-_ ]?free[-_ ]?", "schedule_free_", str(label).lower())
    for word in re.findall(r"(?:schedule_free_)?[a-z]+", plain):
        if word in COLORS:
            return COLORS[word]
    palette = list(COLORS.values())
    return palette[zlib.crc32(str(label).encode()) % len(palette)]


def styled[Result](
    results: Mapping[str, Result] | Result,
) -> Iterator[tuple[Result, dict[str, Any]]]:
    """Pairs each result with its line's keywords. Lines of like colour differ in dashes."""
    if isinstance(results, Sequence):
        raise TypeError('pass a dict from label to result, such as {"adam": run}, not a list')
    labelled = results if isinstance(results, Mapping) else {"": results}
    if not labelled:
        raise ValueError("there is nothing to plot: the dict of results is empty")
    drawn: list[tuple[np.ndarray, Any]] = []
    for label, result in labelled.items():
        shade = color(label)
        rgb = np.array(colors.to_rgb(shade))
        taken = [dashes for other, dashes in drawn if np.linalg.norm(other - rgb) < _NEAR]
        dashes = min(_DASHES, key=taken.count)
        drawn.append((rgb, dashes))
        name = evaluation.labelled(str(label), getattr(result, "stand_in", None))
        yield result, {"label": name, "color": shade, "linestyle": dashes, "linewidth": 1.6}


def axes(ax: Axes | None) -> Axes:
    """The given axes, or new ones."""
    return plt.subplots(figsize=FIGURE_SIZE, layout="constrained")[1] if ax is None else ax


def label_axes(ax: Axes, title: str, x: str, y: str) -> None:
    """Writes a title and axis labels as plain text, whatever characters they hold."""
    ax.set_title(title, loc="left", fontsize="medium", fontweight="bold", parse_math=False)
    ax.set_xlabel(x, parse_math=False)
    ax.set_ylabel(y, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)


def legend(ax: Axes, lines: Iterable[Artist] | None = None) -> None:
    """Lists the labelled lines under the axes, where the legend hides no data."""
    if lines is None:
        lines = [line for line in ax.lines if not str(line.get_label()).startswith("_child")]
    handles = [line for line in lines if line.get_label()]
    if not handles:
        return
    labels = [str(line.get_label()) for line in handles]
    box = ax.legend(
        handles,
        labels,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=4.2,
        borderpad=0,
        ncols=max(1, min(4, 66 // (max(map(len, labels)) + 6))),
        frameon=False,
        fontsize=9.5,
        columnspacing=1.2,
    )
    for text in box.get_texts():
        text.set_parse_math(False)


def reference_line(ax: Axes, level: float, label: str) -> None:
    """Draws a faint, labelled level to read curves against."""
    ax.axhline(level, color="0.55", linewidth=0.8, zorder=1.8)
    ax.annotate(
        label,
        (1, level),
        (0, 2),
        xycoords=("axes fraction", "data"),
        textcoords="offset points",
        ha="right",
        va="bottom",
        color="0.35",
        fontsize="small",
    )
