"""SOAP, against a float64 implementation of its paper."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxopt_lessons as jl
from tests.support import compute_relative_distance, flatten_to_float64, run_steps

pytestmark = pytest.mark.usefixtures("quick_compiles")


def run_reference_soap(w, gradients, learning_rate, b1, b2, decay, frequency, max_precond_dim):
    """Algorithms 3 and 4, where M stays unrotated. The first gradient only initializes the bases,
    and a refresh sorts them, as in the authors' code."""
    axes = [axis for axis in (0, 1) if w.shape[axis] <= max_precond_dim]
    m, v = np.zeros_like(w), np.zeros_like(w)
    statistics, q = [0, 0], [np.eye(size) for size in w.shape]
    for t, g in enumerate(gradients):
        step = 0
        if t > 0:
            m = b1 * m + (1 - b1) * g
            v = b2 * v + (1 - b2) * (q[0].T @ g @ q[1]) ** 2
            rotated = q[0].T @ m @ q[1] / (np.sqrt(v) + 1e-8)
            step = q[0] @ rotated @ q[1].T * np.sqrt(1 - b2**t) / (1 - b1**t)
        w = w - learning_rate * (step + decay * w)
        for axis in axes:
            statistics[axis] = b2 * statistics[axis] + (1 - b2) * (g @ g.T, g.T @ g)[axis]
            if t == 0:
                q[axis] = np.linalg.eigh(statistics[axis])[1][:, ::-1]
            elif t % frequency == 0:
                order = np.argsort(-np.diag(q[axis].T @ statistics[axis] @ q[axis]))
                q[axis] = np.linalg.qr(statistics[axis] @ q[axis][:, order])[0]
                v = v.take(order, axis)
    return w


# Where a rotated axis is more than one longer than the other, the first basis is not unique.
@pytest.mark.parametrize(
    ("shape", "max_precond_dim"), [((5, 5), 10), ((4, 5), 10), ((3, 9), 8), ((6, 4), 0)]
)
@settings(max_examples=5)
@given(
    b1=st.floats(0, 0.99),
    b2=st.floats(0.5, 0.999),
    frequency=st.integers(1, 10),
    seed=st.integers(0, 99),
)
def test_soap_follows_its_paper(shape, max_precond_dim, b1, b2, frequency, seed):
    start, *gradients = np.random.default_rng(seed).normal(size=(31, *shape))
    tx = jl.soap(
        0.01,
        b1,
        b2,
        weight_decay=0.1,
        precondition_frequency=frequency,
        max_precond_dim=max_precond_dim,
    )
    with jax.enable_x64():
        end, _ = jax.jit(run_steps)(tx, start, np.stack(gradients))
    expected = run_reference_soap(start, gradients, 0.01, b1, b2, 0.1, frequency, max_precond_dim)
    assert compute_relative_distance(end, expected, start) < 1e-9


def test_an_axis_above_max_precond_dim_has_no_preconditioner():
    state = jl.soap(0.1, max_precond_dim=8, state_dtype="bfloat16").init(jnp.ones((9, 8)))
    assert (state.left, state.q_left) == (None, None)
    assert (state.right.shape, state.q_right.dtype, state.nu.dtype) == (
        (1, 8, 8),
        "float32",
        "bfloat16",
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("size", [0, 1e-30, 1, 1e30])
def test_gradients_of_any_size_and_of_rank_one(dtype, size):
    gradients = jnp.full((25, 4, 7), size, dtype)
    end, state = run_steps(jl.soap(0.01, weight_decay=0), jnp.zeros((4, 7), dtype), gradients)
    assert np.isfinite(flatten_to_float64((end, state))).all()
    np.testing.assert_allclose(state.q_right[0].T @ state.q_right[0], np.eye(7), atol=1e-5)
    # The bound is 25 of Adam's largest steps.
    assert np.linalg.norm(flatten_to_float64(end)) <= (size > 0) * 25 * 0.01 * 28**0.5


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_results_match_one_device(axis_type):
    mesh = jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices("cpu")[:4])
    start, *gradients = np.random.default_rng(0).normal(size=(8, 8, 8)).astype("float32")
    tx = jl.soap(0.01, precondition_frequency=3)
    params = jax.device_put(start, jax.NamedSharding(mesh, jax.P("x")))
    stacked = jax.device_put(np.stack(gradients), jax.NamedSharding(mesh, jax.P(None, "x")))
    end, state = jax.jit(run_steps)(tx, params, stacked)
    assert (
        compute_relative_distance(end, run_steps(tx, start, np.stack(gradients))[0], start) < 1e-3
    )
    assert all(x.sharding.is_equivalent_to(params.sharding, 2) for x in (end, state.mu, state.nu))
