"""The parameter trees that the benchmarks step, filled with random numbers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np


def mlp():
    return [(64, 128), (128,), (128, 10), (10,)]


def wide_mlp():
    return 4 * [(1024, 1024), (1024,)]


def resnet50():
    def conv_and_norm(side, fan_in, fan_out):
        return [(side, side, fan_in, fan_out), (fan_out,), (fan_out,)]

    shapes, channels = conv_and_norm(7, 3, 64), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes += conv_and_norm(1, channels, 4 * width)
        for _ in range(blocks):
            shapes += conv_and_norm(1, channels, width) + conv_and_norm(3, width, width)
            shapes += conv_and_norm(1, width, 4 * width)
            channels = 4 * width
    return [*shapes, (2048, 1000), (1000,)]


def gpt2(blocks=12, words=50257):
    norm = [(768,), (768,)]
    dense = [(768, 2304), (768, 768), (768, 3072), (3072, 768)]
    block = 2 * norm + dense + [shape[1:] for shape in dense]
    return [(words, 768), (1024, 768), *blocks * block, *norm]


def gpt2_matrices():
    """The hidden matrices of two of GPT-2's twelve equal blocks."""
    return 2 * [(768, 2304), (768, 768), (768, 3072), (3072, 768)]


def llama(blocks=16, words=128256):
    """Llama 3.2 1B, whose embedding is also its output head."""
    attention = [(2048, 2048), (2048, 512), (2048, 512), (2048, 2048)]
    block = [(2048,), *attention, (2048,), (2048, 8192), (2048, 8192), (8192, 2048)]
    return [(words, 2048), *blocks * block, (2048,)]


def lenet():
    kernels = [(5, 5, 3, 6), (5, 5, 6, 16), (400, 120), (120, 84), (84, 10)]
    return kernels + [shape[-1:] for shape in kernels]


def vit_blocks():
    """Two of ViT-Base's blocks, with Flax's shapes for attention."""
    attention = 3 * [(768, 12, 64), (12, 64)] + [(12, 64, 768)]
    return 2 * [*attention, (768, 3072), (3072,), (3072, 768), *6 * [(768,)]]


def small_leaves(count=1000):
    shapes = itertools.cycle([(64,), (16, 16), (128,), (8, 32), (3, 3, 4, 8)])
    return list(itertools.islice(shapes, count))


TREES = {
    "mlp": mlp,
    "resnet50": resnet50,
    "gpt2": gpt2,
    "gpt2_blocks": lambda: gpt2(blocks=4, words=8192),
    "small": small_leaves,
    "gpt2_matrices": gpt2_matrices,
    "square": lambda: 4 * [(1024, 1024)],
    "small_matrices": lambda: 8 * [(64, 64), (64, 256), (128, 32), (16, 16)],
    "wide_mlp": wide_mlp,
    "lenet": lenet,
    "vit_blocks": vit_blocks,
}


def random_tree(shapes, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    leaves = (rng.standard_normal(shape, np.float32).astype(jnp.dtype(dtype)) for shape in shapes)
    return {f"leaf{index:05}": jnp.array(leaf) for index, leaf in enumerate(leaves)}


def create_abstract_tree(shapes, dtype="float32"):
    return {f"leaf{i:05}": jax.ShapeDtypeStruct(shape, dtype) for i, shape in enumerate(shapes)}


def size_in_bytes(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def count_weights(tree):
    return sum(leaf.size for leaf in jax.tree.leaves(tree))
