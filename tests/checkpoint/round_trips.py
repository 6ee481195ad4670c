"""Save a state and restore it with Orbax or Flax, into a template or as untyped containers."""

import optax
import orbax.checkpoint as ocp
from flax import serialization


def restore_with_orbax(saved, template, directory):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "checkpoint", saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(directory / "checkpoint", template)


def restore_with_flax(saved, template, directory):
    return serialization.from_bytes(template, serialization.to_bytes(saved))


def restore_untyped_with_orbax(state, directory):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(directory / "state")


def restore_untyped_with_flax(state, directory=None):
    state = dict(state) if isinstance(state, dict) else state  # Flax cannot save an OrderedDict
    saved = serialization.to_bytes(optax.tree.unwrap_random_key_data(state))
    return serialization.msgpack_restore(saved)
