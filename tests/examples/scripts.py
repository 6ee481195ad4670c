"""Running the example scripts from tests."""

import re
from pathlib import Path

import jax
import typer
from typer.testing import CliRunner

ROOT = Path(__file__).parents[2]


def invoke(script, *words):
    """Run a script's command line in this process, with JAX's default promotion of dtypes."""
    app = typer.Typer(rich_markup_mode=None)
    app.command()(script.main)
    with jax.numpy_dtype_promotion("standard"):
        return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def row(output, name):
    """The numbers on the last line of the output that starts with this name."""
    line = re.findall(rf"^ *{name}\b(.*)", output, re.MULTILINE)[-1]
    return [float(number) for number in re.findall(r"\d[\d.]*(?:e[-+]\d+)?", line)]
