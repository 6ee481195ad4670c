"""On a mesh, state is sharded like its params, with minimal collectives and equal results."""

import functools
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxopt_lessons as jl
from tests.support import (
    DISTINCT_RULES,
    MATRIX_RULES,
    NOT_ELEMENTWISE,
    SUM_OVER_THE_TREE,
    apply_step,
    create_mesh,
    flatten_to_float64,
    mark_slow_rules,
)

pytestmark = pytest.mark.usefixtures("quick_compiles")

COLLECTIVE = re.compile(r"all-(reduce|gather|to-all)|collective-|reduce-scatter")
SPECS = {"rows": P(("x", "y")), "tiles": P("x", "y"), "whole": P()}
DTYPES = {"rows": "bfloat16", "tiles": "float16", "whole": "float32"}
PARAMS = {
    name: np.random.default_rng(0).normal(size=(16, 8)).astype(jax.numpy.dtype(dtype))
    for name, dtype in DTYPES.items()
}


def shard_params(mesh):
    return jax.device_put(PARAMS, {name: NamedSharding(mesh, spec) for name, spec in SPECS.items()})


def assert_sharded_like(params, tree):
    for name, param in params.items():
        if tree[name] is not None and tree[name].shape == param.shape:
            assert tree[name].sharding.is_equivalent_to(param.sharding, param.ndim)


def assert_close_in_float32(actual, expected):
    np.testing.assert_allclose(
        flatten_to_float64(actual), flatten_to_float64(expected), rtol=1e-6, atol=1e-7
    )


def get_slots(state):
    return [field for field in state if isinstance(field, dict)]


def run_two_steps(tx, params, state):
    return jax.lax.fori_loop(0, 2, lambda _, carry: apply_step(tx, *carry, params), (params, state))


@functools.cache
def run_on_one_device(tx):
    params = jax.device_put(PARAMS, jax.devices("cpu")[0])
    return jax.jit(run_two_steps)(tx, params, tx.init(params))


@pytest.fixture(params=mark_slow_rules(DISTINCT_RULES))
def name(request):
    return request.param


@pytest.fixture
def tx(name):
    return DISTINCT_RULES[name](0.01, weight_decay=0.1, state_dtype="bfloat16")


@pytest.mark.contract
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_state_is_sharded_like_the_params_on_a_mesh(name, tx, axis_type):
    params = shard_params(create_mesh(axis_type))
    for state in (jax.jit(tx.init)(params), tx.init(params)):
        for slot in get_slots(state):
            assert_sharded_like(params, slot)
    compiled = jax.jit(run_two_steps).lower(tx, params, state).compile()
    collectives = {match[0] for match in COLLECTIVE.finditer(compiled.as_text())}
    if name not in MATRIX_RULES:
        assert collectives == ({"all-reduce"} if name in NOT_ELEMENTWISE else set())
    new_params, state = compiled(tx, params, state)
    for tree in (new_params, *get_slots(state)):
        assert_sharded_like(params, tree)
    if name != "soap":  # these gradients do not determine its bases; test_soap.py has some that do
        assert_close_in_float32((new_params, state), run_on_one_device(tx))


@pytest.mark.contract
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_the_factors_of_adafactor_on_a_mesh(axis_type):
    tx, params = (
        jl.adafactor(0.01, 8, stochastic_rounding=False),
        shard_params(create_mesh(axis_type)),
    )
    new_params, state = jax.jit(run_two_steps)(tx, params, jax.jit(tx.init)(params))
    assert_sharded_like(params, new_params)
    assert state.v_col["rows"].addressable_shards[0].data.shape == (2,)
    assert_close_in_float32((new_params, state), run_on_one_device(tx))


@pytest.mark.contract
def test_shard_map(name, tx):
    def run_training(params):
        return run_two_steps(tx, params, tx.init(params))[0]

    mesh, specs = create_mesh(AxisType.Auto), SPECS | {"tiles": P("x")}
    if name in SUM_OVER_THE_TREE:
        specs = dict.fromkeys(specs, P())
    mapped = jax.jit(jax.shard_map(run_training, mesh=mesh, in_specs=(specs,), out_specs=specs))
    params = jax.device_put(PARAMS, {k: NamedSharding(mesh, spec) for k, spec in specs.items()})
    compiled = mapped.lower(params).compile()
    assert not COLLECTIVE.search(compiled.as_text())
    # A shard does not know its offset, so its noise is that of a separate leaf.
    expected = dict(run_on_one_device(tx)[0])
    for leaf, count in (("rows", 8), ("tiles", 4)):
        if specs[leaf] != P():
            shards = PARAMS[leaf].reshape(count, -1, 8)
            expected[leaf] = jax.jit(jax.vmap(run_training))({leaf: shards})[leaf]
    assert_close_in_float32(compiled(params), expected)


def create_decayed_momentum():
    return optax.chain(optax.add_decayed_weights(1e-4), jl.sgd(1e-3, 0.9, state_dtype="bfloat16"))


@pytest.mark.contract
@pytest.mark.parametrize("collective", ["pmean", "all_gather"])
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    "tx", [jl.adam(1e-3), create_decayed_momentum(), optax.MultiSteps(create_decayed_momentum(), 2)]
)
def test_replicas_stay_equal_under_shard_map(tx, collective, check_vma):
    def run_training(params, state, targets):
        for _ in range(4):
            local_grads = params - targets
            if collective == "pmean":
                grads = jax.lax.pmean(local_grads, "x")
            else:
                grads = jax.lax.all_gather(local_grads, "x").mean(0)
            params, state = apply_step(tx, params, state, grads)
        return params

    copies = jax.numpy.ones((4, 256), "bfloat16")
    targets = jax.random.normal(jax.random.key(0), (4, 256), "bfloat16")
    state = tx.init(copies)
    specs = P("x"), jax.tree.map(lambda x: P("x") if x.ndim else P(), state), P("x")
    mesh = create_mesh(AxisType.Auto)
    mapped = jax.shard_map(
        run_training, mesh=mesh, in_specs=specs, out_specs=P("x"), check_vma=check_vma
    )
    with jax.numpy_dtype_promotion("standard"):  # for optax's wrappers
        ends = flatten_to_float64(jax.jit(mapped)(copies, state, targets)).reshape(4, 256)
    assert 0 < np.mean(ends != 1) < 1
    assert not np.ptp(ends, axis=0).any()


@pytest.mark.contract
def test_init_accepts_params_in_host_memory(tx):
    host = NamedSharding(create_mesh(AxisType.Auto), P("x"), memory_kind="pinned_host")
    state = jax.jit(tx.init)(jax.device_put(PARAMS, host))
    np.testing.assert_array_equal(flatten_to_float64(state), flatten_to_float64(tx.init(PARAMS)))


def test_two_processes_match_one_process():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    command = [sys.executable, Path(__file__).with_name("distributed_worker.py"), address]
    with (
        subprocess.Popen([*command, "0"], stdout=subprocess.PIPE, text=True) as first,
        subprocess.Popen([*command, "1"], stdout=subprocess.PIPE, text=True) as second,
    ):
        try:
            reports = [process.communicate(timeout=120)[0] for process in (first, second)]
        finally:
            first.kill()
            second.kill()
    for rank, report in enumerate(reports):
        assert f"process {rank} of 2 holds 8 of 16 rows, equal to one device's: True" in report
