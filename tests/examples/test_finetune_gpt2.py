"""The fine-tuning example, on a tiny GPT-2 in a folder."""

import importlib
import json
import re
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

from examples import finetune_gpt2
from tests.examples.scripts import invoke, row
from tests.presets.conftest import require

pytestmark = pytest.mark.usefixtures("quick_compiles")

TEXT = "The café on the corner sells tea, and the shop by the river sells bread.\n" * 60
WIDTH, POSITIONS = 32, 24


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model saved as the first GPT-2s were: bare names, a mask, and a tokenizer in two files."""
    folder, rng = tmp_path_factory.mktemp("gpt2"), np.random.default_rng(0)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], vocab_size=280, show_progress=False)
    tokenizer.save_model(str(folder))
    widths = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    shapes = {f"h.0.{name}": (WIDTH * a, WIDTH * b) for name, (a, b) in widths.items()}
    shapes |= dict.fromkeys(["h.0.ln_1", "h.0.ln_2", "ln_f"], (WIDTH,))
    weights = {f"{name}.bias": rng.normal(0, 0.1, shape[-1]) for name, shape in shapes.items()}
    shapes |= {"wte": (280, WIDTH), "wpe": (POSITIONS, WIDTH)}
    weights |= {f"{x}.weight": rng.normal("ln_" in x, 0.2, shape) for x, shape in shapes.items()}
    weights["h.0.attn.bias"] = np.tri(POSITIONS)[None, None]
    safetensors.numpy.save_file(jax.tree.map(np.float32, weights), folder / "model.safetensors")
    sizes = {
        "vocab_size": 280,
        "n_positions": POSITIONS,
        "n_embd": WIDTH,
        "n_layer": 1,
        "n_head": 2,
    }
    config = {"model_type": "gpt2", "bos_token_id": 0, "eos_token_id": 0, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "text.txt").write_text(TEXT, "utf-16")
    return folder


def finetune(folder, out, *words):
    options = "--model", folder, "--out", out, "--context", 16, "--steps", 30
    return invoke(finetune_gpt2, folder / "text.txt", *options, "--learning-rate", 0.01, *words)


@pytest.fixture(scope="module")
def tuned(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("tuned")
    return out, finetune(folder, out, "--accumulate", 2).output


@pytest.mark.slow
def test_it_learns_as_optax_does_in_float32_with_less_memory(folder, tuned, tmp_path):
    ours = tuned[1]
    theirs = finetune(folder, tmp_path, "--accumulate", 2, "--setup", "optax-float32").output
    (before,), (after,) = (row(ours, f"Held-out loss {when}") for when in ("before", "after"))
    assert after < before / 2
    assert after == pytest.approx(row(theirs, "Held-out loss after")[0], abs=0.05 * before)
    assert row(ours, "Bytes per weight")[0] < 10 < 16 == row(theirs, "Bytes per weight")[0]


@pytest.mark.slow
def test_transformers_loads_the_result_and_finds_the_same_loss(tuned):
    require("transformers")
    transformers, torch = map(importlib.import_module, ("transformers", "torch"))
    out, output = tuned
    model, report = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert model.dtype == torch.bfloat16
    assert not any(report.values())
    tokens = transformers.AutoTokenizer.from_pretrained(out)(TEXT)["input_ids"]
    windows = torch.tensor(finetune_gpt2.split_windows(tokens, 16)[1]).long()
    with torch.no_grad():
        loss = float(model.float()(windows, labels=windows).loss)
    assert loss == pytest.approx(row(output, "Held-out loss after")[0], abs=2e-4)


@pytest.mark.parametrize(
    ("spoil", "words", "message"),
    [
        (lambda copy: (copy / "config.json").unlink(), [], "Cannot read config.json"),
        (lambda copy: (copy / "config.json").write_text('{"model_type": "t5"}'), [], "is a t5"),
        (lambda copy: (copy / "merges.txt").unlink(), [], "needs tokenizer.json"),
        (lambda copy: (copy / "model.safetensors").unlink(), [], "no model.safetensors"),
        (lambda copy: (copy / "model.safetensors").write_text("cut off"), [], "is damaged"),
        (lambda copy: (copy / "text.txt").write_text("Too short."), [], "needs 170"),
        (lambda copy: None, ["--context", 99], "at most 24"),
    ],
)
def test_bad_input_is_named(folder, tmp_path, spoil, words, message):
    copy = shutil.copytree(folder, tmp_path / "copy")
    spoil(copy)
    result = finetune(copy, tmp_path / "out", *words)
    assert result.exit_code == 2
    assert message in re.sub(r"\s+", " ", result.output)


def test_the_model_is_not_overwritten(folder):
    assert "own folder" in finetune(folder, folder).output
