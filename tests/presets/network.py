"""A torch run with every awkward kind of parameter, and its twin in Flax's layout."""

import jax
import numpy as np

from jaxopt_lessons import presets
from tests.presets import peers

ours = presets.torch
QKV = {
    f"{name}.kernel": ("qkv.weight", lambda x, i=i: np.split(x, 3)[i].T)
    for i, name in enumerate("qkv")
}
MAPPING = {**presets.FLAX, **QKV}
SHAPES = {
    "conv": {"kernel": (3, 2, 2, 2)},
    "square": {"kernel": (3, 3), "bias": (3,)},
    **{name: {"kernel": (2, 2)} for name in "qkv"},
    "late": {"kernel": (3, 2)},
    "still": {"embedding": (2, 2)},
    "outside": {"scale": (2,)},
}


def like():
    return jax.tree.map(np.zeros, SHAPES, is_leaf=lambda x: isinstance(x, tuple))


def network(torch, seed=0):
    torch.manual_seed(seed)
    nn = torch.nn
    model = nn.ModuleDict(
        {
            "conv": nn.Conv2d(2, 2, (3, 2), bias=False),
            "square": nn.Linear(3, 3),
            "qkv": nn.Linear(2, 6, bias=False),
            "late": nn.Linear(3, 2, bias=False),
            "still": nn.Embedding(2, 2).requires_grad_(False),
            "outside": nn.LayerNorm(2, bias=False),
        }
    )
    return model, dict(model.named_parameters())


GROUPS = [
    ["square.bias", "late.weight"],
    ["qkv.weight", "still.weight", "square.weight", "conv.weight"],
]


def optimize(torch, real, tensors, **settings):
    first, second = ([tensors[name] for name in names] for names in GROUPS)
    groups = [
        {"params": first, "lr": 0.03, "weight_decay": 0.0, "name": "head"},
        {"params": second},
    ]
    optimizer = real(groups, lr=0.01, weight_decay=0.1, **settings)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)


def random_gradients(tensors, seed, steps=10):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=(steps, *tensor.shape)) for name, tensor in tensors.items()}


def in_flax_layout(stacked):
    """Written apart from the mapping, to check it."""
    q, k, v = np.split(stacked["qkv.weight"].swapaxes(1, 2), 3, axis=2)
    return {
        "conv": {"kernel": stacked["conv.weight"].transpose(0, 3, 4, 2, 1)},
        "square": {
            "kernel": stacked["square.weight"].swapaxes(1, 2),
            "bias": stacked["square.bias"],
        },
        **{"q": {"kernel": q}, "k": {"kernel": k}, "v": {"kernel": v}},
        "late": {"kernel": stacked["late.weight"].swapaxes(1, 2)},
        "still": {"embedding": stacked["still.weight"]},
        "outside": {"scale": stacked["outside.weight"]},
    }


def half_way(torch, real=None, **settings):
    """Twenty updates, of which `late` has had only the last seven."""
    model, tensors = network(torch)
    optimizer, scheduler = optimize(torch, real or torch.optim.Adam, tensors, **settings)
    early = random_gradients(tensors, 1, 13)
    del early["late.weight"]
    peers.follow_torch(optimizer, tensors, early, scheduler)
    peers.follow_torch(optimizer, tensors, random_gradients(tensors, 2, 7), scheduler)
    return model, optimizer, scheduler, ours.import_weights(model, like(), MAPPING)
