"""Train a small convolutional network in torch, and move it to Flax NNX half way.

Plots torch's own second half, ours, and the obvious optax port. Needs torch and the examples extra.
"""

import argparse

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
import torch
from flax import nnx
from rich.progress import track
from sklearn.datasets import load_digits

from jaxopt_lessons import presets

BATCH, BATCHES = 64, 28
RECIPE = {"lr": 1e-3, "momentum": 0.9, "weight_decay": 1e-4}
COLORS = "#0072B2", "#E69F00", "#D55E00"


class TorchNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(1, 8, 3)
        self.hidden = torch.nn.Linear(8 * 6 * 6, 32)
        self.out = torch.nn.Linear(32, 10)

    def forward(self, images):
        x = self.conv(images[:, None]).tanh()
        return self.out(self.hidden(x.flatten(1)).tanh())


class FlaxNet(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(1, 8, (3, 3), padding="VALID", rngs=rngs)
        self.hidden = nnx.Linear(8 * 6 * 6, 32, rngs=rngs)
        self.out = nnx.Linear(32, 10, rngs=rngs)

    def __call__(self, images):
        x = nnx.tanh(self.conv(images[..., None]))
        x = x.transpose(0, 3, 1, 2).reshape(len(x), -1)  # torch flattens channels first
        return self.out(nnx.tanh(self.hidden(x)))


def shuffled_epochs(count):
    images, labels = load_digits(return_X_y=True)
    images, rng = np.float32(images / 16).reshape(-1, 8, 8), np.random.default_rng(0)
    orders = (rng.permutation(len(labels))[: BATCHES * BATCH] for _ in range(count))
    return [[(images[i], labels[i]) for i in order.reshape(BATCHES, BATCH)] for order in orders]


def train_torch(model, optimizer, scheduler, epochs, title):
    losses = []
    for epoch in track(epochs, title.ljust(20)):
        for images, labels in epoch:
            optimizer.zero_grad()
            logits = model(torch.from_numpy(images))
            loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        scheduler.step()
    return np.reshape(losses, (-1, BATCHES)).mean(axis=1)


def train_flax(graph, params, tx, state, epochs, title):
    def loss_of(params, images, labels):
        logits = nnx.merge(graph, params)(images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    @jax.default_matmul_precision("highest")  # accelerators otherwise round more than torch's CPU
    def step(params, state, images, labels):
        loss, grads = jax.value_and_grad(loss_of)(params, images, labels)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    losses = []
    for epoch in track(epochs, title.ljust(20)):
        for batch in epoch:
            params, state, loss = step(params, state, *batch)
            losses.append(float(loss))
    return np.reshape(losses, (-1, BATCHES)).mean(axis=1)


def obvious_port(epochs):
    """optax's namesakes, with the recipe's numbers."""
    rate = optax.cosine_decay_schedule(RECIPE["lr"], epochs * BATCHES)
    rmsprop = optax.rmsprop(rate, decay=0.99, momentum=RECIPE["momentum"])
    return optax.chain(optax.add_decayed_weights(RECIPE["weight_decay"]), rmsprop)


def plot(first, theirs, ports, path):
    half, epochs = len(first), np.arange(1, len(first) + len(theirs) + 1)
    figure, (loss, gap) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    loss.semilogy(epochs, [*first, *theirs], color="0.7", linewidth=5, label="torch throughout")
    for (name, losses), color in zip(ports.items(), COLORS, strict=True):
        loss.semilogy(epochs[half - 1 :], [first[-1], *losses], ".--", color=color, label=name)
        gap.semilogy(epochs[half:], abs(losses / theirs - 1), ".--", color=color)
    loss.axvline(half, color="0.3", linewidth=0.8, linestyle=":", label="move to Flax NNX")
    loss.set(xlabel="epoch", ylabel="mean training loss", title="RMSprop on handwritten digits")
    gap.set(xlabel="epoch", ylabel="relative difference", title="Distance from torch's loss")
    for axes in loss, gap:
        axes.locator_params(axis="x", integer=True)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=120)
    plt.close(figure)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20, help="in all (default: %(default)s)")
    parser.add_argument("--out", default="port_from_torch.png", help="the plot (%(default)s)")
    options = parser.parse_args(arguments)
    if options.epochs < 2:
        parser.error("--epochs must be at least 2")
    print(f"torch on the CPU, JAX on {jax.devices()[0].device_kind}")
    epochs, half = shuffled_epochs(options.epochs), options.epochs // 2

    torch.manual_seed(0)
    model = TorchNet()
    optimizer = torch.optim.RMSprop(model.parameters(), **RECIPE)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs)
    first = train_torch(model, optimizer, scheduler, epochs[:half], "torch, first half")

    # The port. One mapping carries the weights and the optimizer's state.
    graph, params = nnx.split(FlaxNet(nnx.Rngs(0)))
    params = presets.torch.import_weights(model, params, presets.FLAX)
    tx, state = presets.torch.from_optimizer(
        optimizer,
        params,
        model=model,
        mapping=presets.FLAX,
        scheduler=scheduler,
        steps_per_epoch=BATCHES,
    )

    obvious = obvious_port(options.epochs)
    starts = {
        "from_optimizer": (tx, state),
        "optax, fresh state": (obvious, obvious.init(params)),
        "optax, state copied": (obvious, optax.tree.set(obvious.init(params), **state._asdict())),
    }
    theirs = train_torch(model, optimizer, scheduler, epochs[half:], "torch, second half")
    ports = {
        name: train_flax(graph, params, *start, epochs[half:], name)
        for name, start in starts.items()
    }

    print(f"{'second half':20}{'final loss':>12}{'largest relative difference':>30}")
    for name, losses in {"torch": theirs, **ports}.items():
        print(f"{name:20}{losses[-1]:12.6f}{abs(losses / theirs - 1).max():30.1e}")
    plot(first, theirs, ports, options.out)
    print(f"Saved {options.out}")


if __name__ == "__main__":
    main()
