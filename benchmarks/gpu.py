"""Tests and times the library on a GPU, beside optax, torch's fused steps and bitsandbytes.

It runs the tests marked `gpu`, then times optimizer steps on three models and a whole training
step. With `--offline` it needs no GPU, and prints the compiler's counts.
"""

import argparse
import concurrent.futures
import functools
import importlib.util
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
sys.path.insert(1, str(ROOT))  # so that it runs from a checkout, with nothing installed

import contenders
import jax
import numpy as np
import offline
import optax
import trees
from cases import RATE, RECIPES, build
from cases import clipped as build_clipped

import jaxopt_lessons as jl

MODELS = {"gpt2": trees.gpt2, "resnet50": trees.resnet50, "llama_1b": trees.llama}
GPU_TEST_FILES = "tests/backends/test_gpu.py", "tests/backends/test_agreement.py"
TORCH_PEERS = "torch", "bitsandbytes"
STEPS_PER_SAMPLE = 8  # a whole round of gradient accumulation


class Recipe(NamedTuple):
    """Our transform on weights of `dtype`, optax's on float32, and torch's optimizer if any."""

    tx: optax.GradientTransformation
    optax_tx: optax.GradientTransformation
    dtype: str = "float32"
    torch_options: dict | None = None


def build_pair(create, **details):
    return Recipe(create(jl), create(optax), **details)


_CLIPPED = {"max_norm": 1.0}
_CLIP = jl.clip_by_global_norm(1.0)
STEP_RECIPES = {
    "AdamW": build_pair(functools.partial(build, rule="adamw"), torch_options={}),
    "clip, AdamW": build_pair(build_clipped, torch_options=_CLIPPED),
    "clip, AdamW, bfloat16 weights, 8-bit state": Recipe(
        jl.chain(_CLIP, jl.adamw(RATE, state_dtype="int8")),
        build_clipped(optax),
        "bfloat16",
        _CLIPPED,
    ),
    **{row: build_pair(create) for row, create in RECIPES.items() if create is not build_clipped},
    "LAMB": build_pair(functools.partial(build, rule="lamb")),
    "Adafactor": build_pair(functools.partial(build, rule="adafactor")),
    "Prodigy": build_pair(functools.partial(build, rule="prodigy")),
}


class Measurement(NamedTuple):
    seconds: float
    peak_bytes: int

    def __str__(self):
        return f"{self.seconds * 1e3:.2f} ms, {self.peak_bytes / 1e9:.2f} GB"


def measure_seconds(run: Callable[[int], None], duration):
    """The median time of one step. `run(n)` takes n steps and waits for the device."""
    run(STEPS_PER_SAMPLE)
    samples, deadline = [], time.perf_counter() + duration
    while len(samples) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run(STEPS_PER_SAMPLE)
        samples.append((time.perf_counter() - start) / STEPS_PER_SAMPLE)
    return float(np.median(samples))


def lower_step(tx, params):
    step = contenders.donating(functools.partial(contenders.step, tx))
    return step.lower(params, jax.eval_shape(tx.init, params), params)


def compile_all(lowered_steps):
    """XLA compiles in parallel, which takes most of this benchmark's time."""
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda lowered: lowered.compile(), lowered_steps))


def measure_compiled(compiled, tx, create_params, create_inputs, duration):
    """Time `compiled(params, state, inputs)`, or return None if it does not fit the device."""
    try:
        # A state may hold the params that it was made from, and a buffer is donated only once.
        state = tx.init(create_params())
        run = contenders.repeat_step(compiled, create_params(), state, create_inputs())
        return Measurement(measure_seconds(run, duration), contenders.get_peak_bytes(compiled))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return None


@functools.partial(jax.jit, static_argnums=(1, 2))
def _generate_normal(key, shape, dtype):
    return 0.02 * jax.random.normal(key, shape, dtype)


def generate_tree(shapes, seed):
    """Random values, made on the device, for a tree of abstract arrays."""
    keys = optax.tree.split_key_like(jax.random.key(seed), shapes)
    return jax.tree.map(lambda key, x: _generate_normal(key, x.shape, x.dtype), keys, shapes)


