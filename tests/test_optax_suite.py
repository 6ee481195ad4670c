"""optax's own tests, run from its package, pass with this library's transforms substituted."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

MODULES = [
    *(f"optax._src.{name}_test" for name in ("alias", "float64", "sharding")),
    *(
        f"optax.transforms._{name}_test"
        for name in ("accumulation", "clipping", "combining", "conditionality")
    ),
]


@pytest.mark.slow
def test_the_tests_of_optax_pass(tmp_path):
    # optax may be installed inside this checkout, whose conftest.py is not for its tests.
    command = "-m pytest -q --noconftest -p no:cacheprovider -p tests.optax_plugin --pyargs"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    result = subprocess.run(
        [sys.executable, *command.split(), *MODULES],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr
    assert int(re.findall(r"(\d+) passed", result.stdout)[-1]) > 400
