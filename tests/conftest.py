import jax
import pytest

import jaxopt_lessons as jl


@pytest.fixture(scope="module")
def quick_compiles():
    """Skip XLA's optimizations, for tests whose subject does not depend on them.

    It stays in effect until the end of the module, so tests that need the optimizations come first.
    """
    previous = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", previous)
    jax.clear_caches()


@pytest.fixture
def standard_promotion():
    """optax's own transforms mix integer counts with floats."""
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def enable_x64():
    with jax.enable_x64():
        yield


@pytest.fixture(scope="module")
def cpu_backend():
    """Override `--backend`, for tests of what only the CPU backend does."""
    with jl.use_backend("cpu"):
        yield
