"""Plots of runs and sweeps. Each draws on `ax`, or on new axes, and returns the axes.

Runs and sweeps are passed as a dict from label to result. The first word of a label picks the
colour, so "RMSProp" and "rmsprop, η = 0.1" look alike in every plot.
"""

from jaxopt_lessons.lab.plots.curves import losses, state, step_lengths
from jaxopt_lessons.lab.plots.grids import heatmap, sweep_curves
from jaxopt_lessons.lab.plots.landscape import contours, paths, race
from jaxopt_lessons.lab.plots.style import color

__all__ = [
    "color",
    "contours",
    "heatmap",
    "losses",
    "paths",
    "race",
    "state",
    "step_lengths",
    "sweep_curves",
]
