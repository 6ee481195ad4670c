"""Train a byte-level Flax NNX transformer with bfloat16 weights, sharded over every device.

It uses the README's recipe: 8-bit state, clipping, gradient accumulation and skipping.

Stop it at any moment, even with `kill -9`. The same command resumes, and ends at the same loss.
"""

import contextlib
import dataclasses
import hashlib
import math
import pydoc_data.topics
import time
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import rich.progress
import typer
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxopt_lessons as jl


class ModelSize(NamedTuple):
    width: int
    layers: int
    context: int
    head_size: int
    vocabulary: int = 256
    ties_head: bool = False


SIZES = {
    "tiny": ModelSize(64, 2, 64, 16),  # 0.14 million weights
    "small": ModelSize(256, 4, 256, 64),  # 3.3 million
    "medium": ModelSize(512, 8, 512, 64),  # 26 million
    # 124 million. Bytes use 256 rows of its embedding, but a step costs what GPT-2 small's does.
    "gpt2": ModelSize(768, 12, 1024, 64, 50257, ties_head=True),
}
ACCUMULATION_STEPS = 4
HELD_OUT_TOKENS = 2**15
# For the tiny size. The default for another falls with the root of its width.
RATES = {"adamw": 3e-3, "muon": 2.4e-2, "soap": 2.4e-2, "lion": 1e-3}


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that decides a run's result, beside the text."""

    steps: int = 1500
    width: int = 64
    layers: int = 2
    batch_size: int = 16
    learning_rate: float = RATES["adamw"]
    dtype: str = "bfloat16"
    seed: int = 0
    optimizer: str = "adamw"
    size: str = "tiny"
    recipe: str = "readme"


class Block(nnx.Module):
    def __init__(self, width, head_size, rngs):
        self.norms = nnx.List([nnx.RMSNorm(width, rngs=rngs) for _ in range(2)])
        self.attend = nnx.MultiHeadAttention(
            width // head_size, width, use_bias=False, decode=False, rngs=rngs
        )
        self.expand = nnx.Linear(width, 4 * width, rngs=rngs)
        self.contract = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x):
        x += self.attend(self.norms[0](x), mask=jnp.tri(x.shape[-2], dtype=bool)[None, None])
        return x + self.contract(nnx.gelu(self.expand(self.norms[1](x))))


class Transformer(nnx.Module):
    def __init__(self, size, rngs):
        width = size.width
        # This dtype makes all activations float32.
        self.bytes = nnx.Embed(size.vocabulary, width, dtype=jnp.float32, rngs=rngs)
        self.positions = nnx.Embed(size.context, width, rngs=rngs)
        self.blocks = nnx.Sequential(
            *(Block(width, size.head_size, rngs) for _ in range(size.layers))
        )
        self.norm = nnx.RMSNorm(width, rngs=rngs)
        self.head = None if size.ties_head else nnx.Linear(width, size.vocabulary, rngs=rngs)

    def __call__(self, tokens):
        x = self.bytes(tokens) + self.positions(jnp.arange(tokens.shape[-1]))
        return (self.head or self.bytes.attend)(self.norm(self.blocks(x)))


def get_model_size(settings):
    return SIZES[settings.size]._replace(width=settings.width, layers=settings.layers)