def measure_torch(shapes, recipe, device, duration):
    """torch's fused AdamW on float32, and for an 8-bit recipe bitsandbytes' on bfloat16."""
    if recipe.torch_options is None or not importlib.util.find_spec("torch"):
        return {}
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        return {}
    peers = {"torch": (functools.partial(torch.optim.AdamW, fused=True), torch.float32)}
    if recipe.dtype == "bfloat16" and importlib.util.find_spec("bitsandbytes"):
        import bitsandbytes

        peers["bitsandbytes"] = bitsandbytes.optim.AdamW8bit, torch.bfloat16
    return {
        name: _measure_torch_optimizer(*peer, shapes, device, duration, **recipe.torch_options)
        for name, peer in peers.items()
    }


def _measure_torch_optimizer(create, dtype, shapes, device, duration, max_norm=None):
    import torch

    is_cuda = device == "cuda"
    if is_cuda:
        torch.cuda.reset_peak_memory_stats()

    def run(step_count):
        contenders.take_torch_steps(optimizer, weights, max_norm, step_count)
        if is_cuda:
            torch.cuda.synchronize()

    try:
        weights = [0.02 * torch.randn(shape, dtype=dtype, device=device) for shape in shapes]
        for weight in weights:
            weight.grad = 0.02 * torch.randn_like(weight)
        optimizer = create(weights, lr=RATE)
        seconds = measure_seconds(run, duration)
    except torch.OutOfMemoryError:
        return None
    return Measurement(seconds, torch.cuda.max_memory_allocated() if is_cuda else 0)


def measure_all_in_torch(models, recipes, device, duration):
    """It runs before JAX allocates, and releases its memory, so that each has the whole device."""
    results = {
        (model, row): measure_torch(shapes, recipe, device, duration)
        for model, shapes in models.items()
        for row, recipe in recipes.items()
    }
    if device == "cuda" and any(results.values()):
        importlib.import_module("torch").cuda.empty_cache()
    return results


def format_peer(peer, measurement):
    """A peer's measurement, and its time over ours."""
    if peer is None:
        return "out of memory"
    return f"{peer}; {peer.seconds / measurement.seconds:.2f}x" if measurement else str(peer)


def print_table(title, header, rows):
    print(f"\n{title}\n")
    for row in (header, len(header) * ["---"], *rows):
        print(f"| {' | '.join(row)} |", flush=True)


def report_steps(model, shapes, recipes, torch_results, bandwidth, duration):
    cases = [
        (tx, trees.create_abstract_tree(shapes, dtype))
        for recipe in recipes.values()
        for tx, dtype in ((recipe.tx, recipe.dtype), (recipe.optax_tx, "float32"))
    ]
    measurements = []
    for (tx, params), compiled in zip(
        cases, compile_all(lower_step(*case) for case in cases), strict=True
    ):
        weights, grads = (functools.partial(generate_tree, params, seed) for seed in (0, 1))
        measurements.append(measure_compiled(compiled, tx, weights, grads, duration))

    rows = []
    for row, case, actual, peer in zip(
        recipes, cases[::2], measurements[::2], measurements[1::2], strict=True
    ):
        # A step that is not due moves less, so accumulation has no one number of bytes.
        has_share = actual and "accumulated" not in row
        share = (
            contenders.count_minimum_bytes(*case) / actual.seconds / bandwidth if has_share else 0
        )
        peers = torch_results[model, row]
        rows.append(
            [
                row,
                str(actual or "out of memory"),
                f"{share:.0%}" if has_share else "",
                format_peer(peer, actual),
                *(format_peer(peers[x], actual) if x in peers else "" for x in TORCH_PEERS),
            ]
        )
    title = f"{model}: {trees.count_weights(cases[0][1]):,} weights in {len(shapes)} leaves"
    print_table(title, ["Step", "Ours", "Of copy bandwidth", "optax", *TORCH_PEERS], rows)


