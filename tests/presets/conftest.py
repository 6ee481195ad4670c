"""The real frameworks, in float64. Each fixture puts back the settings that it changes."""

import importlib
import importlib.util
import os
import sys
import types
from pathlib import Path

import jax
import pytest


def require(name):
    """The import spec of a framework. Without it a test skips, or with REQUIRE_PEERS=1 fails."""
    spec = importlib.util.find_spec(name)
    if spec is None:
        give_up = pytest.fail if os.environ.get("REQUIRE_PEERS") == "1" else pytest.skip
        give_up(f"{name} is not installed")
    return spec


@pytest.fixture(scope="module")
def torch32():
    require("torch")
    torch = importlib.import_module("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.random.fork_rng(devices=[]):
        yield torch
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def torch(torch32):
    torch32.set_default_dtype(torch32.float64)
    with jax.enable_x64():
        yield torch32
    torch32.set_default_dtype(torch32.float32)


@pytest.fixture(scope="module")
def timm(torch):
    """timm's module with RMSpropTF, loaded alone because the whole package needs torchvision."""
    package = types.ModuleType("timm_optim")
    package.__path__ = [str(Path(require("timm").origin).parent / "optim")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, package.__name__, package)
        yield importlib.import_module("timm_optim.rmsprop_tf")


@pytest.fixture(scope="module")
def transformers(torch32):
    for name in ("transformers", "accelerate", "peft"):
        require(name)
    # Once another test has loaded marimo, transformers takes this for a notebook and needs IPython.
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(sys.modules, "marimo", raising=False)
        importlib.import_module("transformers.trainer")
    return importlib.import_module("transformers")


@pytest.fixture(scope="module")
def keras(tmp_path_factory):
    require("keras")
    explicit = jax.config.jax_explicit_x64_dtypes
    with pytest.MonkeyPatch.context() as patch, jax.enable_x64(False):
        patch.setenv("KERAS_BACKEND", "jax")
        patch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
        keras = importlib.import_module("keras")
        keras.config.set_x64_mode("explicit_x64")
    keras.config.set_floatx("float64")
    # Keras mixes dtypes. The tests without it hold the presets to strict promotion.
    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
        yield keras
    keras.config.set_floatx("float32")
    jax.config.update("jax_explicit_x64_dtypes", explicit)
    with jax.enable_x64(False):
        keras.config.set_x64_mode("off")
