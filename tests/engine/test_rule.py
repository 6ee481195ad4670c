"""The `Rule` interface: each feature in a short rule, compared with NumPy or optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxopt_lessons as jl
from jaxopt_lessons.rules.adam import Adam
from tests.support import apply_step, flatten_to_float64, generate_tree, run_steps

pytestmark = pytest.mark.usefixtures("quick_compiles")

START, GRADIENTS = generate_tree(0), generate_tree(1, steps=5)


def assert_final_params(tx, expected):
    for each in (tx, jl.packed(tx)):
        np.testing.assert_allclose(
            flatten_to_float64(run_steps(each, START, GRADIENTS)[0]),
            flatten_to_float64(expected),
            1e-5,
        )


class RowAdaGrad(jl.Rule):
    """One sum of squares for each row of a matrix, and gradient descent for other leaves."""

    def slots(self):
        zeros = lambda param: jnp.zeros(len(param)) if param.ndim == 2 else None  # noqa: E731
        return {"rows": jl.Slot(zeros, squared=True, exact=True)}

    def step(self, grad, slots, t):
        if grad.ndim != 2:
            return self.learning_rate * grad
        slots.rows = slots.rows + (grad**2).sum(1)
        return self.learning_rate * grad / jnp.sqrt(slots.rows)[:, None]


def test_an_exact_slot_of_another_shape_stays_float32():
    tx = jl.from_rule(RowAdaGrad(0.1), state_dtype="bfloat16")
    g = np.asarray(GRADIENTS["kernel"])
    steps = g / np.sqrt((g**2).sum(2, keepdims=True).cumsum(0))
    bias = START["bias"] - 0.1 * GRADIENTS["bias"].sum(0)
    assert_final_params(tx, {"bias": bias, "kernel": START["kernel"] - 0.1 * steps.sum(0)})
    rows = tx.init(START).rows
    assert (rows["bias"], rows["kernel"].shape, rows["kernel"].dtype) == (None, (4,), "float32")


def test_a_slot_of_another_shape_is_validated():
    tx = jl.from_rule(RowAdaGrad(0.1))
    with pytest.raises(ValueError, match=r"state.rows has shape \(1,\), .* has shape \(4,\)"):
        tx.update(jnp.ones((4, 3)), tx.init(jnp.ones((1, 3))))


class Anchored(jl.Rule):
    """Gradient descent with a penalty on the distance from the initial params."""

    pull: float = 0.5

    def slots(self):
        return {"origin": jl.Slot(lambda param: param)}

    def step(self, grad, slots, t):
        return self.learning_rate * (grad + self.pull * (slots.param - slots.origin))


def test_a_slot_initialized_from_the_param_and_a_rule_that_reads_the_param():
    decay_factors = 0.95 ** np.arange(4, -1, -1)
    expected = {k: START[k] - 0.1 * np.tensordot(decay_factors, GRADIENTS[k], 1) for k in START}
    tx = jl.from_rule(Anchored(0.1))
    assert_final_params(tx, expected)
    with pytest.raises(ValueError, match="needs `params`"):
        tx.update(START, tx.init(START))


def test_a_slot_initialized_from_the_param_does_not_alias_it():
    tx, params = jl.from_rule(Anchored(0.1)), jnp.ones(3)
    _, state = jax.jit(apply_step, donate_argnums=(1, 2))(tx, params, tx.init(params), jnp.ones(3))
    assert state.origin.tolist() == [1, 1, 1]


class TrustRatio(jl.Rule):
    """LARS without momentum: the decay is inside the norm."""

    applies_decay = True

    def step(self, grad, slots, t):
        direction = grad + slots.weight_decay * slots.param
        ratio = jnp.linalg.norm(slots.param) / jnp.linalg.norm(direction)
        return self.learning_rate * ratio * direction


def test_a_rule_that_applies_its_own_decay():
    mask = {"bias": False, "kernel": True}
    optax_tx = optax.lars(0.1, 0.3, mask, trust_coefficient=1, momentum=0)
    tx = jl.from_rule(TrustRatio(0.1), weight_decay=0.3, mask=mask)
    assert_final_params(tx, run_steps(optax_tx, START, GRADIENTS)[0])


class AdaGradNorm(jl.Rule):
    """One sum of squares for the whole tree."""

    def slots(self):
        return {"total": jl.Slot(shared=True)}

    def summands(self, grad, slots, t):
        return {"squares": jnp.sum(grad**2)}

    def prepare(self, t, shared):
        shared.total = shared.total + shared.squares

    def step(self, grad, slots, prepared):
        return self.learning_rate * grad / jnp.sqrt(slots.total)


def test_a_sum_over_the_tree():
    totals = sum((np.asarray(g) ** 2).reshape(5, -1).sum(1) for g in GRADIENTS.values()).cumsum()
    expected = {k: START[k] - 0.1 * np.tensordot(totals**-0.5, GRADIENTS[k], 1) for k in START}
    assert_final_params(jl.from_rule(AdaGradNorm(0.1)), expected)


class SignumOrAdam(jl.Rule):
    """Signum for matrices, and another rule for biases."""

    other: jl.Rule = Adam(0.01)

    def slots(self):
        return {"trace": jl.Slot()}

    def route(self, name, param):
        return self.other if name.endswith("bias") or param.ndim < 2 else self

    def step(self, grad, slots, t):
        slots.trace = 0.9 * slots.trace + grad
        return self.learning_rate * jnp.sign(slots.trace)


class SignumOrNewAdam(SignumOrAdam):
    def route(self, name, param):
        return Adam(self.learning_rate / 10) if param.ndim < 2 else self


@pytest.mark.parametrize(
    "rule", [SignumOrAdam(0.1, Adam(lambda count: 0.01)), SignumOrNewAdam(0.1)]
)
def test_a_rule_that_routes_leaves_to_another(rule):
    optax_transforms = {"bias": optax.adam(0.01), "kernel": optax.signum(0.1)}
    with jax.numpy_dtype_promotion("standard"):
        expected, _ = run_steps(
            optax.partition(optax_transforms, {k: k for k in optax_transforms}), START, GRADIENTS
        )
    tx = jl.from_rule(rule)
    assert_final_params(tx, expected)
    state = tx.init(START)
    assert (state.trace["bias"], state.mu["kernel"], state.nu["bias"].shape) == (None, None, (3,))


def test_a_route_to_a_rule_with_undeclared_slots_raises():
    with pytest.raises(ValueError, match="routes 'bias' to Adam, whose slot 'mu' it lacks"):
        jl.from_rule(SignumOrNewAdam(0.1, TrustRatio(0.1))).init(START)