def report_training(size, batch_size, recipes, duration):
    """Forward, backward and optimizer step of the example's transformer."""
    from flax import nnx

    from examples import train_transformer as example

    graph, shapes = nnx.split(nnx.eval_shape(lambda: example.Transformer(size, nnx.Rngs(0))))
    tokens = jax.random.randint(jax.random.key(0), (batch_size, size.context + 1), 0, 256)

    def compute_loss(params, tokens):
        logits = nnx.merge(graph, params)(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def lower_training_step(tx, params):
        def step(params, state, tokens):
            return contenders.step(tx, params, state, jax.grad(compute_loss)(params, tokens))

        return contenders.donating(step).lower(params, jax.eval_shape(tx.init, params), tokens)

    rows = {row: x for row, x in recipes.items() if x.torch_options == _CLIPPED}
    cases = {row: (x.tx, x.dtype) for row, x in rows.items()}
    cases["optax: clip, AdamW"] = build_clipped(optax), "float32"
    abstract = [
        (tx, jax.tree.map(lambda x, dtype=dtype: jax.ShapeDtypeStruct(x.shape, dtype), shapes))
        for tx, dtype in cases.values()
    ]
    compiled_steps, table = compile_all(lower_training_step(*case) for case in abstract), []
    for row, (tx, params), compiled in zip(cases, abstract, compiled_steps, strict=True):
        weights = functools.partial(generate_tree, params, 0)
        result = measure_compiled(compiled, tx, weights, lambda: tokens, duration)
        speed = f"{batch_size * size.context / result.seconds:,.0f}" if result else ""
        table.append([row, str(result or "out of memory"), speed])
    weight_count = trees.count_weights(shapes)
    title = f"Training step: {weight_count:,} weights, {batch_size} × {size.context} tokens"
    print_table(title, ["Recipe", "Time, peak memory", "Tokens per second"], table)


def report_timings(models, recipes, model_size, batch_size, copy_size, duration):
    device = jax.devices()[0]
    torch_device = "cuda" if device.platform == "gpu" else "cpu"
    torch_results = measure_all_in_torch(models, recipes, torch_device, duration)
    bandwidth = copy_size / measure_seconds(contenders.copy_bytes(copy_size), duration)
    print(
        f"jax {jax.__version__} on {device.device_kind}, which copies {bandwidth / 1e12:.2f} TB/s."
    )
    print("A cell has the time and the peak memory, and for a peer, its time over ours.")
    for model, shapes in models.items():
        report_steps(model, shapes, recipes, torch_results, bandwidth, duration)
    report_training(model_size, batch_size, recipes, duration)


def report_counts(shapes, small_shapes, recipes):
    """The compiler's counts for an H100."""

    def format_costs(tx, shapes, dtype="float32"):
        costs = offline.count_step_costs(tx, trees.create_abstract_tree(shapes, dtype))
        return "{:.1f} | {:.2f} | {} | {}".format(*costs)

    header = ["Bytes per weight", "Temporaries", "Kernels", "Branches"]
    header = ["Step", *header, *(f"optax: {name.lower()}" for name in header)]
    print(f"jax {jax.__version__}, compiled offline for an H100. These are counts, not timings.")
    rows = (
        [row, format_costs(x.tx, shapes, x.dtype), format_costs(x.optax_tx, shapes)]
        for row, x in recipes.items()
    )
    print_table("Two blocks of Llama 3.2 1B. optax has float32 weights.", header, rows)
    adamw, peer = build(jl, "adamw"), format_costs(build(optax, "adamw"), small_shapes)
    steps = {"AdamW": adamw, "AdamW, packed": jl.packed(adamw)}
    rows = ([row, format_costs(tx, small_shapes), peer] for row, tx in steps.items())
    print_table("ResNet-50", header, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--offline", action="store_true", help="print counts; needs jax[cuda13]")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--skip-tests", action="store_true", help="only time")
    args = parser.parse_args()
    if args.offline:
        if not any(importlib.util.find_spec(f"jax_cuda{x}_plugin") for x in (12, 13)):
            parser.error('--offline needs the CUDA compiler: pip install "jax[cuda13]"')
        jax.config.update("jax_platforms", "cpu")
        report_counts(trees.llama(blocks=2, words=8192), trees.resnet50(), STEP_RECIPES)
        return
    # The tests and torch need memory too.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_PYTHON_CLIENT_MEM_FRACTION="0.9")
    if jax.default_backend() != "gpu":
        parser.error("JAX finds no GPU. For the compiler's counts, pass --offline.")
    tests = [sys.executable, "-m", "pytest", "-q", "-n", "8", "-m", "gpu", *GPU_TEST_FILES]
    status = 0 if args.skip_tests else subprocess.run(tests, cwd=ROOT).returncode

    from examples.train_transformer import SIZES

    models = {name: MODELS[name]() for name in args.models}
    report_timings(models, STEP_RECIPES, SIZES["gpt2"], batch_size=4, copy_size=2**32, duration=0.3)
    sys.exit(status)


if __name__ == "__main__":
    main()
