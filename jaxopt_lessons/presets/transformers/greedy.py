"""transformers' GreedyLR, which raises the rate while a metric improves and lowers it when not."""

import inspect
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxopt_lessons.engine.validation import validate_argument
from jaxopt_lessons.presets.arguments import Count, Scalar, Whole
from jaxopt_lessons.presets.private import private
from jaxopt_lessons.presets.signatures import checking
from jaxopt_lessons.presets.torch.plateau import Factor, Plateau, criterion, improves

_COUNTERS = ("num_bad_epochs", "num_good_epochs", "cooldown_counter", "warmup_counter")


class GreedyState(NamedTuple):
    """The scheduler's counters and settings. `window` ends with the last `seen` metrics."""

    lr: Any
    best: Any
    num_bad_epochs: Any
    num_good_epochs: Any
    cooldown_counter: Any
    warmup_counter: Any
    cuts_until_reset: Any
    window: Any
    seen: Any
    first_lr: Any
    sign: Any
    relative_threshold: Any
    absolute_threshold: Any
    factor: Any
    patience: Any
    cooldown: Any
    warmup: Any
    min_lr: Any
    max_lr: Any
    eps: Any
    reset_start: Any

    def observed(self, metric: jax.Array) -> "GreedyState":
        """The state after one `scheduler.step(metric)`."""
        window = jnp.append(self.window[1:], metric)
        seen = jnp.minimum(self.seen + 1, len(window))
        mean = window.sum() / seen
        cooling = self.cooldown_counter > 0
        warming = ~cooling & (self.warmup_counter > 0)
        awake, better = ~(cooling | warming), improves(self, mean)
        good = jnp.where(awake & better, self.num_good_epochs + 1, 0)
        bad = jnp.where(awake & ~better, self.num_bad_epochs + 1, 0)
        rises, falls = good > self.patience, bad > self.patience

        higher = jnp.minimum(self.lr / self.factor, self.max_lr)
        lower = jnp.maximum(self.lr * self.factor, self.min_lr)
        lr = jnp.where(rises & (higher - self.lr > self.eps), higher, self.lr)
        lr = jnp.where(falls & (self.lr - lower > self.eps), lower, lr)
        at_floor = falls & (lr <= self.min_lr)
        resets = at_floor & (self.cuts_until_reset <= 1)
        return self._replace(
            lr=jnp.where(resets, self.first_lr, lr),
            best=jnp.where(resets, self.sign * jnp.inf, jnp.where(awake & better, mean, self.best)),
            num_bad_epochs=jnp.where(falls, 0, bad),
            num_good_epochs=jnp.where(rises, 0, good),
            cooldown_counter=jnp.where(
                falls, self.cooldown, _less_if(cooling, self.cooldown_counter)
            ),
            warmup_counter=jnp.where(rises, self.warmup, _less_if(warming, self.warmup_counter)),
            cuts_until_reset=jnp.where(
                rises | resets, self.reset_start, _less_if(at_floor, self.cuts_until_reset)
            ),
            window=jnp.where(resets, 0, window),
            seen=jnp.where(resets, 0, seen),
        )


def _less_if(condition: jax.Array, counter: jax.Array) -> jax.Array:
    return jnp.where(condition, counter - 1, counter)


@checking("transformers")
def GreedyLR(
    lr: Scalar,
    mode: Literal["min", "max"] = "min",
    factor: Factor = 0.95,
    patience: Whole = 10,
    threshold: Scalar = 1e-6,
    threshold_mode: Literal["rel", "abs"] = "abs",
    cooldown: Whole = 0,
    warmup: Whole = 0,
    min_lr: Scalar = 1e-3,
    max_lr: Scalar = 1.0,
    eps: Scalar = 1e-8,
    verbose: bool = False,
    smooth: bool = False,
    window_size: int = 50,
    reset_start: Whole = 500,
) -> Plateau:
    """A rate for a torch preset, which `step_scheduler` feeds. `verbose` has no effect."""
    size = (
        validate_argument("transformers.GreedyLR: window_size", window_size, Count) if smooth else 1
    )
    fields = dict.fromkeys(_COUNTERS, 0) | criterion(mode, threshold, threshold_mode)
    fields.update(factor=factor, patience=patience, cooldown=cooldown, warmup=warmup, eps=eps)
    fields.update(min_lr=min_lr, max_lr=max_lr, reset_start=reset_start, first_lr=lr)
    start = GreedyState(lr, cuts_until_reset=reset_start, window=(0.0,) * size, seen=0, **fields)
    return Plateau(start)


def resumed(saved: Mapping[str, Any], rate: float, index: int) -> Plateau:
    """One group's rate, from the scheduler's state dict."""
    settings = {key: saved[key] for key in inspect.signature(GreedyLR).parameters if key in saved}
    settings |= {key: saved[f"{key}s"][index] for key in ("min_lr", "max_lr")}
    settings["reset_start"] = saved["reset_start_original"]
    fresh = GreedyLR(private(saved, "_init_lrs")[index], **settings).start
    recent = private(saved, "_streaming_avg")["values"] if saved["smooth"] else []
    start = fresh._replace(
        **{key: saved[key] for key in (*_COUNTERS, "best")},
        lr=rate,
        cuts_until_reset=saved["reset_start"],
        window=(*fresh.window[len(recent) :], *recent),
        seen=len(recent),
    )
    return Plateau(start)
