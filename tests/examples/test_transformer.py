"""The transformer on eight simulated devices: training, sharding, checkpoints and text files."""

import contextlib
import dataclasses
import io
import os
import shutil
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
from flax import nnx

from examples import train_transformer as example
from tests.examples.scripts import invoke, row

SMALL = example.Settings(
    steps=120, width=16, layers=1, batch_size=8, learning_rate=0.03, recipe="plain"
)
FRENCH = "Où est le café ? Il est près de la fenêtre, à côté de l’hôtel.\n" * 20


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The model, optimizer and output of a run that nothing interrupts."""
    folder = tmp_path_factory.mktemp("unbroken")
    with contextlib.redirect_stdout(io.StringIO()) as output, jax.numpy_dtype_promotion("standard"):
        model, optimizer = example.train(SMALL, example.read_text(None), folder, SMALL.steps)
    return model, optimizer, output.getvalue()


def test_it_predicts_better_than_the_frequencies_of_bytes(unbroken):
    _, held_out = example.split_windows(example.read_text(None))
    shares = np.unique(held_out[:, 1:], return_counts=True)[1] / held_out[:, 1:].size
    assert row(unbroken[2], "Held-out loss")[0] < -0.9 * shares @ np.log(shares)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["muon", "soap"])
def test_the_optimizers_for_matrices_beat_adamw(optimizer, unbroken, tmp_path):
    settings = dataclasses.asdict(dataclasses.replace(SMALL, optimizer=optimizer))
    words = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    output = invoke(example, *words, f"--checkpoints={tmp_path}").output
    assert row(output, "Held-out loss")[0] < row(unbroken[2], "Held-out loss")[0]


@pytest.mark.slow
def test_the_readme_recipe_reaches_the_loss_of_the_cpu_backend_on_the_gpu_backend(tmp_path):
    def train(backend, *words):
        directory = tmp_path / backend
        options = "--steps=200 --layers=1 --batch-size=8 --learning-rate=0.02 --save-every=50"
        words = *options.split(), f"--backend={backend}", f"--checkpoints={directory}", *words
        return invoke(example, *words).output

    expected, actual = train("cpu"), train("gpu")
    assert row(actual, "Held-out loss") == pytest.approx(row(expected, "Held-out loss"), rel=0.01)
    assert row(actual, "Held-out loss")[0] < 3  # a uniform guess has 5.5
    assert row(actual, "Speed")[0] > 0

    shutil.rmtree(*tmp_path.glob("gpu/*/200"))  # so it resumes in the middle of an accumulation
    resumed = train("gpu")
    assert row(resumed, "Resuming from step")[0] == 150
    assert row(resumed, "Held-out loss") == row(actual, "Held-out loss")


def test_the_largest_size_has_as_many_weights_as_gpt2_small():
    model = nnx.eval_shape(lambda: example.Transformer(example.SIZES["gpt2"], nnx.Rngs(0)))
    assert sum(x.size for x in jax.tree.leaves(nnx.state(model))) // 10**6 == 124


def test_a_plain_run_of_the_released_version_is_resumed_by_default(tmp_path, monkeypatch):
    recipes = []
    monkeypatch.setattr(example, "read_text", lambda file: b"a text")
    monkeypatch.setattr(example, "train", lambda settings, *_: recipes.append(settings.recipe))
    invoke(example, f"--checkpoints={tmp_path}")
    (tmp_path / "468d91ffdf03").mkdir()  # the name that commit 615c4a1 gives this run
    invoke(example, f"--checkpoints={tmp_path}")
    assert recipes == ["readme", "plain"]


def test_a_prediction_does_not_see_later_bytes(unbroken):
    tokens = np.ones((2, example.SIZES["tiny"].context), int)
    tokens[1, 10:] = 2
    with jax.numpy_dtype_promotion("standard"):
        first, second = np.asarray(nnx.jit(lambda model: model(tokens))(unbroken[0]))
    np.testing.assert_allclose(first[:10], second[:10], atol=1e-5)
    assert not np.allclose(first[10:], second[10:], atol=1e-2)


def test_each_device_holds_its_share_of_bfloat16_weights_and_float32_state(unbroken):
    model, optimizer, _ = unbroken
    adam = optimizer.opt_state[-1]
    for tree, dtype in [(nnx.state(model), "bfloat16"), ((adam.mu, adam.nu), "float32")]:
        for leaf in jax.tree.leaves(tree):
            assert leaf.dtype == dtype
            assert [shard.data.size for shard in leaf.addressable_shards] == [leaf.size // 8] * 8


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_loss(unbroken, tmp_path):
    words = [f"--{k.replace('_', '-')}={v}" for k, v in dataclasses.asdict(SMALL).items()]
    words.append(f"--checkpoints={tmp_path}")
    command = [sys.executable, example.__file__, *words, "--save-every=10"]
    with subprocess.Popen(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "8"}) as process:
        try:  # saves take longer than ten steps, so the kill tends to land in the middle of one
            while process.poll() is None and not any(tmp_path.glob("*/20*")):
                time.sleep(0.005)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL

    output = invoke(example, *words).output
    assert 0 < row(output, "Resuming from step")[0] < SMALL.steps
    assert row(output, "Held-out loss") == row(unbroken[2], "Held-out loss")


def test_other_settings_or_text_neither_load_nor_touch_a_checkpoint(tmp_path):
    def save_once(settings, text):
        with example.open_checkpoints(tmp_path, settings, text) as manager:
            assert manager.latest_step() is None
            manager.save(1, args=example.ocp.args.JsonSave(dataclasses.asdict(settings)))

    save_once(SMALL, b"a text")
    (tmp_path / "notes.txt").write_text("mine")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    save_once(SMALL, b"another text")
    alternatives = {"dtype": "float32", "optimizer": "muon", "size": "small", "recipe": "readme"}
    for name, value in dataclasses.asdict(SMALL).items():
        other = alternatives.get(name) or value + 1
        save_once(dataclasses.replace(SMALL, **{name: other}), b"a text")
    assert {file: file.read_bytes() for file in before} == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_model_sees_a_files_own_bytes_however_it_was_saved(encoding, newline, tmp_path):
    saved = FRENCH.replace("\n", newline).encode(encoding)
    (tmp_path / "book.txt").write_bytes(saved)
    training, held_out = example.split_windows(example.read_text(tmp_path / "book.txt"))
    assert training[:, 0].tobytes() == saved[: len(training)]
    assert saved.endswith(held_out[-1].tobytes())


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("--help", 0, "--steps"),
        ("missing.txt", 2, "does not exist"),
        ("empty.txt", 2, "has 0 bytes"),
        ("--width 20", 2, "multiple of 16"),
        ("--dtype int8", 2, "bfloat16"),
        ("--checkpoints empty.txt", 2, "Cannot keep checkpoints"),
    ],
)
def test_help_and_bad_input_start_no_work(words, status, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    result = invoke(example, *words.split())
    assert result.exit_code == status
    assert message in result.output
    assert len(list(tmp_path.iterdir())) == 1
