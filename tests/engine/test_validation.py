"""The fields of a rule and the arguments of a factory are validated by their annotations."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxopt_lessons as jl
from jaxopt_lessons.engine import Range, static
from tests.support import apply_step, collect_updates


class Polynomial(jl.Rule):
    repeats: Annotated[int, Range(1)] = 2
    coefficients: tuple[float, ...] = (0.0, 2.0)
    negate: bool | None = None
    squash: Callable | None = None
    side: Literal["left", "right"] | None = None
    floor: float = static(0.0)

    def step(self, grad, slots, t):
        for _ in range(self.repeats):
            grad = sum(c * grad**power for power, c in enumerate(self.coefficients) if c)
        grad = self.squash(grad) if self.squash else grad
        return (-1 if self.negate else 1) * (grad + self.floor if self.floor > 0 else grad)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jl.rmsprop(0.1, decay=1.5), r"RMSProp: decay must be in \[0, 1\), got 1.5"),
        (lambda: jl.adam(0.1, b2=1), r"b2 must be in \[0, 1\), got 1"),
        (lambda: jl.trace(2), r"trace: decay must be in \[0, 1\], got 2"),
        (lambda: jl.adam("1e-3"), "learning_rate must be a real number, got '1e-3'"),
        (lambda: jl.adam(None), "learning_rate must be a real number, got None"),
        (lambda: jl.adam(np.ones(3)), r"must be a scalar, got shape \(3,\)"),
        (lambda: jl.sgd(0.1, 0.9, nesterov="yes"), "nesterov must be True or False"),
        (lambda: jl.sgd(0.1, dampening=0.5), "dampening needs a momentum"),
        (lambda: jl.adam(0.1, state_dtype="float16"), "state_dtype must be one of"),
        (lambda: jl.adam(0.1, state_dtype=jnp.int16), "state_dtype must be one of"),
        (lambda: jl.adam(0.1, state_dtype="float64"), "needs jax_enable_x64"),
        (lambda: jl.adamw(0.1, mask={"w": np.ones(2)}), r"True or False at \['w'\]"),
        (lambda: jl.adadelta(mask=True, weight_decay_mask=True), "Give only one"),
        (lambda: jl.schedules.inverse_time_decay(0.1, -1), "decay_rate must be in"),
        (lambda: jl.from_rule(jl.Rule), "instance of a subclass of Rule"),
        (lambda: type("Mine", (jl.Rule,), {"learning_rate": 1}), "default of learning_rate, annot"),
        (lambda: jl.adam(jnp.complex64(1)), "hyperparam_dtype"),
        (lambda: jl.adam(0.1, betas=(0.9, 0.99)), r"adam\(\) got an unexpected keyword .*'betas'"),
        (lambda: jl.adam(0.1, mu_dtype="int32"), "the dtype of mu must be one of"),
        (lambda: jl.packed(jl.adam), "packed: tx must be an optax transform"),
    ],
)
def test_an_invalid_argument_raises(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


@pytest.mark.contract
def test_a_rule_may_have_a_callable_field_and_a_custom_range():
    class Squashed(jl.Rule):
        squash: Callable = jnp.tanh
        fraction: Annotated[Any, jl.engine.Range(0, 1, open_above=True)] = 0.5

        def step(self, grad, slots, t):
            return self.learning_rate * self.fraction * self.squash(grad)

    update = collect_updates(jl.from_rule(Squashed(1.0)), jnp.ones(1))
    np.testing.assert_allclose(update, -np.tanh(1) / 2, rtol=1e-6)


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, -12),
        ({"repeats": np.int64(1), "coefficients": [1, 0, 1]}, -10),
        ({"negate": True, "squash": jnp.sign, "floor": 0.5, "side": "left"}, 1.5),
    ],
)
def test_static_options(options, expected):
    tx = jl.from_rule(Polynomial(1.0, **options))
    assert jax.jit(apply_step)(tx, 0.0, tx.init(0.0), 3.0)[0] == expected
    assert hash(tx) == hash(jl.from_rule(Polynomial(1.0, **options)))


@pytest.mark.usefixtures("quick_compiles")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repeats": 0}, r"Polynomial: repeats must be in \[1, inf\), got 0"),
        ({"negate": "yes"}, "negate must be True or False"),
        ({"side": "up"}, "side must be one of"),
        ({"coefficients": {}}, "coefficients is static, so it must be hashable"),
    ],
)
def test_an_invalid_static_option_raises(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jl.from_rule(Polynomial(1.0, **options))
