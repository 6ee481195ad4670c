"""Wrong steps that learners write. A solution that gives the same numbers has the same fault."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxopt_lessons.lessons.exercises.catalogue import Exercise, Trial

Step = Callable[..., tuple[Any, ...]]

_MOMENTUM: dict[str, Step] = {
    "This is Sutskever's form, with lr inside the velocity. Keep lr out of the velocity, and "
    "apply it when you move the parameter.": (
        lambda p, g, v, lr, mu: (p - (mu * v + lr * g), mu * v + lr * g)
    ),
    "This is Sutskever's form, with lr and the minus sign inside the velocity. Keep both out of "
    "the velocity, and apply them when you move the parameter.": (
        lambda p, g, v, lr, mu: (p + (mu * v - lr * g), mu * v - lr * g)
    ),
    "lr is applied twice: inside the velocity, as in Sutskever's form, and again in the step.": (
        lambda p, g, v, lr, mu: (p - lr * (mu * v + lr * g), mu * v + lr * g)
    ),
    "The parameter moves by the old velocity. Update the velocity first, then use the new one.": (
        lambda p, g, v, lr, mu: (p - lr * v, mu * v + g)
    ),
    "The parameter moves by the gradient. It should move by the new velocity.": (
        lambda p, g, v, lr, mu: (p - lr * g, mu * v + g)
    ),
    "The gradient is scaled by (1 − momentum), as in Adam. Here it is added whole.": (
        lambda p, g, v, lr, mu: (p - lr * (mu * v + (1 - mu) * g), mu * v + (1 - mu) * g)
    ),
    "This is Nesterov's form, which looks one step ahead. Move by the new velocity itself.": (
        lambda p, g, v, lr, mu: (p - lr * (g + mu * (mu * v + g)), mu * v + g)
    ),
    "The velocity has the wrong sign. Add the gradient to it, then step against it.": (
        lambda p, g, v, lr, mu: (p + lr * (mu * v - g), mu * v - g)
    ),
    "momentum multiplies the gradient. It should multiply the old velocity.": (
        lambda p, g, v, lr, mu: (p - lr * (v + mu * g), v + mu * g)
    ),
    "The old velocity is dropped, so this is plain descent.": (
        lambda p, g, v, lr, mu: (p - lr * g, g)
    ),
}


def _root(mean: Any, eps: float) -> Any:
    return np.sqrt(mean + eps)


def _average(old: Any, x: Any, decay: float) -> Any:
    return decay * old + (1 - decay) * x**2


def _sum(old: Any, x: Any, decay: float) -> Any:
    return old + x**2


def _rmsprop(
    *arguments: Any, root: Callable = _root, gather: Callable = _average, stale: bool = False
) -> tuple[Any, ...]:
    p, g, old, lr, decay, eps = arguments
    new = gather(old, g, decay)
    return p - lr * g / root(old if stale else new, eps), new


def _adagrad(*arguments: Any, **fault: Any) -> tuple[Any, ...]:
    *others, eps = arguments
    return functools.partial(_rmsprop, gather=_sum)(*others, 0.9, eps, **fault)


def _adadelta(
    *arguments: Any,
    root: Callable = _root,
    top: Callable | None = None,
    gather: Callable = _average,
    stale: bool = False,
) -> tuple[Any, ...]:
    p, g, old, steps, rho, eps = arguments
    new = gather(old, g, rho)
    delta = -g * (top or root)(steps, eps) / root(old if stale else new, eps)
    return p + delta, new, gather(steps, delta, rho)


def _outside(mean: Any, eps: float) -> Any:
    return np.sqrt(mean) + eps


_ANY_ROOT: dict[str, dict[str, Any]] = {
    "eps is misplaced: it is added after the square root. Add it under the root.": {
        "root": _outside
    },
    "eps is missing. Add it under the square root.": {"root": lambda mean, eps: np.sqrt(mean)},
    "The square root is missing.": {"root": lambda mean, eps: mean + eps},
    "The step divides by the old state. Take in the new gradient first.": {"stale": True},
}
_ANY_AVERAGE: dict[str, dict[str, Any]] = {
    "The two weights of the average are swapped. The old value gets the decay factor.": {
        "gather": lambda old, x, decay: _average(old, x, 1 - decay)
    },
    "The average lacks the factor (1 − decay) on the new square.": {
        "gather": lambda old, x, decay: decay * old + x**2
    },
    "The squares are summed, as in AdaGrad. Here they are averaged.": {"gather": _sum},
    "The gradient is not squared.": {"gather": lambda old, x, decay: decay * old + (1 - decay) * x},
}
_ADAGRAD: dict[str, dict[str, Any]] = {
    "The old sum is dropped. Add to it.": {"gather": lambda old, x, decay: x**2},
    "The gradient is not squared.": {"gather": lambda old, x, decay: old + x},
    "The squares are averaged, as in RMSProp. Here they are summed.": {"gather": _average},
}
_ADADELTA: dict[str, dict[str, Any]] = {
    "eps is missing from the top of the fraction, so the first step is zero and so are the rest.": {
        "top": lambda mean, eps: np.sqrt(mean)
    },
    "eps is misplaced on top of the fraction. Add it under the root.": {"top": _outside},
    "eps is misplaced below the fraction. Add it under the root.": {"root": _outside, "top": _root},
    "The fraction lacks its top, √(D + eps).": {"top": lambda mean, eps: 1.0},
}


def _corrected(average: Any, decay: float, n: int) -> Any:
    return average / (1 - decay**n)


def _uncorrected(average: Any, decay: float, n: int) -> Any:
    return average


def _adam(
    *arguments: Any,
    root: Callable = _outside,
    gather: Callable = _average,
    blend: Callable = lambda old, g, b1: b1 * old + (1 - b1) * g,
    correct: tuple[Callable, Callable] = (_corrected, _corrected),
    stale: bool = False,
    keeps_corrected: bool = False,
) -> tuple[Any, ...]:
    p, g, old_m, old_e, n, lr, b1, b2, eps = arguments
    m, e = blend(old_m, g, b1), gather(old_e, g, b2)
    m_hat, e_hat = correct[0](m, b1, n), correct[1](old_e if stale else e, b2, n)
    return p - lr * m_hat / root(e_hat, eps), *((m_hat, e_hat) if keeps_corrected else (m, e))


def _both(correct: Callable) -> dict[str, Any]:
    return {"correct": (correct, correct)}


_ADAM: dict[str, dict[str, Any]] = {
    "The bias correction is missing. Divide m by 1 − b1**step, and E by 1 − b2**step.": _both(
        _uncorrected
    ),
    "E is not corrected. Divide it by 1 − b2**step.": {"correct": (_corrected, _uncorrected)},
    "m is not corrected. Divide it by 1 − b1**step.": {"correct": (_uncorrected, _corrected)},
    "The correction lacks its power: it is 1 − b1**step, and likewise for b2.": _both(
        lambda average, decay, n: _corrected(average, decay, 1)
    ),
    "step already starts at 1. Do not add 1 to it.": _both(
        lambda average, decay, n: _corrected(average, decay, n + 1)
    ),
    "The correction multiplies. It should divide.": _both(
        lambda average, decay, n: average * (1 - decay**n)
    ),
    "The corrected averages are returned. Use them for the step, and return the plain ones.": {
        "keeps_corrected": True
    },
    "eps is misplaced. Unlike RMSProp, Adam adds it after the square root.": {"root": _root},
    "eps is missing. Add it after the square root.": {"root": lambda mean, eps: np.sqrt(mean)},
    "The square root is missing.": {"root": lambda mean, eps: mean + eps},
    "The step divides by the old state. Take in the new gradient first.": {"stale": True},
    "The mean lacks the factor (1 − b1) on the gradient, so it is a sum, as in momentum.": {
        "blend": lambda old, g, b1: b1 * old + g
    },
}


def _newton_schulz(
    x: Any, a: float, b: float, c: float, square: Callable = lambda gram: gram @ gram
) -> tuple[Any]:
    gram = x @ x.T
    return (a * x + b * gram @ x + c * square(gram) @ x,)


def _on_square_matrices(wrong_gram: Callable) -> Step:
    """A mistake that gives numbers for a square matrix, and raises for any other."""

    def step(x: Any, a: float, b: float, c: float) -> tuple[Any]:
        if len(x) != len(x.T):
            return (np.full_like(x, np.inf),)
        gram = wrong_gram(x)
        return (a * x + b * gram @ x + c * gram @ gram @ x,)

    return step


_NEWTON_SCHULZ: dict[str, Step] = {
    "The powers are taken entry by entry. They are matrix products: write @, not * or **.": (
        lambda x, a, b, c: (a * x + b * x**3 + c * x**5,)
    ),
    "A is squared entry by entry. A·A is a matrix product: write A @ A.": (
        functools.partial(_newton_schulz, square=np.square)
    ),
    "A transpose is missing. A is X @ X.T.": _on_square_matrices(lambda x: x @ x),
    "A is X.T @ X, which belongs on the right of X. Take X @ X.T.": _on_square_matrices(
        lambda x: x.T @ x
    ),
    "The last term has one A. It needs two: A @ A @ X.": (
        functools.partial(_newton_schulz, square=lambda gram: gram)
    ),
    "The last term, c·A·A·X, is missing.": lambda x, a, b, c: _newton_schulz(x, a, b, 0),
    "The term with b is subtracted. Add it: b is negative already.": (
        lambda x, a, b, c: _newton_schulz(x, a, -b, c)
    ),
    "x is divided by its norm. That is done once, before the first step, and not here.": (
        lambda x, *abc: _newton_schulz(x / np.linalg.norm(x), *abc)
    ),
    "This takes five steps. Take one.": (
        lambda x, *abc: (functools.reduce(lambda y, _: _newton_schulz(y, *abc)[0], range(5), x),)
    ),
}


def _variants(step: Step, faults: dict[str, dict[str, Any]]) -> dict[str, Step]:
    return {advice: functools.partial(step, **fault) for advice, fault in faults.items()}


_STEPS: dict[str, dict[str, Step]] = {
    "sgd_momentum_step": _MOMENTUM,
    "adagrad_step": _variants(_adagrad, _ANY_ROOT | _ADAGRAD),
    "rmsprop_step": _variants(_rmsprop, _ANY_ROOT | _ANY_AVERAGE),
    "adadelta_step": _variants(_adadelta, _ANY_ROOT | _ANY_AVERAGE | _ADADELTA),
    "adam_step": _variants(_adam, _ADAM | _ANY_AVERAGE),
    "newton_schulz_step": _NEWTON_SCHULZ,
}


def wrong_answers(exercise: Exercise, trial: Trial) -> dict[str, Any]:
    """For each known mistake, the advice to give and what it would return in this trial."""
    given, right = trial.arrays, trial.expected
    one_output_wrong = {
        f"The old {name} is returned. Return the new one.": {name: given[name]} for name in right
    }
    if "param" in right:
        old, new = given["param"], right["param"]
        one_output_wrong = {
            "The sign is wrong, so the parameter moves uphill.": {"param": 2 * old - new},
            "The step is returned in place of the new parameter.": {"param": new - old},
        } | one_output_wrong
    answers: dict[str, Any] = {
        advice: list((right | wrong).values()) for advice, wrong in one_output_wrong.items()
    }
    for order in list(itertools.permutations(right))[1:]:
        advice = f"The outputs are swapped: they come as {', '.join(order)}."
        answers[f"{advice} Return {exercise.returns}."] = [right[name] for name in order]
    for advice, step in _STEPS[exercise.function].items():
        answers[advice] = step(*given.values(), *trial.settings.values())
    return answers
