"""Every backend agrees with the reference backend: on a CPU, and on a GPU where there is one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType

import jaxopt_lessons as jl
from jaxopt_lessons.backends import BACKENDS
from tests.support import (
    DISTINCT_RULES,
    TYPICAL_RULES,
    flatten_to_float64,
    run_steps,
)

# The leaves cover a quantized matrix, a group of equal shapes, and each dtype of weights.
LEAVES = [((128, 128), "float32"), ((64, 96), "bfloat16"), ((5,), "float16")]
LEAVES += 2 * [((7,), "float32")]
RECIPES = {
    **DISTINCT_RULES,
    "packed": lambda *args, **options: jl.packed(jl.adamw(*args, **options)),
    "readme": lambda *args, **options: jl.apply_if_finite(
        jl.MultiSteps(jl.chain(jl.clip_by_global_norm(1.0), jl.adamw(*args, **options)), 2), 5
    ),
}
DEVICE_BACKENDS = [
    pytest.param("cpu", "cpu", id="cpu"),
    pytest.param("cpu", "gpu", id="gpu"),
    pytest.param("cpu", "tpu", id="tpu", marks=pytest.mark.slow),
    pytest.param("gpu", "gpu", id="card", marks=pytest.mark.gpu),
]
QUICK_RECIPES = *TYPICAL_RULES, "readme"


def generate_leaves(seed, leading_shape=()):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=leading_shape + x).astype(jnp.dtype(dtype)) for x, dtype in LEAVES]


@functools.cache
def train(name, state_dtype, platform, backend):
    tx = RECIPES[name](0.01, weight_decay=0.1, state_dtype=state_dtype)
    with jax.default_device(jax.devices(platform)[0]), jl.use_backend(backend):
        return jax.jit(run_steps)(tx, generate_leaves(0), generate_leaves(1, (6,)))[0]


@pytest.mark.parametrize(("platform", "backend"), DEVICE_BACKENDS)
@pytest.mark.parametrize("state_dtype", [None, "int8"])
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK_RECIPES else pytest.mark.slow) for x in RECIPES]
)
def test_a_run_ends_at_the_reference_weights(name, state_dtype, platform, backend):
    actual = train(name, state_dtype, platform, backend)
    expected = train(name, state_dtype, "cpu", "reference")
    for leaf, reference, start in zip(actual, expected, generate_leaves(0), strict=True):
        # The last bit of float32 can flip a stochastic rounding, in a few elements.
        is_rounded = start.dtype != "float32" or (state_dtype == "int8" and start.size > 4096)
        # SOAP's eigenvectors amplify any rounding error, and a GPU has its own eigensolver.
        tolerance = 0.2 if name == "soap" else 0.03 if is_rounded else 1e-4
        difference = np.linalg.norm(flatten_to_float64(leaf) - flatten_to_float64(reference))
        distance = np.linalg.norm(flatten_to_float64(reference) - flatten_to_float64(start))
        assert difference <= tolerance * distance


@pytest.mark.parametrize(("platform", "backend"), DEVICE_BACKENDS)
def test_an_explicit_mesh_of_one_device(platform, backend):
    tx = jl.chain(jl.clip_by_global_norm(1.0), jl.lamb(0.01, state_dtype="int8"))
    params = [np.full(shape, 2, "float32") for shape in [(64, 128), *16 * [(2, 4)]]]
    mesh = jax.make_mesh((1,), ("x",), (AxisType.Explicit,), devices=jax.devices(platform)[:1])
    with jax.set_mesh(mesh), jl.use_backend(backend):
        params = jax.device_put(params, jax.P(None, "x"))
        updates, _ = jax.jit(tx.update)(params, tx.init(params), params)
    assert flatten_to_float64(updates).mean() == pytest.approx(-0.01 * 2, rel=0.01)


@functools.partial(jax.jit, static_argnums=0)
def compute_global_norm(backend, arrays):
    return BACKENDS[backend].compute_global_norm(arrays)


@pytest.mark.parametrize(
    ("platform", "backend"), [*DEVICE_BACKENDS, pytest.param("cpu", "reference", id="reference")]
)
@given(st.lists(st.integers(-120, 124), min_size=3, max_size=3), st.integers(0, 99))
def test_the_norm_is_that_of_float64_over_the_whole_range(platform, backend, exponents, seed):
    rng, shapes = np.random.default_rng(seed), [(3,), (4099,), (96, 128)]
    exact = [rng.uniform(1, 2, x) * 2.0**k for x, k in zip(shapes, exponents, strict=True)]
    arrays = jax.device_put([x.astype("float32") for x in exact], jax.devices(platform)[0])
    norm = compute_global_norm(backend, arrays)
    expected = np.linalg.norm(flatten_to_float64(exact))
    assert float(norm.unit) * float(norm.in_units) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("platform", "backend"), DEVICE_BACKENDS)
def test_the_norm_of_a_large_leaf_does_not_stall(platform, backend):
    """A sequential float32 sum of equal terms stops growing after 2**24 of them."""
    with jax.default_device(jax.devices(platform)[0]):
        norm = compute_global_norm(backend, [jnp.full(2**25, 3, "bfloat16")])
    assert float(norm.unit * norm.in_units) == pytest.approx(3 * 2**12.5, rel=1e-5)


@pytest.mark.parametrize(("platform", "backend"), DEVICE_BACKENDS)
def test_quantized_lion_does_not_move_without_gradients(platform, backend):
    """A GPU keeps subnormals, and a block of zeros is stored as the subnormal 2**-127."""
    tx = jl.lion(1e-3, weight_decay=0, state_dtype="int8")
    options = {"xla_cpu_ftz": False} if platform == "cpu" else {}
    with jax.default_device(jax.devices(platform)[0]), jl.use_backend(backend):
        run = jax.jit(run_steps, compiler_options=options)
        params, state = run(tx, jnp.ones(4096), jnp.zeros((1000, 4096)))
        momentum = jax.jit(jl.engine.decoded, compiler_options=options)(state.mu)
    assert (np.asarray(params) == 1).all()
    assert not np.asarray(momentum).view("uint32").any()
