"""The recipe of Hugging Face's Trainer, and runs that move from its checkpoints to optax."""

from jaxopt_lessons.presets.torch.others import Adafactor
from jaxopt_lessons.presets.torch.plateau import step_scheduler
from jaxopt_lessons.presets.transformers.recipe import from_arguments
from jaxopt_lessons.presets.transformers.resume import from_checkpoint
from jaxopt_lessons.presets.transformers.schedules import get_scheduler

__all__ = ["Adafactor", "from_arguments", "from_checkpoint", "get_scheduler", "step_scheduler"]
