"""The `slots` argument of `Rule.step`: its reductions, and the errors for its misuse."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lessons as jl
from tests.support import compute_first_update, generate_float32

PARAMS = {"layer": {"bias": jnp.ones(2), "kernel": jnp.ones(3)}}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda grad, slots: slots.typo, "reads the slot 'typo' but does not declare it"),
        (lambda grad, slots: setattr(slots, "typo", grad), "assigns the slot 'typo' but does not"),
        (lambda grad, slots: [setattr(slots, "mu", grad) for _ in "12"], "twice in one step"),
        (lambda grad, slots: setattr(slots, "mu", grad[:1]), r"the slot 'mu' the shape \(1,\)"),
        (lambda grad, slots: setattr(slots, "mu", grad * 1j), "is real, but its new value is comp"),
        (lambda grad, slots: setattr(slots, "param", grad), "'param' but may only read it"),
        (lambda grad, slots: grad.sum(), r"Faulty gives its step the shape \(\), not \(2,\)"),
        (lambda grad, slots: None, "Faulty gives its step the value None"),
    ],
)
def test_misuse_of_slots_raises(body, message):
    class Faulty(jl.Rule):
        def slots(self):
            return {"mu": jl.Slot()}

        def step(self, grad, slots, t):
            return body(grad, slots)

    tx = jl.from_rule(Faulty(0.1))
    with pytest.raises((AttributeError, ValueError, TypeError), match=message):
        tx.update(PARAMS, tx.init(PARAMS), PARAMS)


class Reducing(jl.Rule):
    """Stores g in `mu`, then returns `reduction(slots)` as the step of every element."""

    reduction: Callable | None = None

    def slots(self):
        return {"mu": jl.Slot()}

    def step(self, grad, slots, t):
        slots.mu = grad
        return jnp.broadcast_to(self.reduction(slots), grad.shape)


GRAD, PARAM = generate_float32(64, 80), generate_float32(64, 80, seed=1)
every_axes = pytest.mark.parametrize("axes", [None, (0,), (1,)], ids=str)


def assert_reduces_to(reduction, expected, scale=1.0):
    actual = -compute_first_update(jl.from_rule(Reducing(1.0, reduction)), PARAM, scale * GRAD)
    np.testing.assert_allclose(actual, np.broadcast_to(expected, GRAD.shape), rtol=1e-5)


@pytest.mark.contract
@pytest.mark.usefixtures("quick_compiles")
@every_axes
@pytest.mark.parametrize(
    ("method", "numpy_reduction"),
    [
        ("reduce_sum", np.sum),
        ("reduce_mean_square", lambda x, **options: np.mean(x**2, **options)),
        ("reduce_rms", lambda x, **options: np.mean(x**2, **options) ** 0.5),
    ],
    ids=["sum", "mean_square", "rms"],
)
def test_reductions_read_the_assigned_slots_and_match_numpy(method, numpy_reduction, axes):
    operand = np.asarray(GRAD, "float64") ** 2 + np.abs(PARAM)
    assert_reduces_to(
        lambda slots: getattr(slots, method)(lambda x: x.mu * x.grad + jnp.abs(x.param), axes),
        numpy_reduction(operand, axis=axes, keepdims=True),
    )


@pytest.mark.contract
@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100], ids=["underflow", "overflow"])
def test_reduce_rms_is_correct_when_the_squares_are_out_of_range(scale):
    expected = scale * np.mean(np.asarray(GRAD, "float64") ** 2) ** 0.5
    assert_reduces_to(lambda slots: slots.reduce_rms(lambda x: x.mu), expected, scale)


@pytest.mark.contract
@pytest.mark.usefixtures("quick_compiles")
@every_axes
@pytest.mark.parametrize(
    ("combine", "numpy_reduction"), [(jnp.add, np.sum), (jnp.maximum, np.max)], ids=["sum", "max"]
)
def test_afresh_provides_the_slots_the_rule_its_keywords_and_reduce(combine, numpy_reduction, axes):
    def reduce_afresh(slots):
        view = slots.afresh(offset=jnp.float32(2))
        operand = view.rule.learning_rate * view.mu * view.grad + jnp.abs(view.param) + view.offset
        return view.reduce(combine, operand, axes)

    operand = np.asarray(GRAD, "float64") ** 2 + np.abs(PARAM) + 2
    assert_reduces_to(reduce_afresh, numpy_reduction(operand, axis=axes, keepdims=True))


@pytest.mark.contract
def test_a_negative_axis_counts_from_the_end():
    expected = np.mean(np.asarray(GRAD, "float64") ** 2, axis=-1, keepdims=True) ** 0.5
    assert_reduces_to(lambda slots: slots.reduce_rms(lambda x: x.mu, [-1]), expected)


def test_reducing_another_shape_is_rejected():
    with pytest.raises(ValueError, match="takes only the shape of the gradient"):
        assert_reduces_to(lambda slots: slots.reduce_rms(lambda x: x.mu[:1]), 0)
