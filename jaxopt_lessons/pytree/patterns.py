"""Selection of leaves by name. In a pattern, `*` matches any text."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Self

import jax

from jaxopt_lessons.pytree.dataclass import PyTree
from jaxopt_lessons.pytree.paths import format_names, normalize_path

Patterns = str | Iterable[str]


def normalize_patterns(patterns: Patterns) -> tuple[str, ...]:
    """One pattern or several, as a tuple of dotted patterns."""
    patterns = (patterns,) if isinstance(patterns, str) else tuple(patterns)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"Expected names such as '*.bias', got a {type(pattern).__name__}.")
    return tuple(map(normalize_path, patterns))


def match_pattern(pattern: str, name: str) -> tuple[str, ...] | None:
    """The text that each `*` matches, or None if `name` does not match. `*.bias` matches `bias`."""
    if "*" not in pattern:
        return () if pattern == name else None
    expression = "(.*)".join(map(re.escape, pattern.split("*")))
    match = re.fullmatch(expression, name)
    if match is None and pattern.startswith("*."):
        match = re.fullmatch(expression, f".{name}")
    return match.groups() if match else None


def select_names(
    patterns: Iterable[str], names: Iterable[str], *, required_by: str = ""
) -> set[str]:
    """The names that match any pattern. With `required_by`, a pattern with no match is an error."""
    all_names, selected = set(names), set()
    for pattern in patterns:
        candidates = all_names if "*" in pattern else all_names & {pattern}
        matches = {name for name in candidates if match_pattern(pattern, name) is not None}
        if required_by and not matches:
            raise ValueError(
                f"{required_by}: {pattern!r} matches none of {format_names(all_names)}."
            )
        selected |= matches
    return selected


@dataclasses.dataclass(frozen=True)
class PerLeafOption[Value]:
    """An option given as one value, a dict by pattern, or a function of `(name, leaf)`.

    Attributes:
        label: The name of the option in error messages.
        patterns: Pairs of pattern and value. The first match applies.
        default: The value, or the function, for a leaf that no pattern matches.
    """

    label: str
    patterns: tuple[tuple[str, Value | None], ...] = ()
    default: Value | Callable[[str, PyTree], Value | None] | None = None

    @classmethod
    def parse(cls, label: str, option: PyTree) -> Self:
        if isinstance(option, jax.Array):
            raise TypeError(f"{label} is static. List it in inject_hyperparams' static_args.")
        if not isinstance(option, Mapping):
            return cls(label, (), option)
        if invalid_keys := [key for key in option if not isinstance(key, str)]:
            raise TypeError(
                f"{label} takes patterns such as 'blocks.*' as keys, got {invalid_keys[0]!r}."
            )
        return cls(label, tuple((normalize_path(key), value) for key, value in option.items()))

    def get_value(self, name: str, leaf: jax.ShapeDtypeStruct) -> Value | None:
        """The value for one leaf, or None if there is none."""
        for pattern, value in self.patterns:
            if match_pattern(pattern, name) is not None:
                return value
        return self.default(name, leaf) if callable(self.default) else self.default

    def check_patterns(self, names: Collection[str]) -> None:
        """Raise an error for a pattern that matches no leaf, which is most likely misspelled."""
        if names:
            select_names((pattern for pattern, _ in self.patterns), names, required_by=self.label)
