"""The time and peak memory of compiling Adam's step for very many small leaves.

Each cell is one run in a process of its own. At 10,000 leaves that takes minutes and over 10 GB.
"""

import argparse
import concurrent.futures
import multiprocessing
import resource
import time

import contenders
import jax
import optax
import trees

import jaxopt_lessons as jl

OPTIMIZERS = {
    "optax.adam": lambda: optax.adam(1e-3),
    "jl.adam": lambda: jl.adam(1e-3),
    "jl.packed(jl.adam)": lambda: jl.packed(jl.adam(1e-3)),
}


def measure(name, leaves):
    params = [jax.ShapeDtypeStruct(shape, "float32") for shape in trees.small_leaves(leaves)]
    compile_once = contenders.compiling(OPTIMIZERS[name](), params, params)
    start = time.perf_counter()
    compile_once(1)
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # as Linux counts it
    return f"{time.perf_counter() - start:.0f} s, {kilobytes / 1e6:.1f} GB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--leaves", type=int, default=10_000)
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    args, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for name in args.optimizers:
            print(f"{name}: {pool.submit(measure, name, args.leaves).result()}", flush=True)


if __name__ == "__main__":
    main()
