"""Backends own every choice that depends on the device. Each of them runs on any device."""

import contextlib
from typing import Literal

import jax
import jax.extend.backend

from jaxopt_lessons.backends.accelerator import AcceleratorBackend
from jaxopt_lessons.backends.cpu import CpuBackend
from jaxopt_lessons.backends.gpu import GpuBackend
from jaxopt_lessons.backends.reference import Backend
from jaxopt_lessons.pytree.dataclass import PyTree

BackendName = Literal["reference", "cpu", "gpu", "tpu"]

BACKENDS: dict[str, Backend] = {
    "reference": Backend(),
    "cpu": CpuBackend(),
    "gpu": GpuBackend(),
    "tpu": AcceleratorBackend(),
}

_override = jax.make_user_context(default_value=None)  # part of the cache key of `jit`


def use_backend(name: BackendName) -> contextlib.AbstractContextManager[None]:
    """Override the backend of the updates that are traced within a `with` block.

    A backend arranges a step for one kind of device. By default it is that of the mesh that the
    arguments are on, or else that of JAX's default device. Every backend runs on every device, with
    the same state and, up to the last bits of float32, the same results. A jitted function is
    traced again for each backend that it is called under.

    Args:
        name: "cpu", "gpu", "tpu", or "reference", which is plain XLA with no tuning.

    >>> import jax.numpy as jnp, jaxopt_lessons as jl
    >>> tx, params = jl.lamb(0.1), jnp.array([1.0, 7.0])
    >>> with jl.use_backend("gpu"):
    ...     updates, state = tx.update(jnp.array([2.0, -0.5]), tx.init(params), params)
    >>> [round(update, 4) for update in updates.tolist()]
    [-0.5, 0.5]
    """
    if not isinstance(name, str) or name not in BACKENDS:
        raise ValueError(f"use_backend: name must be one of {tuple(BACKENDS)}, got {name!r}.")
    return _override(name)


def select_backend(arguments: PyTree) -> Backend:
    """The backend for the device that a function of `arguments` is being compiled for.

    Call it inside a jitted function: everything that it reads is part of the cache key of `jit`.
    """
    if _override.value is not None:
        return BACKENDS[_override.value]
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arguments))
    devices = (mesh.abstract_device for mesh in (*meshes, jax.sharding.get_abstract_mesh()))
    device = next(filter(None, devices), None) or jax.extend.backend.get_default_device()
    platform = "gpu" if device.platform in ("cuda", "rocm") else device.platform
    return BACKENDS.get(platform, BACKENDS["reference"])
