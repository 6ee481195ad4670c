"""Every private attribute of a framework that the presets use. A new release may rename any."""

from collections.abc import Mapping
from typing import Any

# Each attribute, and what we need it for. The frameworks offer no public way to these.
PRIVATE = {
    "torch 2.16": {
        "_schedulers": "the parts of a SequentialLR or ChainedScheduler",
        "_milestones": "SequentialLR's milestones",
        "_schedule_phases": "OneCycleLR's phases",
        "_anneal_func_type": "OneCycleLR's anneal_strategy",
        "_scale_fn_custom": "CyclicLR's scale_fn",
        "_optimizer_step_pre_hooks": "an optimizer's hooks",
        "_optimizer_step_post_hooks": "an optimizer's hooks",
        "_last_lr": "the rates that a scheduler reports",
    },
    "transformers 5.27": {
        "revert_weight_conversion": "the names under which a model's weights are saved",
        "_init_lrs": "GreedyLR's first rates",
        "_streaming_avg": "GreedyLR's recent metrics",
    },
    "Keras 3.16": {
        "_trainable_variables": "the variables that an optimizer trains",
        "_learning_rate": "an optimizer's schedule",
        "_use_weight_decay": "the exclusions from weight decay",
    },
}


def private(owner: Any, name: str) -> Any:
    """Read a private attribute from an object, or from its state dict."""
    release = next(release for release, names in PRIVATE.items() if name in names)
    try:
        return owner[name] if isinstance(owner, Mapping) else getattr(owner, name)
    except (KeyError, AttributeError):
        raise ValueError(
            f"Cannot find {PRIVATE[release][name]}, which {release} keeps in the private attribute "
            f"{name}. Load the run in {release}, and move it from there."
        ) from None
