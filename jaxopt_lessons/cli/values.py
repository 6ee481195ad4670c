"""Numbers, lists and paths as people type them. What has two readings gets a message."""

import inspect
import itertools
import math
import re
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import typer

from jaxopt_lessons.lab import sweeps
from jaxopt_lessons.lab.problem import require_count

RANGE_POINTS = 21
CONSTANTS = {"true": True, "false": False, "none": None}

_THOUSANDS = r"[+-]?[1-9]\d{{0,2}}({}\d{{3}})+".format


def number(text: str) -> float:
    """A finite number, in any form that Python's `float` reads."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{text!r} is not a finite number, such as 0.1 or 1e-3")
    return value


def count(text: str) -> int:
    """A whole number, written as 3000, 3e3, 3_000 or 3,000. 3.000 may be 3 or 3000."""
    text = text.strip()
    if re.fullmatch(_THOUSANDS(r"\."), text):
        raise ValueError(
            f"the dot in {text} is ambiguous; leave it out, as in {text.replace('.', '')}"
        )
    if re.fullmatch(_THOUSANDS(r"[,'’\s]"), text):
        text = re.sub(r"[,'’\s]", "", text)
    value = number(text)
    if not value.is_integer():
        raise ValueError(f"{text!r} is not a whole number")
    return int(value)


def setting(text: str, keyword: inspect.Parameter) -> Any:
    """The value for a keyword of a factory, of the kind that its default and annotation ask for.

    Several values to try are an array. A tuple is one value, as Prodigy's `betas` are.
    """
    default, annotation = keyword.default, keyword.annotation
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    kinds = set(typing.get_args(annotation)) if is_union else {annotation}
    if isinstance(default, bool):
        if text not in ("true", "false"):
            raise ValueError("it must be true or false")
        return CONSTANTS[text]
    if text == "none" and (default is None or types.NoneType in kinds):
        return None
    if "dtype" in keyword.name or typing.get_origin(annotation) is Literal:
        return text
    if isinstance(default, tuple):
        return _row(text, default)
    is_whole = kinds <= {int, types.NoneType} or keyword.name.endswith("_steps")
    return _numbers(text, is_whole)


def for_option(read: Callable[[str], Any]) -> Callable[[Any], Any]:
    """Makes a reader into a parser for Typer, which would drop a ValueError's message."""

    def parse(text: Any) -> Any:
        try:
            return read(str(text))
        except ValueError as error:
            raise typer.BadParameter(str(error)) from error

    return parse


def path(text: str | Path) -> Path:
    """A path, with `~` for the home folder. A shell leaves that alone in quotes and after `=`."""
    try:
        return Path(text).expanduser()
    except RuntimeError as error:
        raise typer.BadParameter(f"found no home folder for {text}; write ./{text}") from error


def _row(text: str, default: tuple[float, ...]) -> tuple[float, ...] | str:
    if text[:1].isalpha():
        return text.replace("-", "_")  # A name for the numbers, such as Muon's "polar_express".
    row = tuple(map(number, text.split(",")))
    if len(row) != len(default):
        raise ValueError(f"it takes {len(default)} numbers, such as {','.join(map(str, default))}")
    return row


def _numbers(text: str, is_whole: bool) -> Any:
    read = count if is_whole else number
    if ends := re.fullmatch(r"(.+?)\.\.(.+?)(?:x(.+))?", text):
        low, high, points = read(ends[1]), read(ends[2]), count(ends[3] or str(RANGE_POINTS))
        require_count("the number of values", points, sweeps.MAX_RUNS, least=2)
        wide = 0 < 20 * min(low, high) <= max(low, high)
        grid_arguments = float(low), float(high), points
        spread = np.geomspace(*grid_arguments) if wide else np.linspace(*grid_arguments)
        return np.unique(spread.round()) if is_whole else spread
    if "," not in text:
        return read(text)
    if is_whole and re.fullmatch(_THOUSANDS(","), text):
        if ",0" in text:  # No list has a number that starts with a zero.
            return count(text)
        one, several = text.replace(",", ""), text.replace(",", ".0,")
        raise ValueError(f"the comma is ambiguous; write a number as {one}, or a list as {several}")
    items = text.split(",")
    if re.fullmatch(_THOUSANDS(","), text) and ",0" in text:
        raise ValueError(f"the comma is ambiguous; leave it out, as in {text.replace(',', '')}")
    if not is_whole:
        _refuse_decimal_commas(items)
    return np.array([float(read(item)) for item in items])


def _refuse_decimal_commas(items: list[str]) -> None:
    """In much of the world 1,5 is one and a half. In 1,3,10 a comma can only separate."""
    gaps = np.diff([number(item) for item in items])
    is_in_order = (gaps > 0).all() or (gaps < 0).all()
    for left, right in itertools.pairwise(items):
        if not re.fullmatch(r"[+-]?\d+,\d+(e[+-]?\d+)?", f"{left},{right}"):
            continue
        # Nobody writes 1.1 as 1,10, but 0,10 is a usual way to write 0.1.
        stands_alone = len(items) == 2 and (int(left) == 0 or right not in ("10", "100"))
        is_odd_in_a_list = re.match(r"0\d", right) or ("e-" in right and int(left) > 1)
        if stands_alone or is_odd_in_a_list or not is_in_order:
            raise ValueError(
                f"the comma is ambiguous; write a decimal as {left}.{right}, "
                f"or a list as {left}.0,{right}"
            )
