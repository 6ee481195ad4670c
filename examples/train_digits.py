"""Train a network on handwritten digits with five optimizers, each beside its optax builtin.

The 1,797 images are Alpaydin and Kaynak's, from the UCI repository, as bundled with scikit-learn.
"""

import functools
import itertools
import time
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
import optax
import rich.box
import rich.console
import rich.progress
import rich.table
import sklearn.datasets
import sklearn.model_selection
import typer

import jaxopt_lessons as jl

BATCH_SIZE = 64

# Each optimizer's name in both libraries, its first rate and its other settings.
RECIPES = {
    "momentum": ("sgd", 0.2, {"momentum": 0.9}),
    "AdaGrad": ("adagrad", 0.05, {"initial_accumulator_value": 1e-4}),
    "RMSProp": ("rmsprop", 0.005, {}),
    "AdaDelta": ("adadelta", 1.0, {"rho": 0.95, "eps": 1e-5}),
    "Adam": ("adam", 0.01, {}),
}

COLUMNS = [
    "accuracy\nours",
    "accuracy\noptax",
    "distance\nfrom optax",
    "rounding\nalone",
    "µs/step\nours",
    "µs/step\noptax",
]
NOTES = """\
distance: between the final weights, as a share of how far optax's travelled.
rounding alone: the same for optax against itself, with the last bit of the
  starting weights changed. Training amplifies that, so it is the yardstick.
  It is low for Adam, where optax also loses digits of 1 - 0.999^t in float32.
µs/step: gradient and update; medians over epochs, which the two run in turn."""


def make_optimizer(library, recipe, steps):
    """`library` is `jl` or `optax`: nothing else differs between the two runs."""
    name, rate, settings = recipe
    schedule = optax.cosine_decay_schedule(rate, steps)
    optimizer = getattr(library, name)(schedule, **settings)
    return library.chain(library.clip_by_global_norm(1.0), optimizer)


def init_network(rng, sizes):
    return [
        {"w": rng.normal(0, n**-0.5, (n, m)).astype("float32"), "b": np.zeros(m, "float32")}
        for n, m in itertools.pairwise(sizes)
    ]


def predict(params, images):
    *hidden, last = params
    for layer in hidden:
        images = jax.nn.gelu(images @ layer["w"] + layer["b"])
    return images @ last["w"] + last["b"]


def loss(params, images, labels):
    targets = optax.smooth_labels(jax.nn.one_hot(labels, 10), alpha=0.1)
    return optax.softmax_cross_entropy(predict(params, images), targets).mean()


def make_step(tx):
    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, batch):
        updates, state = tx.update(jax.grad(loss)(params, *batch), state, params)
        return optax.apply_updates(params, updates), state

    return step


class Run:
    """One network in training, with the seconds per step of each epoch so far."""

    def __init__(self, tx, step, start):
        self.step, self.params, self.seconds = step, jax.tree.map(jnp.array, start), []
        self.state = jax.jit(tx.init)(self.params)

    def train(self, batches):
        began = time.perf_counter()
        for batch in batches:
            self.params, self.state = self.step(self.params, self.state, batch)
        jax.block_until_ready(self.params)
        self.seconds.append((time.perf_counter() - began) / len(batches))


def load_digits(seed):
    """Return (images, labels) to train on, and a quarter of the data to hold out."""
    images, labels = sklearn.datasets.load_digits(return_X_y=True)
    images = (images / 8 - 0.6).astype("float32")  # pixels run from 0 to 16, with a mean near 5
    split = sklearn.model_selection.train_test_split(
        images, labels, stratify=labels, random_state=seed
    )
    return split[::2], split[1::2]


def shuffled_batches(rng, images, labels):
    rows = rng.permutation(len(images))[: len(images) // BATCH_SIZE * BATCH_SIZE]
    return jax.device_put([(images[r], labels[r]) for r in rows.reshape(-1, BATCH_SIZE)])


def train_side_by_side(recipe, start, epochs, on_epoch):
    """Return our run, optax's, and optax's again from a start that differs in the last bit."""
    our_tx, their_tx = (make_optimizer(lib, recipe, sum(map(len, epochs))) for lib in (jl, optax))
    ours, theirs = (Run(tx, make_step(tx), start) for tx in (our_tx, their_tx))
    nudged = Run(their_tx, theirs.step, jax.tree.map(lambda w: np.nextafter(w, 2 * w), start))
    for epoch, batches in enumerate(epochs):
        # Taking turns, and changing who goes first, lets a busy machine slow both alike.
        for run in (ours, theirs) if epoch % 2 else (theirs, ours):
            run.train(batches)
        on_epoch()
    for batches in epochs:  # afterwards, or it would keep optax's compiled step warm in the cache
        nudged.train(batches)
    return ours, theirs, nudged


def distance(params, other):
    return optax.tree.norm(optax.tree.sub(params, other))


def table_row(runs, start, held_out):
    ours, theirs, nudged = runs
    images, labels = held_out
    timed = (ours, theirs)
    travelled = distance(theirs.params, start)
    apart = [distance(run.params, theirs.params) / travelled for run in (ours, nudged)]
    return (
        *(f"{np.mean(predict(run.params, images).argmax(1) == labels):.1%}" for run in timed),
        *(f"{share:.0e}" if share else "0" for share in apart),
        *(f"{1e6 * np.median(run.seconds[1:]):.0f}" for run in timed),  # the first epoch compiles
    )


def main(
    epochs: Annotated[int, typer.Option(min=2, help="Passes over the training images.")] = 60,
    width: Annotated[int, typer.Option(min=1, help="Units in each of two hidden layers.")] = 128,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="For split, start, order.")] = 0,
):
    """Train on handwritten digits with five optimizers, each beside its optax builtin."""
    rng = np.random.default_rng(seed)
    training, held_out = load_digits(seed)
    start = init_network(rng, [64, width, width, 10])
    batches = [shuffled_batches(rng, *training) for _ in range(epochs)]

    console = rich.console.Console(highlight=False)
    table = rich.table.Table("optimizer", box=rich.box.SIMPLE_HEAD)
    for heading in COLUMNS:
        table.add_column(heading, justify="right")
    with rich.progress.Progress(console=console, auto_refresh=False) as progress:
        for name, recipe in RECIPES.items():
            task = progress.add_task(name, total=epochs)
            advance = functools.partial(progress.update, task, advance=1, refresh=True)
            runs = train_side_by_side(recipe, start, batches, advance)
            table.add_row(name, *table_row(runs, start, held_out))

    device = jax.devices()[0]
    console.print(f"\nDevice: [bold]{device.device_kind}[/] ({device}), jax {jax.__version__}")
    console.print(
        f"{optax.tree.size(start):,} weights, {epochs} epochs on {len(training[0]):,} images, "
        f"{len(held_out[0])} held out"
    )
    console.print(table)
    console.print(NOTES, style="dim")


if __name__ == "__main__":
    typer.run(main)
