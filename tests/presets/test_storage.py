"""Moved state goes into, and comes out of, any storage."""

import jax
import numpy as np
import pytest

from jaxopt_lessons import presets
from tests.presets import peers
from tests.presets.network import random_gradients

ours = presets.torch
START = {"big": np.linspace(-1, 1, 64 * 96).reshape(64, 96), "small": np.ones(3)}
MAPPING = {"big": ("big", presets.kernel)}
# Storing a number changes it by up to 2⁻⁸ in bfloat16, and by about 2⁻⁴ in 8 bits.
STORAGES = [("bfloat16", 2, 0.01), ("int8", 1, 0.1)]


def turned(tree):
    return {**tree, "big": np.asarray(tree["big"]).swapaxes(-1, -2)}


def assert_large_slots_are_narrow(state, itemsize):
    assert {x.itemsize for x in jax.tree.leaves(state) if x.size >= 64 * 96} == {itemsize}


@pytest.mark.parametrize(("dtype", "itemsize", "tolerance"), STORAGES)
@pytest.mark.parametrize(
    ("name", "settings"),
    [("AdamW", {}), ("RMSprop", {"centered": True, "momentum": 0.5})],
    ids=peers.label,
)
def test_torch_there_and_back(torch, name, settings, dtype, itemsize, tolerance):
    def start(weights):
        tensors = peers.as_tensors(torch, weights)
        return getattr(torch.optim, name)(tensors.items(), **settings), tensors, gradients

    gradients = random_gradients(START, 0, 4)
    run = start(START)
    half = peers.follow_torch(*run)
    tx, state = ours.from_optimizer(run[0], turned(half), mapping=MAPPING, state_dtype=dtype)
    assert_large_slots_are_narrow(state, itemsize)
    again = start(half)
    ours.to_optimizer(again[0], turned(half), state, mapping=MAPPING)
    end = peers.follow_torch(*run)
    peers.assert_follows(peers.follow_torch(*again), end, half, tolerance)
    params, _ = peers.follow(tx, turned(half), turned(gradients), state)
    peers.assert_follows(turned(params), end, half, tolerance)


@pytest.mark.parametrize(("dtype", "itemsize", "tolerance"), STORAGES)
def test_from_keras(keras, dtype, itemsize, tolerance):
    optimizer, variables = keras.optimizers.Nadam(), peers.as_variables(keras, START)
    gradients = random_gradients(START, 0, 4)
    half = peers.follow_keras(optimizer, variables, gradients)
    tx, state = presets.keras.from_optimizer(optimizer, half, state_dtype=dtype)
    assert_large_slots_are_narrow(state, itemsize)
    end = peers.follow_keras(optimizer, variables, gradients)
    peers.assert_follows(peers.follow(tx, half, gradients, state)[0], end, half, tolerance)
