"""What a leaf is for, as far as the names and layouts of Flax, Haiku, Equinox and torch tell."""

import re

from jaxopt_lessons.rules.matrix.axes import MatrixAxes

_LAST = r"(^|\.)({})$".format
_PART = r"(^|\.)({})(\.|$)".format
_FIRST = r"^((params|model)\.)*({})(\.|$)".format

_VECTOR = re.compile(
    _LAST(r"b|bias(_\w+)?|\w+_bias|scale|offset|gamma|beta")
    + "|"
    + _PART(r"\w*norms?(\d\w*|_\w+)?|(\w+_)?(ln|bn)_?(\d+|f|pre|post)?")
)
_EMBEDDING = re.compile(
    r"embed|"
    + _PART(r"(\w+_)?(emb|wte|wpe)(_\w+)?|pos\w*_enc\w*|\w+_tokens?|relative_attention_bias")
    + "|"
    + _FIRST("shared")
)
# Deep in a model, "output" and "fc" name hidden layers.
_HEAD = re.compile(
    _PART(r"((?!multi|att)\w+_)?heads?|classifier|logits\w*|readout|output_layer|proj_out$")
    + "|"
    + _FIRST("output|fc|score|cls|proj_out|output_proj|final_layer")
)
_INTO_HEADS = re.compile(_PART(r"query|key|value|[qkv](_proj)?"))
_FROM_HEADS = re.compile(_PART(r"(o|out)(_proj)?|attention_output"))


def is_vector(name: str, shape: tuple[int, ...]) -> bool:
    """Whether a leaf is a bias or a norm's scale. With heads or layers, those have two axes."""
    return sum(size > 1 for size in shape) < 2 or 0 in shape or bool(_VECTOR.search(name.lower()))


def is_embedding(name: str) -> bool:
    """Whether a leaf is a table that tokens or positions are looked up in."""
    return bool(_EMBEDDING.search(name.lower()))


def is_head(name: str) -> bool:
    """Whether a leaf belongs to the output layer."""
    return bool(_HEAD.search(name.lower()))


def get_layer_shape(shape: tuple[int, ...], layer_axis: int | None) -> tuple[int, ...]:
    """The shape of one of the layers that a leaf stacks."""
    return tuple(size for axis, size in enumerate(shape) if axis != layer_axis)


def infer_matrix_axes(name: str, shape: tuple[int, ...], layer_axis: int | None) -> MatrixAxes:
    """A matrix, convolution or attention kernel's axes. What may be several of them is an error."""
    axes = [axis for axis in range(len(shape)) if axis != layer_axis]
    # torch and Equinox call it `weight`, and put the outputs first. Flax and Haiku put them last.
    outputs_first = name.lower().endswith("weight") or bool(re.search(r"weight_\w+$", name))
    sizes = get_layer_shape(shape, layer_axis)
    if outputs_first and (len(sizes) == 2 or _is_convolution(name, sizes[2:])):
        return MatrixAxes(shape, tuple(axes[1:]), tuple(axes[:1]))
    if not outputs_first and (len(sizes) == 2 or _is_convolution(name, sizes[:-2])):
        return MatrixAxes(shape, tuple(axes[:-1]), tuple(axes[-1:]))
    if len(sizes) == 3 and not outputs_first:
        # Layers of plain projections have these names too, but are fewer than their width.
        if _INTO_HEADS.search(name.lower()) and sizes[0] > sizes[1]:
            return MatrixAxes(shape, tuple(axes[:1]), tuple(axes[1:]))
        if _FROM_HEADS.search(name.lower()) and sizes[0] * sizes[1] == sizes[2]:
            return MatrixAxes(shape, tuple(axes[:2]), tuple(axes[2:]))
    raise ValueError(_format_ambiguity(name, shape, axes))


def _is_convolution(name: str, window: tuple[int, ...]) -> bool:
    """A stack of layers can have the same rank, so the window has to look like one."""
    lengths = set(window) - {1}
    if "conv" in name.lower():
        return len(lengths) <= 1
    return not lengths or (len(window) == 2 and window[0] == window[1] and window[0] in (3, 5, 7))


def _format_ambiguity(name: str, shape: tuple[int, ...], axes: list[int]) -> str:
    stacked = f"If axis 0 stacks layers, give layer_axis={{{name or '*'!r}: 0}}. Otherwise, name"
    numbers = f"optax.contrib.MuonDimensionNumbers({tuple(axes[:-1])}, {axes[-1]})"
    return (
        f"The axes of {name!r}, of shape {shape}, are ambiguous. "
        f"{stacked if len(axes) == len(shape) else 'Name'} the axes of its inputs and outputs, as "
        f"in assign={{{name or '*'!r}: {numbers}}}. In a name, * stands for anything."
    )
