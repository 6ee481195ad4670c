"""Hyperparameters as numbers, schedules and tracers."""

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import jaxopt_lessons as jl
from tests.support import collect_updates, generate_tree, run_steps


def test_hyperparameters_rounded_by_inject_hyperparams_raise():
    params = jnp.ones(3, "bfloat16")
    tx = optax.inject_hyperparams(jl.adam)(0.1)
    with pytest.raises(ValueError, match="hyperparam_dtype"):
        tx.update(params, tx.init(params), params)
    tx = optax.inject_hyperparams(jl.adam, hyperparam_dtype=jnp.float32)(0.25)
    assert tx.update(params, tx.init(params), params)[0].tolist() == 3 * [-0.25]


@pytest.mark.contract
def test_every_hyperparameter_accepts_a_schedule_indexed_from_zero():
    numbers = {"learning_rate": 0.1, "b1": 0.8, "b2": 0.9, "eps": 0.01, "weight_decay": 0.5}
    schedules = {k: optax.linear_schedule(v, v / 2, 5) for k, v in numbers.items()}
    data = generate_tree(0), generate_tree(1, steps=8)
    with jax.numpy_dtype_promotion("standard"):
        expected, _ = run_steps(optax.inject_hyperparams(optax.adamw)(**schedules), *data)
    chex.assert_trees_all_close(run_steps(jl.adamw(**schedules), *data)[0], expected, atol=1e-6)


@pytest.mark.usefixtures("quick_compiles")
def test_an_int_field_accepts_a_schedule_or_a_tracer():
    class WarmUp(jl.Rule):
        steps: int = 4

        def step(self, grad, slots, t):
            return grad * t / self.steps

    def create_optimizer(steps):
        return jl.from_rule(WarmUp(1.0, steps))

    for tx in (
        create_optimizer(4),
        create_optimizer(lambda count: 4),
        optax.inject_hyperparams(create_optimizer)(4),
    ):
        assert collect_updates(tx, jnp.ones(2)).tolist() == [-0.25, -0.5]
