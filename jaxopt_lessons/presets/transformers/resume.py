"""Continue a Trainer's run from its checkpoint folder."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import optax

from jaxopt_lessons.engine import Transform
from jaxopt_lessons.presets.curves import rate_at, reaches
from jaxopt_lessons.presets.groups import GroupsState
from jaxopt_lessons.presets.mapping import NameMapping
from jaxopt_lessons.presets.moving import Kind
from jaxopt_lessons.presets.pairing import Pairing, Parameter
from jaxopt_lessons.presets.signatures import PRECISION, checking
from jaxopt_lessons.presets.torch import order
from jaxopt_lessons.presets.torch.kinds import kind_from_keys, settings_of
from jaxopt_lessons.presets.torch.parameters import (
    has_stepped,
    identify,
    is_state_dict,
    saved_parameters,
)
from jaxopt_lessons.presets.torch.resume import resume
from jaxopt_lessons.presets.torch.weights import aliases, without_buffers
from jaxopt_lessons.presets.transformers import greedy
from jaxopt_lessons.presets.transformers.checkpoint import Checkpoint, with_saved_names
from jaxopt_lessons.presets.transformers.recipe import Arguments, decayed_names
from jaxopt_lessons.pytree.dataclass import PyTree
from jaxopt_lessons.pytree.patterns import Patterns
from jaxopt_lessons.transforms.accumulation import MultiSteps

_SAY_WHICH = (
    "If some layers were frozen, list them in frozen=, or give model= as built for training, "
    "with its requires_grad. For an optimizer of your own, give names=, with a list for each group."
)


@checking("transformers", PRECISION)
def from_checkpoint(
    folder: str | os.PathLike[str],
    params: PyTree,
    *,
    model: Any = None,
    mapping: NameMapping = None,
    frozen: Patterns = (),
    names: Sequence[Sequence[str]] | None = None,
    lr: Any = None,
    new_rate: bool = False,
    max_grad_norm: float | None = None,
    gradient_accumulation_steps: int | None = None,
    **precision: Any,
) -> tuple[Transform, Any]:
    """Return the `(tx, state)` that continue a Trainer's run, with its clipping and accumulation.

    It needs torch and transformers, and for an adapter peft. No code in the folder is run.

    Args:
        folder: A checkpoint, such as "out/checkpoint-500".
        params: The checkpoint's weights, under torch's names or through `mapping`. They are
            compared with those in the folder. What the Trainer did not train stays frozen, and
            may be left out.
        model: The module, if the folder's config does not describe it, or to tell by
            `requires_grad` what was frozen. Its weights are not read.
        frozen: The leaves that were frozen, if the shapes of the state do not show it.
        names: torch's names in each group, for an optimizer that the Trainer did not make.
        lr: A rate or a schedule in place of the run's, as in `presets.torch.from_optimizer`.
        max_grad_norm: In place of the run's. 0 switches clipping off.
        gradient_accumulation_steps: In place of the run's. With 1, every call is an update.
    """
    checkpoint = Checkpoint(folder)
    changes = {
        "max_grad_norm": max_grad_norm,
        "gradient_accumulation_steps": gradient_accumulation_steps,
    }
    changes = {key: change for key, change in changes.items() if change is not None}
    arguments = Arguments("transformers.from_checkpoint", checkpoint.arguments(), changes)
    if not is_state_dict(saved := checkpoint.tensors("optimizer.pt")):
        raise ValueError(f"optimizer.pt in {folder} is no optimizer's state dict.")
    groups, progress = saved["param_groups"], checkpoint.json("trainer_state.json")
    kind = _kind(arguments.kind, groups[0])
    timing = _timing(checkpoint.tensors("scheduler.pt"), groups, arguments, progress, lr)

    files, model = checkpoint.weights(), checkpoint.skeleton() if model is None else model
    tensors, weights = with_saved_names(model, files)
    pairing = Pairing(params, mapping, frozen or (), files | tensors | weights)
    parameters = saved_parameters(saved, kind)
    if names is None:
        chosen = _order(parameters, len(groups), model, tensors, pairing)
    else:
        chosen = order.stated_order(names, parameters, groups, None, pairing.fits)
    identify(parameters, chosen, tensors, weights)
    has_begun = any(map(has_stepped, parameters))
    for parameter in parameters:
        # torch skips a parameter that the loss does not reach. A zero gradient would decay it.
        parameter.frozen = has_begun and not has_stepped(parameter)
    pairing.pair(parameters, "load the checkpoint's own weights")

    tx, state = resume(kind, groups, pairing, inner=True, new_rate=new_rate, **timing, **precision)
    updates, still = jnp.asarray(progress["global_step"], jnp.int32), pairing.frozen
    if (steps := arguments.accumulation_steps) > 1:
        fresh = MultiSteps(optax.identity(), steps).init(pairing.moving)
        state = fresh._replace(gradient_step=updates, inner_opt_state=state)
    return arguments.around(tx, still), GroupsState(updates * steps, (state,)) if still else state


def _kind(stated: Kind, group: Mapping[str, Any]) -> Kind:
    """The keys come first, because a Trainer may be handed another optimizer than its `optim`."""
    with contextlib.suppress(ValueError):
        return kind_from_keys(group)
    with contextlib.suppress(ValueError):  # an older torch saved fewer keys
        if ("amsgrad" in settings_of(stated, group)) == (stated.name == "AdamW"):
            return stated
    raise ValueError(
        f"optimizer.pt is not from {stated.name}, but from an optimizer that has no preset, with "
        f"the settings {', '.join(key for key in group if key != 'params')}."
    )


def _timing(
    saved: Mapping[str, Any], groups: Any, arguments: Arguments, progress: Any, lr: Any
) -> dict[str, Any]:
    """The run's schedules and its place in them, as keywords of `from_optimizer`."""
    is_formula = "lr_lambdas" in saved  # torch saves only the place of a LambdaLR, not its function
    step = saved["last_epoch"] if is_formula else progress["global_step"]
    if lr is None and "reset_start" in saved:
        lr = [greedy.resumed(saved, group["lr"], index) for index, group in enumerate(groups)]
    elif lr is None and not is_formula:
        return {"scheduler": saved, "steps_per_epoch": 1}
    elif lr is None and groups[0].get("relative_step"):  # Adafactor then chooses its own rate
        lr = [None] * len(groups)
    elif lr is None:
        lr = [arguments.schedule(base, progress["max_steps"]) for base in saved["base_lrs"]]
        for schedule, group in zip(lr, groups, strict=True):
            if not reaches(schedule, step, group["lr"]):
                raise ValueError(
                    f"The run's rate is {group['lr']:g}, but the schedule in training_args.bin "
                    f"gives {rate_at(schedule, step):g} at step {step}. If the Trainer was handed "
                    "a scheduler, give the same as lr=, such as get_scheduler(...)."
                )
    return {"step": step, "lr": lr}


def _order(
    parameters: list[Parameter], groups: int, model: Any, tensors: Any, pairing: Pairing
) -> Sequence[str]:
    """Each parameter's name: as saved, by the Trainer's two groups, or by the shapes alone."""
    if parameters[0].names:
        return [parameter.names[0] for parameter in parameters]
    moving = {source for source, route in pairing.routes.items() if pairing.moves(route)}
    still = {tied[0] for tied in aliases(tensors).values() if moving.isdisjoint(tied)}
    decayed = decayed_names(model)

    def fits_trainers(name: str, parameter: Parameter) -> bool:
        return (name in decayed) == (parameter.group == 0) and pairing.fits(name, parameter)

    tests: list[order.Fits] = [fits_trainers, pairing.fits] if groups == 2 else [pairing.fits]
    own = without_buffers(model, tensors)
    return order.model_order(own, still, parameters, *tests, advice=_SAY_WHICH)