def is_matrix(params):
    """Biases and the norms' scales do not decay."""
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def make_optimizer(settings, library=jl, **options):
    """`library` and `options` let the benchmarks run optax, or choose the dtype of the state."""
    is_plain = settings.recipe == "plain"
    update_count = settings.steps if is_plain else math.ceil(settings.steps / ACCUMULATION_STEPS)
    shape = optax.warmup_cosine_decay_schedule(0, 1, update_count // 10, update_count, 0.1)

    def schedule(count):
        return settings.learning_rate * shape(count)

    options |= {
        "adamw": {"b2": 0.99},
        # Its steps are then as large as AdamW's, which it leaves the embeddings and the head to.
        "muon": {"consistent_rms": 0.2, "adam_b2": 0.99, "adam_weight_decay": 0.1},
        "soap": {"b2": 0.99},
        "lion": {},
    }[settings.optimizer]
    if library is jl and not is_plain:
        options.setdefault("state_dtype", "int8")
    optimizer = getattr(library, settings.optimizer)
    tx = library.chain(
        library.clip_by_global_norm(1.0),
        optimizer(schedule, weight_decay=0.1, mask=is_matrix, **options),
    )
    return (
        tx if is_plain else library.apply_if_finite(library.MultiSteps(tx, ACCUMULATION_STEPS), 10)
    )


def spread(array, axis):
    """Split an array over all devices along one axis, or copy it to each if that does not fit."""
    mesh = jax.make_mesh((jax.device_count(),), ("devices",), axis_types=(AxisType.Auto,))
    spec = [None] * array.ndim
    if array.ndim and array.shape[axis] % mesh.size == 0:
        spec[axis] = "devices"
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec(*spec)))


def spread_state(*modules):
    nnx.update(modules, jax.tree.map(lambda leaf: spread(leaf, -1), nnx.state(modules)))


@nnx.jit(static_argnums=(0, 1))  # so that no device ever holds the whole model
def build(settings, tx):
    model = Transformer(get_model_size(settings), nnx.Rngs(settings.seed))
    nnx.update(model, optax.tree.cast(nnx.state(model, nnx.Param), settings.dtype))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    spread_state(model, optimizer)
    return model, optimizer


