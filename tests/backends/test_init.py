"""How a backend is selected."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import jaxopt_lessons as jl
from jaxopt_lessons.backends import BACKENDS

PARAMS = jnp.ones((64, 64))


@pytest.fixture(autouse=True)
def _use_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


class Spy(jl.Rule):
    """Its step is the index of the backend that runs it."""

    def step(self, grad, slots, t):
        return jnp.full_like(grad, list(BACKENDS.values()).index(slots.backend))


SPY = jl.from_rule(Spy(1.0))


def update_spy(params):
    return SPY.update(params, SPY.init(params), params)[0]


def get_backend_name(update):
    return list(BACKENDS)[-int(update(PARAMS)[0, 0])]


@pytest.mark.parametrize("update", [update_spy, jax.jit(update_spy)], ids=["eager", "jit"])
def test_an_override_is_part_of_the_cache_key_and_ends_with_its_block(update):
    assert get_backend_name(update) == "cpu"
    for name in BACKENDS:
        with jl.use_backend(name):
            assert get_backend_name(update) == name
            with jl.use_backend("reference"):
                assert get_backend_name(update) == "reference"
            assert get_backend_name(update) == name
    assert get_backend_name(update) == "cpu"


def test_an_override_inside_a_jitted_function():
    @jax.jit
    def update(params):
        with jl.use_backend("gpu"):
            return update_spy(params)

    assert get_backend_name(update) == "gpu"


@pytest.mark.parametrize(
    ("platform", "has_branch"), [("cpu", True), ("gpu", False), ("cuda", False), ("tpu", False)]
)
@pytest.mark.parametrize("tx", [jl.clip_by_global_norm(1.0), jl.lamb(0.1)], ids=["clip", "lamb"])
def test_the_mesh_of_the_arguments_selects_the_backend(tx, platform, has_branch):
    device = AbstractDevice("a device that this host lacks", None, platform)
    mesh = AbstractMesh((2,), ("x",), (AxisType.Auto,), abstract_device=device)
    params = jax.ShapeDtypeStruct((64, 64), "float32", sharding=jax.NamedSharding(mesh, jax.P()))
    traced = jax.jit(lambda x: tx.update(x, tx.init(x), x)).trace(params)
    assert ("cond[" in str(traced.jaxpr)) == has_branch


@pytest.mark.parametrize("name", ["cuda", "GPU", None, ["gpu"]])
def test_an_unknown_name_is_rejected(name):
    with pytest.raises(ValueError, match=r"name must be one of \('reference', 'cpu', 'gpu'"):
        jl.use_backend(name)
