"""Settings for every test and doctest: strict promotion, eight CPU devices, seeded hypothesis."""

import contextlib
import os

import hypothesis
import jax
import pytest

import jaxopt_lessons as jl
from jaxopt_lessons.backends import BACKENDS

jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_num_cpu_devices", 8)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=20
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--backend", choices=BACKENDS, help="run every test under this backend")
    parser.addoption(
        "--keep-subnormals", action="store_true", help="do not flush subnormals, like a GPU"
    )


def pytest_configure(config):
    if config.getoption("keep_subnormals"):  # XLA reads this at the first compilation
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_ftz=false"


@pytest.fixture(scope="session", autouse=True)
def _use_requested_backend(request):
    name = request.config.getoption("backend")
    with jl.use_backend(name) if name else contextlib.nullcontext():
        yield
