"""Two things that a fair record must know: which weights to score, and which rule really ran."""

import warnings
from typing import Any

import jax
import optax

import jaxopt_lessons as jl
from jaxopt_lessons.checkpoint.evaluation import has_average
from jaxopt_lessons.engine.optimizer import find_optimizers
from jaxopt_lessons.lab.problem import Problem
from jaxopt_lessons.rules.matrix.muon import Muon
from jaxopt_lessons.rules.matrix.soap import SOAP


class StandInWarning(UserWarning):
    """An optimizer for matrices found none, and ran another rule on every parameter."""


def keeps_average(state: Any) -> bool:
    """Whether the weights to score are an average in the state, and not those being stepped."""
    return any(map(_is_average, jax.tree.leaves(state, _is_average)))


def scored_params(state: Any, params: Any) -> Any:
    """The weights that one would ship: `jl.eval_params` if there is an average, else `params`."""
    if not keeps_average(state):
        return params
    for node in jax.tree.leaves(state, _is_average):
        if isinstance(node, optax.contrib.ScheduleFreeState):
            covers_all = len(jax.tree.leaves(node.z)) == len(jax.tree.leaves(params))
            return optax.contrib.schedule_free_eval_params(node, params) if covers_all else params
    return jl.eval_params(state, params)


def stand_in(tx: Any, problem: Problem) -> str | None:
    """Warns and returns "AdamW" if `tx` is Muon or SOAP and takes no parameter as a matrix."""
    optimizers = find_optimizers(tx)
    if len(optimizers) != 1 or not isinstance(rule := optimizers[0].settings.rule, Muon | SOAP):
        return None
    try:
        rules = optimizers[0].route_leaves(problem.start).values()
    except ValueError:  # The run itself reports it.
        return None
    if any(isinstance(x, Muon) or (isinstance(x, SOAP) and x.rotated_sides) for x in rules):
        return None
    name = "SOAP" if isinstance(rule, SOAP) else "Muon"
    has_matrix = any(leaf.ndim > 1 for leaf in jax.tree.leaves(problem.start))
    advice = "jl.describe shows each one's rule" if has_matrix else "matrix_valley has a matrix"
    message = f"{name} finds no matrix to work on in {problem.name}, so it runs as AdamW; {advice}"
    warnings.warn(message, StandInWarning, stacklevel=3)
    return "AdamW"


def labelled(label: str, stand_in: str | None) -> str:
    """A label for a table or a legend, which names the rule that ran in another's place."""
    return f"{label} (as {stand_in})".strip() if stand_in else label


def _is_average(node: Any) -> bool:
    return has_average(node) or isinstance(node, optax.contrib.ScheduleFreeState)
