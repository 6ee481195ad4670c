"""The plugin of `test_optax_suite`: it replaces optax's transforms with this library's."""

import functools
import re

import jax
import optax
from optax._src import alias, combine, transform
from optax.transforms import _accumulation, _clipping, _combining, _conditionality

import jaxopt_lessons as jl

MODULES = optax, alias, combine, transform, _accumulation, _clipping, _combining, _conditionality
IMPLEMENTED = {name for name in jl.__all__ if callable(getattr(jl, name)) and hasattr(optax, name)}
NOT_IMPLEMENTED = {name for name in vars(alias) if hasattr(optax, name)} - IMPLEMENTED

# The cases that test a difference which docs/from-optax.md states.
DIFFERENCES = [
    # State is float32 for bfloat16 weights.
    r"test_explicit_dtype.*params_dtype='bfloat16', state_dtype=None",
    # State is complex if and only if the weights are.
    r"test_explicit_dtype.*params_dtype='complex64', state_dtype='b?float",
    r"test_explicit_dtype.*params_dtype=(?!'complex64')\S+ state_dtype='complex64'",
]
REPLACEMENTS = {name: getattr(jl, name) for name in IMPLEMENTED}
REPLACEMENTS["adadelta"] = functools.partial(
    jl.adadelta, rho=0.9
)  # the default here is the paper's


def pytest_configure():
    jax.config.update("jax_num_cpu_devices", 8)
    for name in IMPLEMENTED:
        original = getattr(optax, name)
        for module in MODULES:
            if getattr(module, name, None) is original:
                setattr(module, name, REPLACEMENTS[name])


def pytest_collection_modifyitems(items):
    def is_applicable(item):
        # Parameterized cases are numbered, and absl stores their arguments separately.
        case = f"{item.name} {getattr(item.cls, '_test_params_reprs', {}).get(item.name, '')}"
        differs = any(re.search(pattern, case) for pattern in DIFFERENCES)
        return not (differs or NOT_IMPLEMENTED.intersection(re.findall(r"opt_name\W+(\w+)", case)))

    items[:] = filter(is_applicable, items)
