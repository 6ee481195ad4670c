"""The module names under which released versions pickled their state classes."""

import sys
import types

from jaxopt_lessons.numerics.quantization import Coded
from jaxopt_lessons.transforms.averaging import WeightEmaState
from jaxopt_lessons.transforms.chain import RoundingState
from jaxopt_lessons.transforms.layout import Packed

_RELEASED_MODULES: dict[str, list[type]] = {
    "engine.buffers": [Packed],
    "engine.codes": [Coded],
    "links": [],
    "links.averaging": [WeightEmaState],
    "links.chain": [RoundingState],
}


def register_released_modules() -> None:
    """Make each old name importable, with only the classes that pickles refer to."""
    for name, classes in _RELEASED_MODULES.items():
        module = types.ModuleType(f"jaxopt_lessons.{name}")
        vars(module).update({cls.__name__: cls for cls in classes}, __path__=[])
        sys.modules[module.__name__] = module
