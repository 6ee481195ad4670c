"""Reading optimizer state: conversion, the weights to evaluate, and older formats."""

import jax
import optax

from jaxopt_lessons.checkpoint.records import convert_node
from jaxopt_lessons.pytree.dataclass import PyTree
from jaxopt_lessons.transforms.packing import pack_like, packing_disabled
from jaxopt_lessons.transforms.pairs import unpack_pairs


def convert_state(
    old: PyTree, tx: optax.GradientTransformation, params: optax.Params
) -> optax.OptState:
    """Return the state with which `tx` continues the run that left `old`. It is a copy.

    Arrays are matched by the names of their fields and by their paths, through chains and
    wrappers. They take the dtype and the sharding that `tx.init(params)` gives them. A field that
    is missing, left over or of another shape is an error. State does not hold the hyperparameters,
    so `tx` must be given those of the run.

    Args:
        old: optax's state for the same recipe, or ours with another `state_dtype` or packing, or
            in an older format. It may be the plain tree that orbax or Flax restores without a
            target.
        tx: The transform that continues the run.
        params: What you would pass to `tx.init`.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> params, peer = jnp.ones(2), optax.sgd(0.1, momentum=0.9)
    >>> _, old = peer.update(params, peer.init(params), params)
    >>> jl.convert_state(old, jl.sgd(0.1, momentum=0.9, state_dtype="bfloat16"), params).trace
    Array([1, 1], dtype=bfloat16)
    """
    if not hasattr(tx, "init"):
        raise TypeError(f"Call convert_state(old, tx, params). `tx` is a {type(tx).__name__}.")
    with packing_disabled(True):
        state = convert_node(unpack_pairs(old), tx.init(params), "state", params)
    return pack_like(jax.eval_shape(lambda: tx.init(params)), state)
