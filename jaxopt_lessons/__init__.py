"""Optimizers for JAX that read like the textbook, drop into optax and are right in every dtype."""

from collections.abc import Callable

import optax

from jaxopt_lessons import engine, presets, schedules
from jaxopt_lessons.backends import use_backend
from jaxopt_lessons.checkpoint import convert_state
from jaxopt_lessons.checkpoint.evaluation import eval_params
from jaxopt_lessons.checkpoint.pickles import register_released_modules
from jaxopt_lessons.engine import Rule, Slot, from_rule
from jaxopt_lessons.engine.optimizer import describe
from jaxopt_lessons.rules.adabelief import adabelief
from jaxopt_lessons.rules.adadelta import adadelta, scale_by_adadelta
from jaxopt_lessons.rules.adafactor import adafactor
from jaxopt_lessons.rules.adagrad import adagrad, scale_by_rss
from jaxopt_lessons.rules.adam import adam, adamw, scale_by_adam
from jaxopt_lessons.rules.adamax import adamax, adamaxw
from jaxopt_lessons.rules.adan import adan
from jaxopt_lessons.rules.ademamix import ademamix
from jaxopt_lessons.rules.amsgrad import amsgrad
from jaxopt_lessons.rules.lamb import lamb
from jaxopt_lessons.rules.lars import lars
from jaxopt_lessons.rules.lion import lion
from jaxopt_lessons.rules.matrix.muon import muon
from jaxopt_lessons.rules.matrix.soap import soap
from jaxopt_lessons.rules.momentum import sgd_momentum_step
from jaxopt_lessons.rules.nadam import nadam, nadamw
from jaxopt_lessons.rules.prodigy import prodigy
from jaxopt_lessons.rules.radam import radam
from jaxopt_lessons.rules.rmsprop import rmsprop, scale_by_rms
from jaxopt_lessons.rules.rprop import rprop
from jaxopt_lessons.rules.schedule_free import schedule_free_adamw, schedule_free_sgd
from jaxopt_lessons.rules.sgd import sgd, trace
from jaxopt_lessons.rules.yogi import yogi
from jaxopt_lessons.transforms.accumulation import MultiSteps
from jaxopt_lessons.transforms.averaging import weight_ema
from jaxopt_lessons.transforms.chain import chain
from jaxopt_lessons.transforms.clipping import clip_by_global_norm
from jaxopt_lessons.transforms.packing import packed
from jaxopt_lessons.transforms.skipping import apply_if_finite

register_released_modules()

OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformationExtraArgs]] = {
    "sgd": sgd,
    "adagrad": adagrad,
    "rmsprop": rmsprop,
    "adadelta": adadelta,
    "adam": adam,
    "adamw": adamw,
    "amsgrad": amsgrad,
    "adamax": adamax,
    "adamaxw": adamaxw,
    "nadam": nadam,
    "nadamw": nadamw,
    "radam": radam,
    "lion": lion,
    "adabelief": adabelief,
    "yogi": yogi,
    "adafactor": adafactor,
    "lamb": lamb,
    "lars": lars,
    "schedule_free_adamw": schedule_free_adamw,
    "schedule_free_sgd": schedule_free_sgd,
    "prodigy": prodigy,
    "ademamix": ademamix,
    "adan": adan,
    "rprop": rprop,
    "muon": muon,
    "soap": soap,
}
"""Every optimizer by name. The command line, the benchmarks and the tests read this."""

__all__ = [
    "OPTIMIZERS",
    "MultiSteps",
    "Rule",
    "Slot",
    "adabelief",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamaxw",
    "adamw",
    "adan",
    "ademamix",
    "amsgrad",
    "apply_if_finite",
    "chain",
    "clip_by_global_norm",
    "convert_state",
    "describe",
    "engine",
    "eval_params",
    "from_rule",
    "lamb",
    "lars",
    "lion",
    "muon",
    "nadam",
    "nadamw",
    "packed",
    "presets",
    "prodigy",
    "radam",
    "rmsprop",
    "rprop",
    "scale_by_adadelta",
    "scale_by_adam",
    "scale_by_rms",
    "scale_by_rss",
    "schedule_free_adamw",
    "schedule_free_sgd",
    "schedules",
    "sgd",
    "sgd_momentum_step",
    "soap",
    "trace",
    "use_backend",
    "weight_ema",
    "yogi",
]
