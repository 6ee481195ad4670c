"""What XLA's GPU compiler makes of a donated step, compiled offline for an H100.

No backend is requested, so these also show that the device of the arguments selects it.
"""

import inspect

import contenders
import offline
import optax
import pytest
import trees

import jaxopt_lessons as jl
from tests.support import DISTINCT_RULES, NOT_ELEMENTWISE, get_factory

pytestmark = [pytest.mark.offline, pytest.mark.usefixtures("standard_promotion")]

LLAMA = trees.llama(blocks=2, words=8192)
# The shapes of that tree, with fewer repeats, for the steps that treat every leaf alike.
LLAMA_SHAPES = [*sorted(set(LLAMA)), (2048, 512), (2048,)]
RATE = 1e-3
torch, keras = jl.presets.torch, jl.presets.keras


def clip(tx):
    return jl.chain(jl.clip_by_global_norm(1.0), tx)


ADAMW, INT8_ADAMW = jl.adamw(RATE), jl.adamw(RATE, state_dtype="int8")
# The transform, the dtype of the weights, the limit in bytes per weight, and the branches.
STEPS = {
    "clip": (clip(ADAMW), "float32", 32, 0),
    "skip": (jl.apply_if_finite(clip(ADAMW), 5), "float32", 32, 0),
    "clip int8": (clip(INT8_ADAMW), "bfloat16", 17, 0),
    "skip int8": (jl.apply_if_finite(clip(INT8_ADAMW), 5), "bfloat16", 17, 0),
    "torch int8": (clip(torch.AdamW(state_dtype="int8")), "bfloat16", 17, 0),
    "keras int8": (keras.AdamW(global_clipnorm=1.0, state_dtype="int8"), "bfloat16", 17, 0),
    "accumulate": (jl.MultiSteps(clip(ADAMW), 4), "float32", 24, 1),
    "readme": (jl.apply_if_finite(jl.MultiSteps(clip(INT8_ADAMW), 4), 10), "bfloat16", 20, 1),
    "lamb": (jl.lamb(RATE), "float32", 40, 0),
    "lamb with decay": (jl.lamb(RATE, weight_decay=0.1), "float32", 40, 0),
    "lars": (jl.lars(RATE, weight_decay=0.1), "float32", 28, 0),
    # Seven words for each weight, and the partial sums of the columns.
    "adafactor": (jl.adafactor(RATE), "float32", 28 + 0.2, 0),
    "prodigy": (jl.prodigy(), "float32", 48, 0),
}


def assert_within_limits(tx, params, bytes_per_weight, branch_count=0):
    costs = offline.count_step_costs(tx, params)
    # The limits count whole passes. Scalars and partial sums add a few hundredths.
    assert round(costs.bytes_per_weight, 1) <= round(bytes_per_weight, 1)
    assert costs.temporary_bytes_per_weight < 0.5
    assert costs.branch_count == branch_count


@pytest.mark.parametrize("name", STEPS)
def test_a_recipe_is_within_its_limits(name):
    tx, dtype, *limits = STEPS[name]
    assert_within_limits(tx, trees.create_abstract_tree(LLAMA, dtype), *limits)


def count_minimum_bytes_per_weight(tx, params):
    return contenders.count_minimum_bytes(tx, params) / trees.count_weights(params)


@pytest.mark.parametrize("name", [x for x in DISTINCT_RULES if x not in NOT_ELEMENTWISE])
def test_an_elementwise_rule_reads_and_writes_each_array_once(name):
    """That is the least that optax's rule can move, with the state that it keeps."""
    tx, params = DISTINCT_RULES[name](RATE), trees.create_abstract_tree(LLAMA_SHAPES)
    peer = get_factory(optax, name)(RATE) if name in jl.OPTIMIZERS else tx
    assert_within_limits(tx, params, count_minimum_bytes_per_weight(peer, params))


PRESETS = {
    f"{module.__name__.rpartition('.')[2]}.{name}": preset
    for module in (torch, keras, jl.presets.timm)
    for name, preset in inspect.getmembers(module, inspect.isfunction)
    if "state_dtype" in inspect.signature(preset).parameters
    and name[0].isupper()
    and name not in ("Adafactor", "Lamb", "Muon", "SparseAdam")
}


@pytest.mark.parametrize("name", PRESETS)
def test_an_elementwise_preset_reads_and_writes_each_array_once(name):
    tx, params = PRESETS[name](RATE), trees.create_abstract_tree(LLAMA_SHAPES)
    assert_within_limits(tx, params, count_minimum_bytes_per_weight(tx, params))


@pytest.mark.parametrize("tx", [ADAMW, jl.packed(ADAMW)], ids=["plain", "packed"])
def test_resnet50_takes_fewer_kernels_than_half_its_leaves(tx):
    params = trees.create_abstract_tree(trees.resnet50())
    assert offline.count_step_costs(tx, params).kernel_count < len(params) / 2


def test_the_cpu_backend_can_be_requested():
    with jl.use_backend("cpu"):
        costs = offline.count_step_costs(clip(ADAMW), trees.create_abstract_tree(LLAMA_SHAPES))
    assert costs.branch_count == 1
