"""Training recipes and loops that the tests of the transforms share."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_lessons as jl
from tests.support import flatten_to_float64, generate_tree

STEPS, LEARNING_RATE = 9, 0.05


def create_clipped_adamw(library, learning_rate):
    return library.chain(library.clip_by_global_norm(2.0), library.adamw(learning_rate))


# Each is a function of the library and the learning rate. `weight_ema` changes no update.
RECIPES = {
    "clip": create_clipped_adamw,
    "skip": lambda library, learning_rate: library.apply_if_finite(
        create_clipped_adamw(library, learning_rate), 2
    ),
    "accumulate": lambda library, learning_rate: library.MultiSteps(
        create_clipped_adamw(library, learning_rate), 2
    ),
    "all": lambda library, learning_rate: library.apply_if_finite(
        library.MultiSteps(
            library.chain(create_clipped_adamw(library, learning_rate), jl.weight_ema(0.9)),
            3,
            False,
        ),
        2,
    ),
    "no optimizer": lambda library, learning_rate: library.chain(
        library.clip_by_global_norm(learning_rate), library.trace(0.5)
    ),
}


def generate_run(dtype="float32"):
    return generate_tree(0, dtype), generate_tree(1, dtype, steps=STEPS)


def assert_close(actual, expected):
    np.testing.assert_allclose(
        flatten_to_float64(actual), flatten_to_float64(expected), rtol=1e-5, atol=2e-6
    )


def run_unit_gradients(tx, dtype, steps=400):
    """The params and state after `steps` gradients of 1 on 4,096 ones, at a constant loss."""

    def body(carry, _):
        updates, state = tx.update(jnp.ones_like(carry[0]), carry[1], carry[0], value=1.0)
        assert updates.dtype == dtype
        return (optax.apply_updates(carry[0], updates), state), None

    params = jnp.ones(4096, dtype)
    return jax.lax.scan(body, (params, tx.init(params)), length=steps)[0]


def measure_displacement(tx, dtype):
    return 1 - flatten_to_float64(run_unit_gradients(tx, dtype)[0]).mean()
