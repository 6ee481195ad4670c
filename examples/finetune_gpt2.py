"""Fine-tune a pretrained GPT-2 on a text, with bfloat16 weights and 8-bit AdamW, in plain JAX.

The recipe is a Hugging Face Trainer's: warm-up and decay, clipping, accumulation, and no weight
decay for biases and norms. The result is a folder that transformers loads.
"""

import contextlib
import functools
import json
import math
import pydoc_data.topics
import shutil
from pathlib import Path
from typing import Annotated, Literal

import charset_normalizer
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import rich.progress
import safetensors
import safetensors.flax
import tokenizers
import typer

import jaxopt_lessons as jl

TOKENIZER_FILES = ["tokenizer*.json", "vocab.json", "merges.txt", "special_tokens_map.json"]
ACTIVATIONS = {
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], jax.nn.gelu),
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
}
DEFAULT_CONFIG = {
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
WEIGHT_DECAY, WARMUP_SHARE, MAX_GRAD_NORM = 0.01, 0.1, 1.0
HELD_OUT_WINDOWS, PROMPT_TOKENS, SAMPLE_TOKENS = 32, 8, 40

Setup = Literal["int8", "optax-float32", "optax-bfloat16"]


def make_optimizer(setup, rate, steps, accumulate):
    """Ours, or the same recipe in optax to compare with."""
    if setup == "int8":
        return jl.presets.transformers.from_arguments(
            learning_rate=rate,
            max_steps=steps,
            warmup_steps=WARMUP_SHARE,
            weight_decay=WEIGHT_DECAY,
            max_grad_norm=MAX_GRAD_NORM,
            gradient_accumulation_steps=accumulate,
            state_dtype="int8",
        )
    warmup = math.ceil(WARMUP_SHARE * steps)
    schedule = jl.presets.transformers.get_scheduler("linear", rate, warmup, steps)
    matrices = functools.partial(jax.tree.map, lambda weight: weight.ndim > 1)
    adamw = optax.adamw(schedule, weight_decay=WEIGHT_DECAY, mask=matrices)
    tx = optax.chain(optax.clip_by_global_norm(MAX_GRAD_NORM), adamw)
    return optax.MultiSteps(tx, accumulate) if accumulate > 1 else tx


class GPT2:
    """The model's arithmetic, in float32 and without dropout. Weights have transformers' names."""

    def __init__(self, config):
        self.config = DEFAULT_CONFIG | config

    def features(self, params, tokens):
        x = params["wte.weight"][tokens].astype(jnp.float32)
        x += params["wpe.weight"][: tokens.shape[-1]].astype(jnp.float32)
        activation = ACTIVATIONS[self.config["activation_function"]]
        for layer in range(self.config["n_layer"]):
            x += self.attention(params, layer, self.norm(params, f"h.{layer}.ln_1", x))
            wide = self.linear(
                params, f"h.{layer}.mlp.c_fc", self.norm(params, f"h.{layer}.ln_2", x)
            )
            x += self.linear(params, f"h.{layer}.mlp.c_proj", activation(wide))
        return self.norm(params, "ln_f", x)

    def attention(self, params, layer, x):
        parts = jnp.split(self.linear(params, f"h.{layer}.attn.c_attn", x), 3, -1)
        q, k, v = (part.reshape(*x.shape[:-1], self.config["n_head"], -1) for part in parts)
        scale = q.shape[-1] ** -0.5 if self.config["scale_attn_weights"] else 1.0
        scale /= layer + 1 if self.config["scale_attn_by_inverse_layer_idx"] else 1
        mixed = jax.nn.dot_product_attention(q, k, v, scale=scale, is_causal=True)
        return self.linear(params, f"h.{layer}.attn.c_proj", mixed.reshape(x.shape))

    def linear(self, params, name, x):
        return x @ params[f"{name}.weight"].astype(jnp.float32) + params[f"{name}.bias"]

    def norm(self, params, name, x):
        x = jax.nn.standardize(x, epsilon=self.config["layer_norm_epsilon"], algorithm="stable")
        return x * params[f"{name}.weight"] + params[f"{name}.bias"]

    def logits(self, params, features):
        return features @ params.get("lm_head.weight", params["wte.weight"]).astype(jnp.float32).T

    def loss(self, params, windows):
        logits = self.logits(params, self.features(params, windows[:, :-1]))
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


def find_model(name):
    """The folder of a model, which is downloaded first if the name is no folder."""
    if Path(name).is_dir():
        return Path(name)
    try:
        patterns = ["config.json", "model*.safetensors", *TOKENIZER_FILES]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the hub's client has many kinds
        raise typer.BadParameter(
            f"{name} is no folder, and downloading it failed: {error}"
        ) from None


def read_config(folder):
    try:
        config = json.loads((folder / "config.json").read_text("utf-8"))
    except (OSError, ValueError) as error:
        raise typer.BadParameter(f"Cannot read config.json in {folder}: {error}") from None
    if config.get("model_type") != "gpt2" or config.get("add_cross_attention"):
        raise typer.BadParameter(f"The model is a {config.get('model_type')}, not a plain GPT-2.")
    if (activation := (DEFAULT_CONFIG | config)["activation_function"]) not in ACTIVATIONS:
        raise typer.BadParameter(f"The model uses {activation}, not one of {list(ACTIVATIONS)}.")
    return config


def read_tokenizer(folder):
    if (folder / "tokenizer.json").exists():
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer
    files = folder / "vocab.json", folder / "merges.txt"
    if not all(file.exists() for file in files):
        raise typer.BadParameter(f"{folder} needs tokenizer.json, or vocab.json and merges.txt.")
    return tokenizers.ByteLevelBPETokenizer(*map(str, files))


def read_weights(folder, model, dtype):
    """One tensor at a time, so that a float32 copy of the whole model is never in memory."""
    params = {}
    for path in sorted(folder.glob("model*.safetensors")):
        try:
            file = safetensors.safe_open(path, "numpy", backend="pread")
        except safetensors.SafetensorError as error:
            raise typer.BadParameter(f"{path} is damaged: {error}") from None
        with file:
            for name in file.offset_keys():
                is_mask = name.endswith((".attn.bias", ".attn.masked_bias"))
                is_twin = name == "lm_head.weight" and model.config["tie_word_embeddings"]
                if not (is_mask or is_twin):
                    weight = file.get_tensor(name).astype(dtype, copy=False)
                    params[name.removeprefix("transformer.")] = jax.device_put(weight)
    if "wte.weight" not in params:
        raise typer.BadParameter(f"{folder} has no model.safetensors with GPT-2's weights.")
    return params


def save(params, config, source, out):
    named = {x if x == "lm_head.weight" else f"transformer.{x}": params[x] for x in params}
    safetensors.flax.save_file(named, out / "model.safetensors", metadata={"format": "pt"})
    config = {key: x for key, x in config.items() if key != "torch_dtype"}
    config |= {"dtype": params["wte.weight"].dtype.name, "architectures": ["GPT2LMHeadModel"]}
    (out / "config.json").write_text(json.dumps(config, indent=2), "utf-8")
    for path in (path for pattern in TOKENIZER_FILES for path in source.glob(pattern)):
        shutil.copyfile(path, out / path.name)


def read_text(file):
    """A file in whatever encoding it was saved, or else Python's language reference."""
    if file is None:
        paragraphs = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
        return "\n\n".join(dict.fromkeys(paragraphs))  # repeats would leak into the held-out part
    with contextlib.suppress(UnicodeDecodeError):
        return file.read_text("utf-8-sig")
    guess = charset_normalizer.from_path(file).best()
    if guess is None:
        raise typer.BadParameter(f"{file} is not plain text.")
    print(f"{file} is not UTF-8, and looks like {guess.encoding}. If it is not, save it as UTF-8.")
    return str(guess).replace("\r\n", "\n")


def split_windows(tokens, context):
    """Every window of the first nine tenths of the text, and evenly spaced ones of the rest."""
    if len(tokens) < (least := 10 * (context + 1)):
        raise typer.BadParameter(
            f"The text has {len(tokens)} tokens, and needs {least} at this --context."
        )
    training, held_out = (
        np.lib.stride_tricks.sliding_window_view(part, context + 1)
        for part in np.split(np.int32(tokens), [len(tokens) * 9 // 10])
    )
    return training, held_out[:: max(context, math.ceil(len(held_out) / HELD_OUT_WINDOWS))]


def train(model, params, tx, batches):
    """The new weights and state. The old weights are given up, to save their memory."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, windows):
        loss, gradients = jax.value_and_grad(model.loss)(params, windows)
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    state = jax.jit(tx.init)(params)
    for index, windows in enumerate(rich.progress.track(batches, "Training"), 1):
        params, state, loss = step(params, state, windows)
        if not math.isfinite(loss):
            raise SystemExit(f"The loss is {loss} at batch {index}. Try a lower --learning-rate.")
        if index % math.ceil(len(batches) / 10) == 0:
            print(f"batch {index:>5} of {len(batches)}  loss {loss:.4f}", flush=True)
    return params, state


def sample(model, params, prompt, seed):
    """Draw one token after another. Attention is causal, so the padding after them is not seen."""

    @jax.jit
    def extend(params, tokens, at):
        logits = model.logits(params, model.features(params, tokens[None])[0, at - 1])
        top, choices = jax.lax.top_k(logits, min(40, len(logits)))
        key = jax.random.fold_in(jax.random.key(seed), at)
        return tokens.at[at].set(choices[jax.random.categorical(key, top)])

    length = min(len(prompt) + SAMPLE_TOKENS, len(params["wpe.weight"]))
    tokens = jnp.pad(prompt, (0, length - len(prompt)))
    for at in range(len(prompt), length):
        tokens = extend(params, tokens, at)
    return tokens.tolist()


def main(
    file: Annotated[
        Path | None,
        typer.Argument(exists=True, dir_okay=False, help="Text; by default, Python's reference."),
    ] = None,
    model: Annotated[
        str, typer.Option(help="A GPT-2's name on the hub, or its folder.")
    ] = "distilbert/distilgpt2",
    out: Annotated[Path, typer.Option(file_okay=False, help="Gets the model.")] = Path("finetuned"),
    steps: Annotated[int, typer.Option(min=2, help="Updates of the weights.")] = 80,
    learning_rate: Annotated[float, typer.Option(min=0, max=1, help="The peak.")] = 2e-5,
    batch_size: Annotated[int, typer.Option(min=1)] = 2,
    accumulate: Annotated[int, typer.Option(min=1, help="Batches per update.")] = 1,
    context: Annotated[int, typer.Option(min=1, help="Tokens per window of text.")] = 64,
    setup: Annotated[Setup, typer.Option(help="Ours, or optax's AdamW to compare.")] = "int8",
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1)] = 0,
):
    """Fine-tune a GPT-2 on a text, and save it for transformers."""
    text, folder = read_text(file), find_model(model)
    config, tokenizer = read_config(folder), read_tokenizer(folder)
    if context > config["n_positions"]:
        raise typer.BadParameter(f"The model takes a --context of at most {config['n_positions']}.")
    training, held_out = split_windows(tokenizer.encode(text).ids, context)
    if out.resolve() == folder.resolve():
        raise typer.BadParameter("--out is the model's own folder. Choose another.")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise typer.BadParameter(f"Cannot save to {out}: {error.strerror}.") from None

    gpt2 = GPT2(config)
    params = read_weights(folder, gpt2, "float32" if setup == "optax-float32" else "bfloat16")
    if tokenizer.get_vocab_size() > len(params["wte.weight"]):
        raise typer.BadParameter("The tokenizer has more tokens than the model has embeddings.")
    count, window_loss = optax.tree.size(params), jax.jit(gpt2.loss)
    print(
        f"{count:,} weights, {len(training):,} windows of text, on {jax.devices()[0].device_kind}"
    )

    def held_out_loss(params):
        return np.mean([float(window_loss(params, window[None])) for window in held_out])

    print(f"Held-out loss before: {held_out_loss(params):.4f} nats per token", flush=True)
    starts = np.random.default_rng(seed).integers(
        len(training), size=(steps * accumulate, batch_size)
    )
    tx = make_optimizer(setup, learning_rate, steps, accumulate)
    params, state = train(gpt2, params, tx, training[starts])
    print(f"Held-out loss after: {held_out_loss(params):.4f} nats per token")
    weights, slots = (
        sum(x.nbytes for x in jax.tree.leaves(tree)) / count for tree in (params, state)
    )
    print(f"Bytes per weight: {weights + slots:.2f}, of which {slots:.2f} are the optimizer's")
    del state
    save(params, config, folder, out)
    print(f"Saved to {out}. A sample, which starts from held-out text:\n")
    print(tokenizer.decode(sample(gpt2, params, held_out[0, : min(PROMPT_TOKENS, context)], seed)))


if __name__ == "__main__":
    typer.run(main)
