"""The sources' classes that have no preset, and the nearest thing in optax."""

_FUNCTION = "a function of the update count, written with jax.numpy, as lr"

TORCH = {
    "LBFGS": "optax.lbfgs",
    "LambdaLR": f"{_FUNCTION}, or presets.transformers.get_scheduler",
    "MultiplicativeLR": _FUNCTION,
    "SWALR": f"optax.join_schedules, or {_FUNCTION}",
}

KERAS = {
    "LossScaleOptimizer": "its inner optimizer, in optax.apply_if_finite",
    "MultiOptimizer": "optax.partition",
}

TIMM = {
    "AdaBelief": "optax.adabelief",
    "Adafactor": "jl.adafactor",
    "Adan": "jl.adan",
    "Lamb": "jl.lamb",
    "Lars": "jl.lars",
    "Lion": "optax.lion",
    "Lookahead": "optax.lookahead",
}


def refusal(source: str, name: str) -> str:
    """Say that a class of the source has no preset, and what to use in its place."""
    substitutes = {"torch": TORCH, "keras": KERAS, "timm": TIMM}[source]
    advice = f" Use {substitutes[name]}." if name in substitutes else ""
    return f"jaxopt_lessons.presets.{source} has no {name}.{advice}"