@nnx.jit
def mean_loss(model, windows):
    """The cross-entropy of each next byte, in nats."""
    windows = spread(windows, 0).astype(int)
    logits = model(windows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


@nnx.jit(donate_argnums=(0, 1))
def train_step(model, optimizer, windows):
    loss, grads = nnx.value_and_grad(mean_loss)(model, windows)
    optimizer.update(model, grads)
    spread_state(model, optimizer)
    return loss


def read_text(file):
    """A file's bytes as they are, or else those of Python's language reference."""
    if file is not None:
        return file.read_bytes()
    paragraphs = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
    unique = dict.fromkeys(paragraphs)  # repeats would leak into the held-out part
    return "\n\n".join(unique).encode()


def split_windows(text, context=SIZES["tiny"].context):
    """Every window of the first nine tenths of the text, and evenly spaced ones of the rest."""
    tokens = np.frombuffer(text, np.uint8)
    if len(tokens) < (least := 10 * (context + 1)):
        raise typer.BadParameter(f"The text has {len(tokens)} bytes, and needs {least} or more.")
    training, held_out = (
        np.lib.stride_tricks.sliding_window_view(part, context + 1)
        for part in np.split(tokens, [len(tokens) * 9 // 10])
    )
    return training, held_out[
        np.linspace(0, len(held_out) - 1, HELD_OUT_TOKENS // context, dtype=int)
    ]


def batch_at(step, windows, settings):
    """It depends on the step alone, so a checkpoint needs no state of a data loader."""
    rng = np.random.default_rng([settings.seed, step])
    return windows[rng.integers(len(windows), size=settings.batch_size)]


def get_run_directory(root, settings, text):
    """Each text and settings get their own directory, so no run loads or replaces another's."""
    run = f"{settings}"
    for omitted in ("optimizer='adamw'", "size='tiny'", "recipe='plain'"):  # saved runs lack these
        run = run.replace(f", {omitted}", "")
    return root.expanduser().resolve() / hashlib.sha256(run.encode() + text).hexdigest()[:12]


def open_checkpoints(root, settings, text):
    directory = get_run_directory(root, settings, text)
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise typer.BadParameter(f"Cannot keep checkpoints in {root}: {error.strerror}.") from None
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    return ocp.CheckpointManager(directory, options=options, metadata=dataclasses.asdict(settings))


def train(settings, text, root, save_every):
    context = SIZES[settings.size].context
    training, held_out = split_windows(text, context)
    with open_checkpoints(root, settings, text) as manager:
        both = model, optimizer = build(settings, make_optimizer(settings))
        weights = optax.tree.size(nnx.state(model, nnx.Param))
        print(f"{weights:,} {settings.dtype} weights, {len(text):,} bytes of text")
        if done := manager.latest_step() or 0:
            nnx.update(both, manager.restore(done, args=ocp.args.StandardRestore(nnx.state(both))))
            print(f"Resuming from step {done} in {manager.directory}")
        else:
            print(f"No checkpoint has this text and these settings. Starting {manager.directory}")

        durations = []
        for step in rich.progress.track(range(done + 1, settings.steps + 1), "Training"):
            start = time.perf_counter()
            loss = float(train_step(model, optimizer, batch_at(step, training, settings)))
            durations.append(time.perf_counter() - start)
            if not math.isfinite(loss):
                raise SystemExit(f"The loss is {loss} at step {step}. Try another --learning-rate.")
            if step % save_every == 0 or step == settings.steps:
                manager.save(step, args=ocp.args.StandardSave(nnx.state(both)))
                print(f"step {step:>6}  loss {loss:.4f}", flush=True)
    if durations := durations[2:]:  # the first steps compile
        print(f"Speed: {settings.batch_size * context / np.mean(durations):,.0f} tokens per second")
    loss = np.mean([mean_loss(model, part) for part in np.split(held_out, 4)])
    print(f"Held-out loss: {loss:.6f} nats per byte")
    return model, optimizer


def main(
    file: Annotated[
        Path | None,
        typer.Argument(exists=True, dir_okay=False, help="Text; by default, Python's reference."),
    ] = None,
    steps: Annotated[int, typer.Option(min=1)] = Settings.steps,
    size: Annotated[
        Literal["tiny", "small", "medium", "gpt2"],
        typer.Option(help="0.14, 3.3, 26 or 124 million weights."),
    ] = Settings.size,
    width: Annotated[int | None, typer.Option(min=1, help="By default, that of --size.")] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="By default, those of --size.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Over all devices.")] = Settings.batch_size,
    optimizer: Annotated[
        Literal["adamw", "muon", "soap", "lion"], typer.Option()
    ] = Settings.optimizer,
    recipe: Annotated[
        Literal["readme", "plain"] | None,
        typer.Option(
            help="plain only clips, and has float32 state. The default is readme, unless there "
            "is a plain run to resume."
        ),
    ] = None,
    backend: Annotated[
        Literal["reference", "cpu", "gpu", "tpu"] | None,
        typer.Option(help="By default, that of the device."),
    ] = None,
    learning_rate: Annotated[
        float | None,
        typer.Option(min=0, help="The peak; by default, one that suits the optimizer."),
    ] = None,
    dtype: Annotated[Literal["bfloat16", "float32"], typer.Option()] = Settings.dtype,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1)] = Settings.seed,
    checkpoints: Annotated[Path, typer.Option(help="A directory per run.")] = Path("checkpoints"),
    save_every: Annotated[int, typer.Option(min=1, help="Steps between checkpoints.")] = 250,
):
    """Train a transformer on a text. Run the same command again to resume."""
    default = SIZES[size]
    width, layers = width or default.width, layers or default.layers
    if width % default.head_size:
        raise typer.BadParameter(f"--width must be a multiple of {default.head_size}, got {width}.")
    print(f"Device: {jax.device_count()} × {jax.devices()[0].device_kind}, jax {jax.__version__}")
    if batch_size % jax.device_count():
        print("--batch-size is no multiple of that, so every device computes the whole batch.")
    if learning_rate is None:
        learning_rate = RATES[optimizer] * (SIZES["tiny"].width / default.width) ** 0.5
    settings = Settings(
        steps, width, layers, batch_size, learning_rate, dtype, seed, optimizer, size, "plain"
    )
    text = read_text(file)
    if recipe is None:
        recipe = "plain" if get_run_directory(checkpoints, settings, text).exists() else "readme"
    with jl.use_backend(backend) if backend else contextlib.nullcontext():
        train(dataclasses.replace(settings, recipe=recipe), text, checkpoints, save_every)


if __name__ == "__main__":
    typer.run(main)
