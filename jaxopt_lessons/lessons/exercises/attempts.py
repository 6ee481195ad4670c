"""Loading and calling a learner's code, whatever it does."""

import _thread
import contextlib
import dataclasses
import importlib.machinery
import importlib.util
import io
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax.numpy as jnp
import numpy as np

from jaxopt_lessons.lessons.exercises.catalogue import Trial

PATIENCE_SECONDS = 20.0


@dataclasses.dataclass(frozen=True)
class Attempt:
    """What one call did: what it returned or raised, and which inputs it changed."""

    trial: Trial
    changed: list[str]
    result: Any = None
    error: BaseException | None = None

    @property
    def outputs(self) -> list[np.ndarray] | None:
        """The result as arrays of numbers, if it has the right number of them."""
        wanted = len(self.trial.expected)
        # A matrix written as a list of rows is one output.
        results = [self.result] if wanted == 1 else self.result
        if not isinstance(results, tuple | list) or len(results) != wanted:
            return None
        with contextlib.suppress(TypeError, ValueError):
            arrays = [np.asarray(output) for output in results]
            return [array.astype(float, casting="same_kind") for array in arrays]
        return None

    def gave(self, answers: Any) -> bool:
        """Whether the outputs equal the answers, to float32's precision on the change they make."""
        outputs = self.outputs
        if outputs is None:
            return False
        slack = self.trial.slack
        before = [self.trial.arrays[name] for name in self.trial.expected]
        return all(
            output.shape == old.shape
            and np.allclose(output - old, answer - old, 1e-4, slack + 1e-6 * np.abs(old), True)
            for output, answer, old in zip(outputs, answers, before, strict=True)
        )

    @property
    def passed(self) -> bool:
        return not self.changed and self.gave(self.trial.expected.values())


def attempt(solution: Callable[..., Any], trial: Trial) -> Attempt:
    """Calls a solution with NumPy arrays, which show changes in place, or else with JAX's."""
    first = _call(solution, trial, np.array)
    # JAX code may use what only JAX's arrays have, such as `.at`.
    if isinstance(first.error, AttributeError) and hasattr(jnp.zeros(()), first.error.name or ""):
        return _call(solution, trial, jnp.array)
    return first


def _call(solution: Callable[..., Any], trial: Trial, as_array: Callable[..., Any]) -> Attempt:
    inputs = {name: as_array(array) for name, array in trial.arrays.items()}
    settings = list(trial.settings.values())[: len(trial.settings) - trial.omitted]
    result, error = None, None
    try:
        result = solution(*inputs.values(), *settings)
    except (Exception, SystemExit) as raised:
        error = raised
    changed = [n for n, old in trial.arrays.items() if not np.array_equal(inputs[n], as_array(old))]
    return Attempt(trial, changed, result, error)


@contextlib.contextmanager
def beside(file: Path) -> Iterator[None]:
    """Lets a file import its neighbours, as a script can, at the top or inside a function."""
    with mock.patch("sys.path", [str(file.resolve().parent), *sys.path]):
        yield


def load(file: Path) -> dict[str, Any]:
    """Runs a Python file as a module, and returns what it defines."""
    if file.suffix == ".ipynb":
        raise ValueError(f"{file} is a notebook; copy your functions into a .py file")
    try:
        return _execute_module(file)
    except SyntaxError as error:
        if b"\0" in file.read_bytes():
            raise ValueError(f"{file} is not UTF-8 text; save it as UTF-8") from error
        where = f"{error.filename}, line {error.lineno}"
        source = (error.text or "").strip()
        raise ValueError(f"syntax error in {where}: {error.msg}\n    {source}".strip()) from error
    except (Exception, SystemExit) as error:
        raise ValueError(f"loading {file} raised {describe(error, str(file))}") from error


def _execute_module(file: Path) -> dict[str, Any]:
    """Executes `file` as a module with a `__spec__`, and returns its globals.

    `runpy.run_path` sets no `__spec__`, so extracting a traceback emits a DeprecationWarning.
    `loader.exec_module` writes a bytecode cache, which misses an edit within the same second.
    """
    loader = importlib.machinery.SourceFileLoader("<solution>", str(file))
    spec = importlib.machinery.ModuleSpec(loader.name, loader, origin=loader.path)
    module = importlib.util.module_from_spec(spec)
    module.__file__ = loader.path
    sys.modules[spec.name] = module  # `dataclasses` looks up the module of a class.
    try:
        exec(loader.source_to_code(file.read_bytes(), loader.path), vars(module))
    finally:
        del sys.modules[spec.name]
    return vars(module)


def describe(error: BaseException, filename: str) -> str:
    """An exception in one line, with the last line of the learner's file that it passed through."""
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == filename]
    where = f" on line {lines[-1]}" if lines else ""
    return f"{type(error).__name__}{where}: {error}".splitlines()[0].removesuffix(": ")


@contextlib.contextmanager
def supervised() -> Iterator[None]:
    """Silences the learner's prints and NumPy's warnings, and ends an endless loop."""
    timer = threading.Timer(PATIENCE_SECONDS, _thread.interrupt_main)
    with (
        Path(os.devnull).open("w", encoding="utf-8") as nowhere,
        contextlib.redirect_stdout(nowhere),
        mock.patch("sys.stdin", io.StringIO()),  # Or input() would wait at a hidden prompt.
        np.errstate(all="ignore"),
    ):
        # A shell's background job ignores Ctrl-C, and would ignore the timer's too.
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        timer.start()
        try:
            yield
        except KeyboardInterrupt:
            timer.join(0.1)
            if timer.is_alive():
                raise
            raise ValueError(
                f"your code was still running after {PATIENCE_SECONDS:g} seconds; "
                "look for an endless loop"
            ) from None
        finally:
            timer.cancel()
            signal.signal(signal.SIGINT, handler)
