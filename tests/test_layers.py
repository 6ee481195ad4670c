"""Each package imports only from the layers below it, and rules contain no compiler workarounds."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

import jaxopt_lessons as jl

ROOT = Path(jl.__file__).parent
LAYERS = [
    *("pytree", "numerics", "backends", "engine", "rules", "transforms", "checkpoint", "presets"),
    *("lab", "lessons", "cli"),
]
TOP_LEVEL = "__init__"


def find_imported_layers(file):
    """The children of the package that `file` imports from, with `TOP_LEVEL` for its root."""
    package = ".".join(file.relative_to(ROOT.parent).parent.parts)
    names = []
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [f"{module}.{alias.name}" for alias in node.names]
    paths = [name.split(".")[1:] for name in names if name.split(".")[0] == jl.__name__]
    return {path[0] if path and path[0] in LAYERS else TOP_LEVEL for path in paths}


def test_every_package_is_a_layer():
    assert {file.parent.name for file in ROOT.glob("*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_from_lower_layers(layer):
    allowed = set(LAYERS[: LAYERS.index(layer) + 1])
    if layer in ("lab", "lessons", "cli"):
        allowed.add(TOP_LEVEL)
    imports = {file: find_imported_layers(file) for file in (ROOT / layer).rglob("*.py")}
    assert any(imports.values())
    assert not {file: layers - allowed for file, layers in imports.items() if layers - allowed}


def test_rules_contain_no_compiler_workarounds():
    pattern = re.compile(r"XLA|optimization_barrier|afresh|lax\.cond")
    matches = {
        file: pattern.findall(file.read_text("utf-8")) for file in (ROOT / "rules").rglob("*.py")
    }
    assert matches
    assert not {file: words for file, words in matches.items() if words}
