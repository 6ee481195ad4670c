"""The optimizers and the one extra problem that the lessons, commands and playground share."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxopt_lessons as jl
from jaxopt_lessons import lab

Factories = dict[str, Callable[..., Any]]

OPTIMIZERS: Factories = {
    **jl.OPTIMIZERS,
    "descent": jl.sgd,
    "momentum": functools.partial(jl.sgd, momentum=0.9),
    "nesterov": functools.partial(jl.sgd, momentum=0.9, nesterov=True),
}

# `jl.adagrad` follows optax, whose sum starts at 0.1. The textbook's starts at zero.
textbook_adagrad = functools.partial(jl.adagrad, initial_accumulator_value=0.0, eps=1e-8)


def slope(gradient: float = 1.0) -> lab.Problem:
    """An endless, even slope. Its gradient never changes, so it lays an optimizer's steps bare."""
    return lab.Problem(_height, jnp.zeros(()), data=float(gradient), name="even slope")


def _height(position: jax.Array, gradient: jax.Array) -> jax.Array:
    return gradient * position
