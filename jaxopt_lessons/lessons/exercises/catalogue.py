"""The exercises, and the trials that a solution must pass."""

import abc
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

import jaxopt_lessons as jl
from jaxopt_lessons.lessons import cast

SHAPES = [(1,), (), (3,), (2, 3), (2, 3, 2)]
MATRIX_SHAPES = [(2, 2), (2, 3), (4, 3), (1, 1)]

# The first column is the worked example of the momentum lesson; a later one has zero gradients.
_START = np.array([1.0, -2.0, 0.5, 0.0, 3.0, -0.25, 1.5, -1.0, 0.75, 2.0, -0.5, 0.125])
_GRADIENTS = np.array(
    [
        [0.5, -1.0, 0.0, 2.0, 0.1, -0.3, 4.0, -0.7, 0.02, 1.1, -2.5, 0.6],
        [0.5, 0.3, 0.0, -1.5, 0.2, -0.4, 1.0, 0.9, 0.03, -0.1, -0.5, 0.0],
        [-0.2, 0.8, 1.0, 0.25, -0.6, 0.0, -3.0, 0.4, 0.01, 0.7, 1.25, -0.9],
    ]
)


@dataclasses.dataclass(frozen=True)
class Trial:
    """One call of a solution, with the right answer.

    Attributes:
        step: The number of this step in its run, from 1.
        arrays: The parameter, the gradient and the state, by argument name.
        settings: The hyperparameters, by argument name.
        omitted: How many of the last settings are left to their defaults.
        expected: The new parameter and the new state, by argument name.
        slack: An error that is allowed in each number, beside float32's rounding of that number.
    """

    step: int
    arrays: dict[str, np.ndarray]
    settings: dict[str, float]
    omitted: int
    expected: dict[str, np.ndarray]
    slack: float = 0.0

    @property
    def shape(self) -> tuple[int, ...]:
        return next(iter(self.arrays.values())).shape


@dataclasses.dataclass(frozen=True)
class Exercise(abc.ABC):
    """A function to write.

    Attributes:
        function: The name to define.
        rule: The equations, as the starter file states them.
        defaults: The optional hyperparameters. A rate, if there is one, comes before them.
        settings: Hyperparameters to try. The first are the defaults; others expose mistakes.
    """

    function: str
    rule: tuple[str, ...]
    defaults: dict[str, float]
    settings: list[dict[str, float]]

    @property
    @abc.abstractmethod
    def arguments(self) -> list[str]:
        """The names of the arguments, in order."""

    @property
    @abc.abstractmethod
    def returns(self) -> str:
        """What to return, as Python would write it."""

    @abc.abstractmethod
    def trials(self) -> Iterator[Trial]:
        """Three steps for each shape and setting. Each starts from the right answer to the last."""

    @property
    def signature(self) -> str:
        written = (f"{a}={self.defaults[a]}" if a in self.defaults else a for a in self.arguments)
        return f"{self.function}({', '.join(written)})"


@dataclasses.dataclass(frozen=True)
class OptimizerStep(Exercise):
    """An optimizer's step. The right answers come from one of the library's optimizers.

    Attributes:
        slots: For each state argument, its field in the optimizer's state.
        factory: Takes the hyperparameters in order and makes the optimizer.
        is_counted: Whether the function is told the number of the step, after the state.
    """

    slots: dict[str, str]
    factory: Callable[..., Any]
    is_counted: bool = False

    @property
    def arguments(self) -> list[str]:
        return ["param", "grad", *self.slots, *["step"] * self.is_counted, *self.settings[0]]

    @property
    def returns(self) -> str:
        return f"({', '.join(f'new_{name}' for name in ['param', *self.slots])})"

    def trials(self) -> Iterator[Trial]:
        runs = [(settings, 0, self._run(settings)) for settings in self.settings]
        runs.append((self.settings[0], len(self.defaults), runs[0][2]))
        for shape in SHAPES:
            for settings, omitted, history in runs:
                for step, grad in enumerate(_GRADIENTS, 1):
                    # The union keeps the order of the signature: param, grad, then the state.
                    arrays = {"param": _START, "grad": grad} | history[step - 1]
                    expected = _cut(history[step], shape)
                    numbers = {"step": step, **settings} if self.is_counted else settings
                    yield Trial(step, _cut(arrays, shape), numbers, omitted, expected)

    def _run(self, settings: dict[str, float]) -> list[dict[str, Any]]:
        tx, param = self.factory(*settings.values()), jnp.asarray(_START)
        history = [(param, tx.init(param))]
        for grad in _GRADIENTS:
            param, state = history[-1]
            update, state = tx.update(jnp.asarray(grad), state, param)
            history.append((param + update, state))
        return [
            {"param": param} | {name: optax.tree.get(state, f) for name, f in self.slots.items()}
            for param, state in history
        ]


