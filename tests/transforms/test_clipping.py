"""`clip_by_global_norm` over the whole range of each dtype."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxopt_lessons as jl
from jaxopt_lessons.transforms.clipping import compute_global_norm
from tests.support import apply_step, flatten_to_float64

pytestmark = [pytest.mark.contract, pytest.mark.usefixtures("quick_compiles", "standard_promotion")]


def clip_gradients(gradients, max_norm=1.0):
    return jl.clip_by_global_norm(max_norm).update(gradients, optax.EmptyState())[0]


@pytest.mark.parametrize(
    ("size", "dtype"), [(300, "float16"), (1e20, "float32"), (3e38, "bfloat16")]
)
def test_clipping_does_not_overflow(size, dtype):
    gradients = jnp.full(4, size, dtype)
    np.testing.assert_allclose(flatten_to_float64(clip_gradients(gradients)), 0.5, rtol=1e-6)
    for clip_mode in ("clipnorm", "global_clipnorm"):
        tx = jl.presets.keras.SGD(1.0, **{clip_mode: 1.0})
        params = jnp.zeros_like(gradients)
        np.testing.assert_allclose(
            flatten_to_float64(apply_step(tx, params, tx.init(params), gradients)[0]), -0.5, 1e-6
        )


@settings(max_examples=200)
@given(st.integers(-120, 126), st.integers(-60, 20), st.integers(0, 99))
def test_clipping_follows_float64_over_the_whole_range(exponent, ratio, seed):
    exact = np.random.default_rng(seed).uniform(1, 2, 8) * 2.0**exponent
    limit = 2.0 ** np.clip(exponent + ratio, -120, 126)
    actual = jax.jit(clip_gradients)([x.astype("float32") for x in np.split(exact, 2)], limit)
    expected = exact * min(1, limit / np.linalg.norm(exact))
    np.testing.assert_allclose(flatten_to_float64(actual), expected, rtol=1e-6)


@pytest.mark.parametrize("max_norm", [0, 1, np.inf])
def test_clipping_zeros(max_norm):
    assert clip_gradients(jnp.zeros(3), max_norm).tolist() == [0, 0, 0]


@pytest.mark.parametrize("nonfinite", [np.nan, np.inf])
def test_clipping_propagates_a_nonfinite_gradient(nonfinite):
    assert np.isnan(clip_gradients(jnp.array([1, nonfinite]))[1])


def test_the_norm_of_a_zero_gradient_and_a_constant_zero():
    """The compiler sees that a frozen leaf is 0, and may reorder the products of its norm."""

    def compute_norm(gradient):
        return compute_global_norm([jnp.zeros((4, 8)), gradient]).in_units

    assert jax.jit(compute_norm)(jnp.zeros(8)) == 0
