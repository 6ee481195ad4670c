"""The optimizers of PyTorch, Keras, timm and transformers, step for step."""

from jaxopt_lessons.presets import keras, timm, torch, transformers
from jaxopt_lessons.presets.mapping import FLAX, kernel, same

__all__ = ["FLAX", "keras", "kernel", "same", "timm", "torch", "transformers"]