class NewtonSchulzStep(Exercise):
    """The right answers apply the polynomial to the singular values, and multiply no powers."""

    @property
    def arguments(self) -> list[str]:
        return ["x", *self.settings[0]]

    @property
    def returns(self) -> str:
        return "new_x"

    def trials(self) -> Iterator[Trial]:
        runs = [*((settings, 0) for settings in self.settings), (self.defaults, len(self.defaults))]
        for shape, (settings, omitted) in itertools.product(MATRIX_SHAPES, runs):
            (a, b, c), x = settings.values(), _cut({"x": _GRADIENTS[0]}, shape)["x"]
            x = 0.9 * x / np.linalg.norm(x)
            for step in (1, 2, 3):
                left, s, right = np.linalg.svd(x, full_matrices=False)
                new = left * (a * s + b * s**3 + c * s**5) @ right
                # Its terms cancel, and a GPU multiplies matrices with fewer digits than float32's.
                yield Trial(step, {"x": x}, settings, omitted, {"x": new}, slack=5e-3)
                x = new


def _cut(arrays: dict[str, Any], shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    size = math.prod(shape)
    return {name: np.array(array, float)[:size].reshape(shape) for name, array in arrays.items()}


_QUINTIC = {"a": 3.4445, "b": -4.775, "c": 2.0315}

EXERCISES: dict[str, Exercise] = {
    "momentum": OptimizerStep(
        "sgd_momentum_step",
        ("v ← momentum·v + g", "θ ← θ − lr·v"),
        {"momentum": 0.9},
        [{"lr": 0.1, "momentum": 0.9}, {"lr": 0.3, "momentum": 0.6}, {"lr": 0.5, "momentum": 0.0}],
        {"velocity": "trace"},
        jl.sgd,
    ),
    "adagrad": OptimizerStep(
        "adagrad_step",
        ("G ← G + g²", "θ ← θ − lr·g / √(G + eps)"),
        {"eps": 1e-8},
        [{"lr": 0.1, "eps": 1e-8}, {"lr": 0.3, "eps": 0.2}],
        {"sum_of_squares": "sum_of_squares"},
        lambda lr, eps: cast.textbook_adagrad(lr, eps=eps),
    ),
    "rmsprop": OptimizerStep(
        "rmsprop_step",
        ("E ← decay·E + (1 − decay)·g²", "θ ← θ − lr·g / √(E + eps)"),
        {"decay": 0.9, "eps": 1e-8},
        [{"lr": 0.1, "decay": 0.9, "eps": 1e-8}, {"lr": 0.3, "decay": 0.6, "eps": 0.2}],
        {"mean_square": "nu"},
        jl.rmsprop,
    ),
    "adadelta": OptimizerStep(
        "adadelta_step",
        (
            "E ← rho·E + (1 − rho)·g²",
            "Δ = −g·√(D + eps) / √(E + eps)",
            "D ← rho·D + (1 − rho)·Δ²",
            "θ ← θ + Δ",
        ),
        {"rho": 0.95, "eps": 1e-6},
        [{"rho": 0.95, "eps": 1e-6}, {"rho": 0.6, "eps": 0.2}],
        {"mean_square": "e_g", "mean_square_step": "e_x"},
        lambda rho, eps: jl.adadelta(rho=rho, eps=eps),
    ),
    "adam": OptimizerStep(
        "adam_step",
        (
            "m ← b1·m + (1 − b1)·g",
            "E ← b2·E + (1 − b2)·g²",
            "m_hat = m / (1 − b1ⁿ) and E_hat = E / (1 − b2ⁿ), where n is step, which starts at 1",
            "θ ← θ − lr·m_hat / (√E_hat + eps)",
        ),
        {"b1": 0.9, "b2": 0.999, "eps": 1e-8},
        [
            {"lr": 0.1, "b1": 0.9, "b2": 0.999, "eps": 1e-8},
            {"lr": 0.3, "b1": 0.6, "b2": 0.8, "eps": 0.2},
        ],
        {"mean": "mu", "mean_square": "nu"},
        jl.adam,
        is_counted=True,
    ),
    "newton_schulz": NewtonSchulzStep(
        "newton_schulz_step",
        (
            "A = X·Xᵀ, where X is the matrix x, already scaled, and need not be square",
            "X ← a·X + b·A·X + c·A·A·X, with matrix products",
        ),
        _QUINTIC,
        [_QUINTIC, {"a": 1.875, "b": -1.25, "c": 0.375}],
    ),
}

_PREAMBLE = '''"""Write these optimizer steps in NumPy or JAX, one at a time and in any order.

θ is param and g is grad. The other capitals, v and m are the state, in the order of the arguments.
Arrays may have any shape, but x is a matrix.
Return new arrays, and leave the inputs as they were.

Check your work with: jaxopt-lessons check THIS_FILE
"""

import numpy as np
'''


def starter() -> str:
    """The text of a file with an empty function for each exercise."""
    return _PREAMBLE + "".join(
        f'\n\ndef {exercise.signature}:\n    """Returns {exercise.returns}.\n\n'
        + "".join(f"    {line}\n" for line in exercise.rule)
        + '    """\n    raise NotImplementedError\n'
        for exercise in EXERCISES.values()
    )
