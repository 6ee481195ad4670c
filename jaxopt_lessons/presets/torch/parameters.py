"""The parameters of a torch optimizer, live or saved, with their names and weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxopt_lessons.presets.moving import Kind
from jaxopt_lessons.presets.pairing import Parameter
from jaxopt_lessons.presets.torch.weights import aliases, identity
from jaxopt_lessons.pytree.paths import format_names, normalize_path


def is_state_dict(saved: Any) -> bool:
    """Whether something has the form of `optimizer.state_dict()`."""
    return isinstance(saved, Mapping) and {"state", "param_groups"} <= saved.keys()


def has_stepped(parameter: Parameter) -> bool:
    """Adagrad has state before its first step. The others make theirs with it."""
    return bool(int(parameter.state.get("step", len(parameter.state))))


def saved_parameters(saved: Mapping[str, Any], kind: Kind) -> list[Parameter]:
    """The parameters of a state dict, group after group, with the names that torch saved."""
    parameters = []
    for index, group in enumerate(saved["param_groups"]):
        names = [[normalize_path(name)] for name in group.get("param_names", ())]
        for key, name in zip(group["params"], names or [[] for _ in group["params"]], strict=True):
            held = saved["state"].get(key, {}).items()
            # transformers' Adafactor keeps an RMS, but measures it anew before each use.
            state = {slot: x for slot, x in held if x is not None and slot != "RMS"}
            parameters.append(Parameter(key, name, None, index, state, kind.shape_in(state)))
    if strays := set(saved["state"]) - {parameter.key for parameter in parameters}:
        raise ValueError(
            f"The optimizer has state for {format_names(strays)}, which are in no group."
        )
    return parameters


def identify(
    parameters: list[Parameter], names: Sequence[str], tensors: Mapping[str, Any], weights: Any
) -> None:
    """Name the parameters, and add what a model's tensors and a file's weights say of them."""
    tied, tied_in_file = aliases(tensors), aliases(weights)
    uses_autograd = any(getattr(tensor, "requires_grad", False) for tensor in tensors.values())
    for parameter, name in zip(parameters, names, strict=True):
        if parameter.names not in ([], [name]):
            raise ValueError(f"names has {name!r} where torch saved {parameter.names[0]!r}.")
        own = tied[identity(tensors[name])] if name in tensors else [name]
        parameter.frozen = uses_autograd and name in tensors and not tensors[name].requires_grad
        parameter.weight = next((weights[each] for each in own if each in weights), None)
        parameter.names = list(
            dict.fromkeys(own + tied_in_file.get(identity(parameter.weight), []))
        )


def live_parameters(optimizer: Any, kind: Kind, tensors: Mapping[str, Any]) -> list[Parameter]:
    """The parameters of an optimizer, named after the model's tensors if there are any."""
    parameters, names = saved_parameters(optimizer.state_dict(), kind), aliases(tensors)
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    # Where gradients are assigned by hand, no tensor need require them.
    uses_autograd = any(weight.requires_grad for weight in weights)
    for parameter, weight in zip(parameters, weights, strict=True):
        parameter.weight, parameter.frozen = weight, uses_autograd and not weight.requires_grad
        if tensors:
            if identity(weight) not in names:
                raise ValueError(f"model does not own {parameter}.")
            parameter.names = names[identity(weight)]
    return parameters
