"""Reads `PROBLEM [KEY=VALUE ...] OPTIMIZER [KEY=VALUE ...] ...`. Nothing is ever evaluated."""

import dataclasses
import difflib
import inspect
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from jaxopt_lessons import lab
from jaxopt_lessons.cli import values
from jaxopt_lessons.lessons import cast
from jaxopt_lessons.lessons.exercises import EXERCISES

_ALIASES = {
    "lr": "learning_rate",
    "rate": "learning_rate",
    "epsilon": "eps",
    "beta": "decay",
    "beta1": "b1",
    "beta2": "b2",
    "toy": "sigmoid_toy",
    "sigmoid": "sigmoid_toy",
    "valley": "narrow_valley",
    "matrix": "matrix_valley",
    **{exercise.function.replace("_", ""): name for name, exercise in EXERCISES.items()},
}
_ON_EVERY_PROBLEM = [
    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
    for name in ("noise", "jitter", "threshold")
]
# These take trees or functions, which cannot be typed as a word.
_NOT_WORDS = re.compile(r".*mask|assign|layer_axis|muon_weight_dimension_numbers")


@dataclasses.dataclass(frozen=True)
class Entrant:
    """An optimizer as the user named it. A setting with several values is an array."""

    label: str
    factory: Callable[..., Any]
    settings: dict[str, Any]


def choose(word: str, names: Collection[str], kind: str) -> str:
    """The name that a word means, whatever its case and hyphens.

    >>> choose("RMS-Prop", ["adam", "rmsprop"], "optimizer")
    'rmsprop'
    """
    known = {alias: name for alias, name in _ALIASES.items() if name in names}
    known |= {name.replace("_", ""): name for name in names}
    plain = re.sub(r"[-_\s]", "", word.casefold())
    if plain in known:
        return known[plain]
    close = difflib.get_close_matches(plain, known, 1)
    hint = f" Did you mean {known[close[0]]}?" if close else ""
    raise ValueError(f"unknown {kind} {word!r}.{hint} Choose from: {', '.join(names)}")


def parse(words: Sequence[str]) -> tuple[lab.Problem, list[Entrant]]:
    """The problem and the optimizers. A setting belongs to the name before it."""
    (name, typed), *optimizers = _group(words)
    make = lab.problems.PROBLEMS[choose(name, lab.problems.PROBLEMS, "problem")]
    keywords = [*inspect.signature(make).parameters.values(), *_ON_EVERY_PROBLEM]
    settings = _settings(typed, keywords, name)
    for key, value in settings.items():
        if not isinstance(value, int | float):
            raise ValueError(f"a problem's {key} must be one number")
    common = {p.name: settings.pop(p.name) for p in _ON_EVERY_PROBLEM if p.name in settings}
    problem = make(**settings)
    entrants = [_entrant(*optimizer) for optimizer in optimizers]
    return problem.replace(**common).checked(), list({e.label: e for e in entrants}.values())


def _group(words: Sequence[str]) -> list[tuple[str, list[tuple[str, str]]]]:
    text = unicodedata.normalize("NFKC", " ".join(words)).replace("−", "-")
    text = re.sub(r"[\[\]():;]", " ", text)
    text = re.sub(r"\s*(=|,|\.\.)\s*", r"\1", text)
    # A comma separates values in a list, unless a name follows it.
    text = re.sub(r",(?=[^\W\d]|$)", " ", text)
    groups: list[tuple[str, list[tuple[str, str]]]] = []
    for token in text.split():
        key, is_setting, value = token.partition("=")
        if not is_setting:
            groups.append((token, []))
        elif groups:
            groups[-1][1].append((key, value))
        else:
            raise ValueError(f"name a problem before the setting {token!r}")
    if not groups:
        raise ValueError(f"name a problem: {', '.join(lab.problems.PROBLEMS)}")
    return groups


def _entrant(word: str, typed: list[tuple[str, str]]) -> Entrant:
    if re.match(r"[-+.]?\d", word):
        raise ValueError(f"{word!r} needs a name and commas between values, as in lr=0.1,0.3")
    if word.lower() in values.CONSTANTS:
        raise ValueError(f"only numbers can be listed; for {word}, name the optimizer again")
    name = choose(word, cast.OPTIMIZERS, "optimizer")
    factory = cast.OPTIMIZERS[name]
    keywords = inspect.signature(factory).parameters.values()
    settings = _settings(typed, [p for p in keywords if not _NOT_WORDS.fullmatch(p.name)], name)
    label = " ".join([name, *(f"{key}={value}" for key, value in typed)])
    return Entrant(label, factory, settings)


def _settings(
    typed: list[tuple[str, str]], keywords: Iterable[inspect.Parameter], owner: str
) -> dict[str, Any]:
    known, settings = {keyword.name: keyword for keyword in keywords}, {}
    for word, text in typed:
        key = choose(word, known, f"{owner} setting")
        if key in settings:
            raise ValueError(f"{owner}'s {key} is given twice; list values as {word}=0.1,0.3")
        try:
            settings[key] = values.setting(text.lower(), known[key])
        except ValueError as error:
            raise ValueError(f"{owner} {word}={text}: {error}") from error
    return settings
