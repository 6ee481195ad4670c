"""Writes api.md from the docstrings. Run it as `python docs/make_api.py`."""

import inspect
import re
from pathlib import Path
from typing import Any

import jaxopt_lessons as jl
from jaxopt_lessons.engine import DecayRate

FILE = Path(__file__).with_name("api.md")
HEADER = """\
# API

`import jaxopt_lessons as jl`. Below, θ is a parameter, g its gradient and η the learning rate.
Any number may also be a traced array or a schedule. The options that all optimizers share are
under [`from_rule`](#from_rule). See also [the presets](porting.md) and [the lab](lab.md).

<!-- Made by docs/make_api.py. Edit the docstrings. -->
"""
SECTIONS = {
    "Optimizers": list(jl.OPTIMIZERS.values()),
    "Transforms of a recipe": [
        jl.chain,
        jl.clip_by_global_norm,
        jl.apply_if_finite,
        jl.MultiSteps,
        jl.weight_ema,
        jl.eval_params,
    ],
    "For the middle of a chain": [
        getattr(jl, name) for name in jl.__all__ if name.startswith(("trace", "scale_by"))
    ],
    "Tools": [
        jl.describe,
        jl.use_backend,
        jl.packed,
        jl.convert_state,
        jl.schedules.inverse_time_decay,
        jl.sgd_momentum_step,
    ],
    "Rules of your own": [
        jl.from_rule,
        jl.Rule,
        jl.Rule.slots,
        jl.Rule.route,
        jl.Rule.for_tree,
        jl.Rule.check,
        jl.Rule.summands,
        jl.Rule.prepare,
        jl.Rule.step,
        jl.Rule.step_in_place,
        jl.Slot,
        jl.engine.Slots,
    ],
    "Arithmetic for rules": [
        *(getattr(jl.engine, name) for name in ("abs_sq", "sqrt", "divide", "normalize")),
        DecayRate.average,
        DecayRate.unbiased,
        DecayRate.correction,
    ],
}


def signature(thing: Any) -> str:
    plain = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(thing).parameters.values()
        if parameter.name != "self"
    ]
    if thing is jl.engine.Slots:  # only the engine constructs it
        return "`slots`"
    return f"`{thing.__name__}{inspect.Signature(plain)}`"


def markdown(docstring: str) -> str:
    """Indented equations are Markdown already. Lists of arguments and doctests are not."""

    def as_list(match: re.Match[str]) -> str:
        items = re.sub(r"^    (\w+):", r"- `\1`:", match[1], flags=re.MULTILINE)
        return items.replace("\n        ", "\n  ")

    text = re.sub(r"(?:Args|Attributes):\n((?:    .*\n?)+)", as_list, docstring)
    return re.sub(r"^>>> .*", r"```pycon\n\g<0>\n```", text, flags=re.MULTILINE | re.DOTALL).strip()


def page() -> str:
    parts = [HEADER]
    for title, things in SECTIONS.items():
        parts.append(f"## {title}\n")
        parts += [
            f"### {x.__qualname__}\n\n{signature(x)}\n\n{markdown(inspect.getdoc(x))}\n"
            for x in things
        ]
    return "\n".join(parts)


if __name__ == "__main__":
    FILE.write_text(page(), encoding="utf-8")
