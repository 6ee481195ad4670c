"""One of the two processes of `test_sharding`: `python distributed_worker.py ADDRESS RANK`."""

import functools
import os
import sys

import jax
import numpy as np
import optax
from jaxlib import _jax

import jaxopt_lessons as jl


@jax.jit
def run_training(params):
    tx = jl.adamw(0.01, state_dtype="bfloat16")
    state = tx.init(params)
    for _ in range(3):
        updates, state = tx.update(params, state, params)
        params = optax.apply_updates(params, updates)
    return params, state.mu, state.nu


def main(address, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    # Stay on loopback. Gloo would listen on the host name's address, and gRPC would use a proxy.
    gloo = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    os.environ["no_grpc_proxy"] = "127.0.0.1"  # noqa: SIM112
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    start = np.random.default_rng(0).normal(size=(16, 4)).astype(jax.numpy.bfloat16)
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), jax.P("x"))
    shards = [
        array.addressable_shards[0]
        for array in run_training(
            jax.make_array_from_callback(start.shape, rows, start.__getitem__)
        )
    ]
    equal = all(
        np.array_equal(shard.data, np.asarray(unsharded)[shard.index])
        for shard, unsharded in zip(shards, run_training(start), strict=True)
    )
    row_count = max(len(shard.data) for shard in shards)
    print(
        f"process {jax.process_index()} of {jax.process_count()} holds {row_count}"
        f" of {len(start)} rows, equal to one device's: {equal}"
    )
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
