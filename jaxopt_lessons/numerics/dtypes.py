"""Mixed precision: the dtypes of arithmetic, state and updates."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxopt_lessons.pytree.dataclass import PyTree

_STATE_DTYPES = ("bfloat16", "float32", "float64")
_COMPONENT_DTYPES = {"complex64": "float32", "complex128": "float64"}
# A model may have other leaves with a `dtype` attribute, such as the class `jnp.bfloat16`.
_ARRAY_TYPES = jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct


def is_low_precision(dtype: DTypeLike) -> bool:
    """Whether `dtype` is a float of fewer than 32 bits."""
    return jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4


def has_low_precision(tree: PyTree) -> bool:
    """Whether any leaf is an array of floats of fewer than 32 bits."""
    dtypes = {leaf.dtype for leaf in jax.tree.leaves(tree) if isinstance(leaf, _ARRAY_TYPES)}
    return any(map(is_low_precision, dtypes))


def is_trainable(dtype: DTypeLike) -> bool:
    """Whether `dtype` is a real or complex float."""
    return jnp.issubdtype(dtype, jnp.inexact)


def get_trainable_leaves(tree: PyTree) -> list[jax.Array]:
    """The real and complex float leaves of `tree`."""
    return [leaf for leaf in jax.tree.leaves(tree) if is_trainable(jax.typeof(leaf).dtype)]


def get_compute_dtype(*dtypes: DTypeLike) -> np.dtype:
    """float64 if any of `dtypes` has 64-bit components, and otherwise float32."""
    has_64_bits = any(is_trainable(dtype) and jnp.finfo(dtype).bits == 64 for dtype in dtypes)
    return np.dtype("float64" if has_64_bits else "float32")


def get_dtype_with_precision(dtype: DTypeLike, real_dtype: DTypeLike) -> np.dtype:
    """`real_dtype`, or if `dtype` is complex, the smallest complex dtype that holds it."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.promote_types(get_compute_dtype(real_dtype), np.complex64)
    return np.dtype(real_dtype)


def get_upcast_dtype(dtype: DTypeLike) -> np.dtype:
    """A float dtype, or float32 if it has fewer bits."""
    return get_dtype_with_precision(dtype, get_compute_dtype(dtype))


def get_update_dtype(grad: jax.Array, param: jax.Array | None) -> np.dtype:
    """The dtype of `grad`, with the precision of `param` if that is higher."""
    if param is not None and jnp.finfo(param.dtype).bits > jnp.finfo(grad.dtype).bits:
        return get_dtype_with_precision(grad.dtype, jnp.finfo(param.dtype).dtype)
    return np.dtype(grad.dtype)


def cast_to_precision(x: jax.Array, real_dtype: DTypeLike) -> jax.Array:
    """Cast real or complex floats to the precision of `real_dtype`. Other arrays are unchanged."""
    return x.astype(get_dtype_with_precision(x.dtype, real_dtype)) if is_trainable(x.dtype) else x


def upcast_tree(tree: PyTree) -> PyTree:
    """Cast the low-precision leaves of `tree` to float32."""

    def upcast_leaf(leaf: PyTree) -> PyTree:
        if not has_low_precision(leaf):
            return leaf
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf.update(dtype=jnp.float32)
        return leaf.astype(jnp.float32)

    return jax.tree.map(upcast_leaf, tree) if has_low_precision(tree) else tree


def validate_state_dtype(
    name: str, dtype: DTypeLike | None, *, squared: bool = True, allow_int8: bool = False
) -> str | None:
    """Return the name of a valid dtype for state. A complex dtype means that of its components.

    Args:
        name: The name of the option in error messages.
        dtype: The dtype to check, or None for the default.
        squared: The state holds squares, for which the range of float16 is too small.
        allow_int8: The state may be quantized.
    """
    if dtype is None:
        return None
    if isinstance(dtype, jax.Array):
        raise TypeError(
            f"{name} must be a dtype, got an array. optax.inject_hyperparams calls a dtype's class "
            "as a schedule, so pass a string such as 'bfloat16'."
        )
    dtype_name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    dtype_name = _COMPONENT_DTYPES.get(dtype_name, dtype_name)
    allowed = (*allow_int8 * ["int8"], *(not squared) * ["float16"], *_STATE_DTYPES)
    if dtype_name not in allowed:
        message = f"{name} must be one of {allowed}, got {dtype_name!r}."
        if dtype_name == "float16":
            message += (
                " Squares need float32's range: in float16 the square of a gradient is 0 below "
                "2e-4 and infinite above 256."
            )
        raise ValueError(message)
    if jax.dtypes.canonicalize_dtype(dtype_name) != dtype_name:
        raise ValueError(f"{name} is {dtype_name}, which needs jax_enable_x64.")
    return dtype_name
