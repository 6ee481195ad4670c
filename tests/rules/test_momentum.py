"""`sgd_momentum_step`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import jaxopt_lessons as jl
from tests.support import flatten_to_float64, generate_tree, run_steps


@pytest.mark.parametrize("convert", [float, np.float64, lambda x: np.full((2, 3), x), jnp.float32])
def test_the_worked_example(convert):
    param, velocity = convert(1.0), convert(0.0)
    for grad, expected in [(0.5, (0.95, 0.5)), (0.5, (0.855, 0.95)), (-0.2, (0.7895, 0.655))]:
        param, velocity = jl.sgd_momentum_step(param, convert(grad), velocity, lr=0.1)
        np.testing.assert_allclose(param, expected[0], rtol=1e-6)
        np.testing.assert_allclose(velocity, expected[1], rtol=1e-6)
    assert type(param) is type(velocity) is type(convert(1.0))


@given(arrays.array_shapes(min_dims=0, min_side=0), st.floats(0, 1), st.floats(0, 1))
def test_numpy_input_keeps_float64_and_is_not_modified(shape, lr, momentum):
    inputs = np.random.default_rng(0).normal(size=(3, *shape))
    inputs.flags.writeable = False
    param, grad, velocity = inputs
    new_param, new_velocity = jl.sgd_momentum_step(param, grad, velocity, lr, momentum)
    np.testing.assert_array_equal(new_velocity, momentum * velocity + grad, strict=True)
    np.testing.assert_array_equal(new_param, param - lr * new_velocity, strict=True)


def test_zero_momentum_is_gradient_descent():
    assert jl.sgd_momentum_step(1.0, 0.5, 123.0, lr=0.5, momentum=0) == (0.75, 0.5)


def test_a_jitted_step_on_a_tree_equals_sgd():
    start, gradients = generate_tree(0), generate_tree(1, steps=5)
    params, velocity = start, jax.tree.map(jnp.zeros_like, start)
    for k in range(5):
        grads = {name: stack[k] for name, stack in gradients.items()}
        params, velocity = jax.jit(jl.sgd_momentum_step)(params, grads, velocity, 0.1, 0.8)
    expected, state = run_steps(jl.sgd(0.1, 0.8), start, gradients)
    np.testing.assert_allclose(
        flatten_to_float64((params, velocity)),
        flatten_to_float64((expected, state.trace)),
        atol=1e-6,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            (np.ones(3), np.ones((3, 1)), np.ones(3), 0.1),
            r"param has shape \(3,\), grad .*\(3, 1\)",
        ),
        ((np.ones(3), np.ones(3), 0.0, 0.1), r"velocity has shape \(\)"),
        (({"w": 1.0}, {"v": 1.0}, {"w": 0.0}, 0.1), r"only `grad` has \['v'\]"),
        ((1.0, 1.0, 0.0, -0.1), r"lr must be in \[0, inf\), got -0.1"),
        ((1.0, 1.0, 0.0, 0.1, 1.5), r"momentum must be in \[0, 1\], got 1.5"),
    ],
)
def test_invalid_input_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        jl.sgd_momentum_step(*arguments)
