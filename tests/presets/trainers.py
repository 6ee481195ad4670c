"""Real Trainer runs on small random models, with every batch's gradient noted."""

import dataclasses
from pathlib import Path

import jax
import numpy as np

from tests.presets import peers

STEPS, SAVED_AT = 6, 3
SIZES = {"vocab_size": 13, "num_attention_heads": 2, "hidden_size": 4}
TOKENS = {"bos_token_id": 0, "eos_token_id": 0}


def build(transformers, family, layers=12):
    """A model of equal layers. GPT-2's and BERT's heads are tied to their embeddings."""
    transformers.set_seed(0)
    sizes = {**SIZES, "num_hidden_layers": layers}
    if family == "gpt2":
        return transformers.GPT2LMHeadModel(
            transformers.GPT2Config(**sizes, **TOKENS, n_positions=8)
        )
    if family == "llama":
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, intermediate_size=4))
    if family == "neox":
        return transformers.GPTNeoXForCausalLM(
            transformers.GPTNeoXConfig(**sizes, intermediate_size=4, rotary_pct=1)
        )
    config = transformers.BertConfig(**sizes, intermediate_size=4, max_position_embeddings=8)
    return transformers.BertForMaskedLM(config)


@dataclasses.dataclass
class Run:
    """The weights at the start, at the checkpoint and at the end, and each batch's gradients."""

    folder: Path
    args: object
    weights: dict
    gradients: dict

    def assert_followed(self, tx, state=None, start=SAVED_AT, tree=dict, tolerance=2e-4):
        """The error is a share of each leaf's travel, beyond float32's rounding of the weights."""
        batches = len(next(iter(self.gradients.values()))) * start // STEPS
        origin, end = tree(self.weights[start]), tree(self.weights[STEPS])
        ours, _ = peers.follow(tx, origin, tree(peers.window(self.gradients, batches)), state)
        for (path, theirs), got, first in zip(
            jax.tree.leaves_with_path(end), *map(jax.tree.leaves, (ours, origin)), strict=True
        ):
            travel, rounding = np.linalg.norm(theirs - first), 3e-7 * np.linalg.norm(theirs)
            assert np.linalg.norm(got - theirs) <= (tolerance * travel + rounding) * (travel > 0), (
                path
            )


def train(transformers, model, folder, optimizers=(None, None), **keywords):
    """Frozen and unused parameters are noted with a gradient of ones, which must have no effect."""
    defaults = {"learning_rate": 0.01, "weight_decay": 0.3, "warmup_steps": 2, "max_steps": STEPS}
    quiet = {"report_to": "none", "disable_tqdm": True, "logging_strategy": "no", "use_cpu": True}
    args = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, save_steps=SAVED_AT, **quiet, **defaults | keywords
    )
    tensors, weights, batches = dict(model.named_parameters()), {}, []
    weights[0] = peers.as_arrays(tensors)

    class Noting(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            weights[state.global_step] = peers.as_arrays(tensors)

    class Trainer(transformers.Trainer):
        def training_step(self, *arguments):
            batches.append({name: np.ones_like(x) for name, x in weights[0].items()})
            return super().training_step(*arguments)

    def note(name):  # the Trainer sums gradients that it has scaled down, and we take their mean
        scale = args.gradient_accumulation_steps
        return lambda gradient: batches[-1].update({name: scale * gradient.numpy()})

    hooks = [x.register_hook(note(name)) for name, x in tensors.items() if x.requires_grad]
    tokens = np.random.default_rng(0).integers(13, size=(24, 8)).tolist()
    data = [{"input_ids": row, "labels": row} for row in tokens]
    Trainer(
        model,
        args,
        train_dataset=data,
        eval_dataset=data[:2],
        callbacks=[Noting],
        optimizers=optimizers,
    ).train()
    for hook in hooks:
        hook.remove()
    gradients = {name: np.stack([batch[name] for batch in batches]) for name in tensors}
    return Run(Path(folder) / f"checkpoint-{SAVED_AT}", args, weights, gradients)
