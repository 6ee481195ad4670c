"""Optimizers compared fairly: each at its own best settings."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxopt_lessons.lab import outcomes, runs, sweeps
from jaxopt_lessons.lab.problem import Problem

# Six rates per factor of ten.
RATES = np.geomspace(1e-4, 10, 31)


@dataclasses.dataclass(frozen=True, eq=False)
class Tuned:
    """An optimizer at the best point of a grid. With seeds, the figures are medians.

    Attributes:
        settings: The best value of each swept hyperparameter.
        settle_step: When it settled there; infinity if no setting did.
        final_loss: Its last loss there.
        tail_loss: Its highest loss in the last few steps there.
        diverged: Whether even the best setting blew up.
        at_edge: Whether a best value is the lowest or highest tried, so a wider grid may do better.
        sweep: The whole grid, without loss curves.
        optimizer: The transform with the best settings.
    """

    settings: dict[str, float]
    settle_step: float
    final_loss: float
    tail_loss: float
    diverged: bool
    at_edge: bool
    sweep: sweeps.Sweep = dataclasses.field(repr=False)
    optimizer: Any = dataclasses.field(repr=False)

    @functools.cached_property
    def run(self) -> runs.Run:
        """A run at the best settings with the first seed, for plots."""
        seed = int(self.sweep.axes.get("seed", [0])[0])
        return runs.run(self.optimizer, self.sweep.problem, self.sweep.steps, seed=seed)

    @property
    def stand_in(self) -> str | None:
        """The name "AdamW" if Muon or SOAP found no matrix, and so ran as that."""
        return self.sweep.stand_in

    @property
    def settles(self) -> str:
        """The settle step as tables show it: a number, "never" or "diverged"."""
        return outcomes.describe_settling(self.settle_step, self.diverged)


def tune(
    factory: Callable[..., Any],
    problem: Problem,
    steps: int,
    *,
    seeds: int | Sequence[int] | None = None,
    **hyperparameters: Any,
) -> Tuned:
    """Sweeps a grid and picks the setting that settles soonest, or else stays lowest at the end."""
    sweep = sweeps.sweep(factory, problem, steps, seeds=seeds, keep_losses=False, **hyperparameters)
    typical = sweep.over_seeds()
    best = typical.ranking()[0]
    settings = typical.settings(best)
    return Tuned(
        settings,
        float(typical.settle_steps.flat[best]),
        float(typical.final_losses.flat[best]),
        float(typical.tail_losses.flat[best]),
        bool(typical.diverged.flat[best]),
        at_edge=any(
            len(values) > 1 and settings[name] in (values.min(), values.max())
            for name, values in typical.axes.items()
        ),
        sweep=sweep,
        optimizer=factory(**hyperparameters | settings),
    )


def compare(
    factories: Mapping[str, Callable[..., Any]],
    problem: Problem,
    steps: int,
    *,
    learning_rate: Any = None,
    seeds: int | Sequence[int] | None = None,
) -> dict[str, Tuned]:
    """Tunes the rate of each named optimizer, and returns them from best to worst.

    The rates to try are `learning_rate`, or by default each optimizer's `usual_rates`.

    >>> import functools, optax
    >>> from jaxopt_lessons import lab
    >>> heavy = functools.partial(optax.sgd, momentum=0.5)
    >>> list(lab.compare({"sgd": optax.sgd, "momentum": heavy}, lab.problems.narrow_valley(), 99))
    ['momentum', 'sgd']
    """
    if not isinstance(factories, Mapping):
        raise TypeError('compare takes names and factories, such as {"adam": optax.adam}')
    results = {}
    for name, factory in factories.items():
        rates = usual_rates(factory) if learning_rate is None else learning_rate
        results[name] = tune(factory, problem, steps, seeds=seeds, learning_rate=rates)
    return ranked(results)


def usual_rates(factory: Callable[..., Any]) -> np.ndarray:
    """31 rates from 1e-4 to 10. LARS multiplies its rate by 0.001, so it gets larger ones."""
    keywords = inspect.signature(factory).parameters if callable(factory) else {}
    trust = keywords["trust_coefficient"].default if "trust_coefficient" in keywords else None
    return RATES / trust if isinstance(trust, float) and trust > 0 else RATES


def ranked(results: Mapping[str, Tuned]) -> dict[str, Tuned]:
    """Orders results from best to worst."""
    names, tuned = list(results), results.values()
    order = outcomes.rank(
        [t.diverged for t in tuned], [t.settle_step for t in tuned], [t.tail_loss for t in tuned]
    )
    return {names[index]: results[names[index]] for index in order}
