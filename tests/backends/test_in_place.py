"""The in-place form of a step equals the `step` of its rule."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxopt_lessons as jl
from jaxopt_lessons.engine.rule import RULE_CLASSES
from jaxopt_lessons.presets.variants import KerasScheduleFree
from jaxopt_lessons.rules.adadelta import AdaDelta
from jaxopt_lessons.rules.adan import Adan
from jaxopt_lessons.rules.lion import Lion
from jaxopt_lessons.rules.rmsprop import RMSProp
from jaxopt_lessons.rules.schedule_free import ScheduleFreeAdamW
from tests.support import collect_updates, flatten_to_float64, generate_tree, run_steps_jitted

pytestmark = pytest.mark.usefixtures("quick_compiles")

DECAYS = st.floats(0, 0.999)
EPSILONS = st.sampled_from([1e-12, 1e-6, 1.0])
SCHEDULE_FREE_FIELDS = {"b1": st.floats(0.1, 1), "b2": DECAYS, "eps": EPSILONS}
FIELDS = {
    AdaDelta: {"rho": DECAYS, "eps": EPSILONS},
    Lion: {"b1": DECAYS, "b2": DECAYS},
    RMSProp: {
        "decay": DECAYS,
        "eps": EPSILONS,
        "momentum": DECAYS,
        "eps_in_sqrt": st.booleans(),
        "nesterov": st.just(True),
    },
    Adan: {"b1": DECAYS, "b2": DECAYS, "b3": DECAYS, "eps": EPSILONS},
    ScheduleFreeAdamW: SCHEDULE_FREE_FIELDS | {"keep_average": st.booleans()},
    KerasScheduleFree: SCHEDULE_FREE_FIELDS,
}


def test_every_rule_that_declares_a_step_name_is_listed():
    assert {cls for cls in RULE_CLASSES.values() if vars(cls).get("step_name")} == set(FIELDS)


@pytest.mark.parametrize("cls", FIELDS)
@given(data=st.data(), seed=st.integers(0, 999))
def test_the_cpu_backend_matches_the_reference_backend(cls, data, seed):
    tx = jl.from_rule(cls(0.1, **data.draw(st.fixed_dictionaries(FIELDS[cls]))))

    def run_on_backend(name):
        with jax.enable_x64(), jl.use_backend(name):
            inputs = generate_tree(seed, "float64"), generate_tree(seed + 1, "float64", steps=30)
            return flatten_to_float64(run_steps_jitted(tx, *inputs))

    actual, expected = run_on_backend("cpu"), run_on_backend("reference")
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)


class TwoForms(jl.Rule):
    """Its two forms differ, so that the update shows which one ran."""

    def step(self, grad, slots, t):
        return grad

    def step_in_place(self, grad, slots, t):
        return 2 * grad


class InheritedStep(TwoForms):
    pass


class OverriddenStep(TwoForms):
    def step(self, grad, slots, t):
        return 3 * grad


@pytest.mark.parametrize(
    ("cls", "backend", "expected"),
    [
        (TwoForms, "reference", -1),
        (TwoForms, "cpu", -2),
        (InheritedStep, "cpu", -2),
        (OverriddenStep, "cpu", -3),
    ],
)
def test_the_cpu_backend_calls_step_in_place_unless_step_is_overridden(cls, backend, expected):
    with jl.use_backend(backend):
        assert collect_updates(jl.from_rule(cls(1.0)), jnp.ones(1)) == expected


@pytest.mark.parametrize("cls", FIELDS)
def test_a_subclass_that_overrides_step_has_no_in_place_form(cls):
    subclass = type(f"Custom{cls.__name__}", (cls,), {"step": cls.step})
    assert subclass.step_name is None
    assert subclass.step_in_place is jl.Rule.step_in_place


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("b1", "b2"), [(0.9, 0.99), (0.95, 0.98), (0.9, 0.5)])
def test_lion_with_half_precision_state_has_the_signs_of_the_paper(dtype, b1, b2):
    tx, params = jl.lion(1.0, b1, b2, dtype, weight_decay=0), jnp.zeros(2**16)
    state, rng = tx.init(params), np.random.default_rng(0)
    for _ in range(20):
        grads, old = rng.normal(size=params.shape).astype("float32"), flatten_to_float64(state.mu)
        updates, state = tx.update(grads, state, params)
        interpolation = b1 * old + (1 - b1) * grads
        # Exclude the elements whose sign depends on float32 rounding or on subnormals.
        is_unambiguous = (np.abs(interpolation) > 1e-6) & (np.abs(old) > 1e-4)
        np.testing.assert_array_equal(
            np.asarray(updates)[is_unambiguous], -np.sign(interpolation)[is_unambiguous]
        )
        np.testing.assert_allclose(
            flatten_to_float64(state.mu), b2 * old + (1 - b2) * grads, 0.02, 1e-6
        )
