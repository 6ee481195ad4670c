"""Checks a solution, shows the first step that differs, and names the likely mistake."""

import dataclasses
import difflib
import inspect
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from jaxopt_lessons.lessons.exercises import attempts, mistakes
from jaxopt_lessons.lessons.exercises.attempts import Attempt
from jaxopt_lessons.lessons.exercises.catalogue import EXERCISES, Exercise, OptimizerStep


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The result for one exercise, with lines that explain it."""

    function: str
    status: Literal["right", "wrong", "not started", "missing"]
    lines: Sequence[str] = ()


def check_file(file: Path, names: Sequence[str] = tuple(EXERCISES)) -> list[Verdict]:
    """Runs a Python file and checks its solutions to the named exercises."""
    with attempts.beside(file):
        with attempts.supervised():
            defined = attempts.load(file)
        return _check_all(defined, names)


def _check_all(defined: dict[str, Any], names: Sequence[str]) -> list[Verdict]:
    others = set(defined) - {exercise.function for exercise in EXERCISES.values()}
    verdicts = []
    for exercise in (EXERCISES[name] for name in names):
        if callable(solution := defined.get(exercise.function)):
            verdicts.append(check(exercise, solution))
        else:
            close = difflib.get_close_matches(exercise.function, others, 1, cutoff=0.7)
            hints = [f"Is {name} meant to be {exercise.signature}?" for name in close]
            verdicts.append(Verdict(exercise.function, "missing", hints))
    return verdicts


def check(exercise: Exercise, solution: Callable[..., Any]) -> Verdict:
    """Checks one function.

    >>> def step(param, grad, velocity, lr, momentum=0.9):
    ...     return param - lr * velocity, momentum * velocity + grad
    >>> print(check(EXERCISES["momentum"], step).lines[-1])  # doctest: +ELLIPSIS
    Likely mistake: The parameter moves by the old velocity...
    """
    trials = list(exercise.trials())
    with attempts.supervised():
        tried = [attempts.attempt(solution, trial) for trial in trials]
        if all(isinstance(each.error, NotImplementedError) for each in tried):
            return Verdict(exercise.function, "not started")
        first = next((each for each in tried if not each.passed), None)
        if first is None:
            return Verdict(exercise.function, "right")
        lines = list(_show(exercise, solution, first))
        advice = next(_diagnose(exercise, solution, tried, first), None)
    hint = f"Likely mistake: {advice}" if advice else f"The rule is: {'; '.join(exercise.rule)}"
    return Verdict(exercise.function, "wrong", [*lines, hint])


def _show(exercise: Exercise, solution: Callable[..., Any], failed: Attempt) -> Iterator[str]:
    trial = failed.trial
    settings = ", ".join(f"{name}={value:g}" for name, value in trial.settings.items())
    yield f"First difference at step {trial.step}, with shape {trial.shape} and {settings}"
    yield "  given " + ", ".join(f"{name}={_text(a)}" for name, a in trial.arrays.items())
    if failed.error is not None:
        code = getattr(inspect.unwrap(solution), "__code__", None)
        yield f"  it raised {attempts.describe(failed.error, code.co_filename if code else '')}"
    elif failed.outputs is None:
        yield f"  expected {exercise.returns}, got {failed.result!r:.200}"
    else:
        for (name, expected), got in zip(trial.expected.items(), failed.outputs, strict=True):
            yield f"  new_{name}: expected {_text(expected)}, got {_text(got)}"


def _diagnose(
    exercise: Exercise, solution: Callable[..., Any], tried: list[Attempt], first: Attempt
) -> Iterator[str]:
    """Yields the explanations that fit, the most specific first."""
    if changed := list(dict.fromkeys(name for each in tried for name in each.changed)):
        yield (
            f"The input {' and the input '.join(changed)} changed in place. On a NumPy array, "
            "x -= y overwrites the caller's x; write x = x - y."
        )
    yield from _signature_faults(exercise, solution)
    if all(each.passed for each in tried if not each.trial.omitted):
        yield f"The defaults are missing or differ from {exercise.signature}."
    alike = [each for each in tried if each.trial.shape == first.trial.shape]
    yield from _known_mistakes(exercise, [each for each in alike if not each.trial.omitted])
    failing = {each.trial.shape for each in tried if not each.passed}
    if working := [each.trial.shape for each in tried if each.trial.shape not in failing]:
        remedy = "Check the order of the factors, and which of them is transposed."
        if isinstance(exercise, OptimizerStep):
            remedy = "Use arithmetic on whole arrays, with no indexing, len or sums."
        shapes = f"it works for {working[0]} but not for {first.trial.shape}"
        yield f"A shape is assumed: {shapes}. {remedy}"
    if first.error is not None:
        return
    if first.outputs is None:
        kind = "tuple" if len(first.trial.expected) > 1 else "array"
        yield f"It must return the {kind} {exercise.returns}."
    elif any(output.shape != first.trial.shape for output in first.outputs):
        yield "A shape is assumed: every output must have the shape of the inputs."
    usual = [each for each in alike if exercise.settings[0].items() <= each.trial.settings.items()]
    if all(each.passed for each in usual if not each.trial.omitted):
        names = ", ".join(exercise.settings[0])
        yield f"It is right only at the usual settings. One of {names} is fixed or misplaced."


def _signature_faults(exercise: Exercise, solution: Callable[..., Any]) -> Iterator[str]:
    signature = inspect.signature(solution)
    names = list(signature.parameters)
    if names != exercise.arguments and sorted(names) == sorted(exercise.arguments):
        yield f"The arguments are swapped. The order is {exercise.signature}."
    try:
        signature.bind(*exercise.arguments)
    except TypeError:
        yield f"The arguments must be those of {exercise.signature}."


def _known_mistakes(exercise: Exercise, tried: list[Attempt]) -> Iterator[str]:
    wrong_answers = [mistakes.wrong_answers(exercise, each.trial) for each in tried]
    for advice in wrong_answers[0]:
        if all(each.gave(wrong[advice]) for each, wrong in zip(tried, wrong_answers, strict=True)):
            yield advice


def _text(array: np.ndarray) -> str:
    numbers = np.array2string(array, separator=", ", formatter={"all": "{:.6g}".format})
    return " ".join(numbers.split())
