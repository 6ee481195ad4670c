"""Run, sweep, compare and plot any optax transform. Needs the `lab` extra."""

from jaxopt_lessons.lab import plots, problems
from jaxopt_lessons.lab.comparisons import Tuned, compare, tune
from jaxopt_lessons.lab.evaluation import StandInWarning
from jaxopt_lessons.lab.outcomes import diverged, settle_step
from jaxopt_lessons.lab.problem import Problem
from jaxopt_lessons.lab.runs import Run, run
from jaxopt_lessons.lab.sweeps import Sweep, sweep

__all__ = [
    "Problem",
    "Run",
    "StandInWarning",
    "Sweep",
    "Tuned",
    "compare",
    "diverged",
    "plots",
    "problems",
    "run",
    "settle_step",
    "sweep",
    "tune",
]
