"""Checks of tree structures and shapes."""

import chex
import jax.numpy as jnp
import pytest

import jaxopt_lessons as jl


@pytest.mark.parametrize(
    "call",
    [
        lambda: jl.sgd(0.1).update(jnp.ones((7, 1)), jl.sgd(0.1).init(jnp.ones(7)), jnp.ones(7)),
        lambda: jl.sgd_momentum_step(jnp.ones(3), jnp.ones((3, 1)), jnp.ones(3), 0.1),
        lambda: jl.sgd_momentum_step([1.0], (1.0,), [1.0], 0.1),
    ],
)
def test_checks_ignore_chex_disable_asserts(call):
    chex.disable_asserts()
    try:
        with pytest.raises(ValueError, match="differ"):
            call()
    finally:
        chex.enable_asserts()
