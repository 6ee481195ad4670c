"""A Trainer's recipe and its checkpoints, against a real Trainer in float32."""

import importlib
import json
import pathlib
import shutil

import jax
import numpy as np
import pytest

from jaxopt_lessons import presets
from tests.presets import trainers
from tests.presets.trainers import SAVED_AT

ours = presets.transformers
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_compiles")]


@pytest.fixture(scope="module")
def run(transformers, tmp_path_factory):
    """Llama's layers are all alike, down to their seven matrices of one shape."""
    keywords = {"gradient_accumulation_steps": 2, "max_grad_norm": 0.05, "warmup_steps": 0.3}
    model, folder = trainers.build(transformers, "llama"), tmp_path_factory.mktemp("run")
    return trainers.train(transformers, model, folder, lr_scheduler_type="cosine", **keywords)


@pytest.fixture
def copied(run, tmp_path):
    return shutil.copytree(run.folder, tmp_path / "checkpoint")


def test_a_checkpoint_continues_in_one_call(run):
    params = importlib.import_module("safetensors.numpy").load_file(
        run.folder / "model.safetensors"
    )
    tx, state = ours.from_checkpoint(str(run.folder), params)
    assert jax.tree.structure(state) == jax.tree.structure(jax.eval_shape(tx.init, params))
    run.assert_followed(tx, state)


def test_the_recipe_from_the_arguments(run):
    run.assert_followed(ours.from_arguments(run.args), start=0)
    by_epochs = ours.from_arguments(run.args, max_steps=-1, num_train_epochs=2, batches_per_epoch=5)
    assert by_epochs == ours.from_arguments(run.args) == ours.from_arguments(run.args.to_dict())


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_tied_weights(transformers, tmp_path, family):
    run = trainers.train(transformers, trainers.build(transformers, family), tmp_path)
    run.assert_followed(*ours.from_checkpoint(run.folder, run.weights[SAVED_AT]))


@pytest.mark.parametrize(
    "keywords",
    [
        {"optim": "adafactor", "lr_scheduler_type": "polynomial"},
        {
            "optim": "sgd",
            "optim_args": "momentum=0.9, nesterov=true",
            "learning_rate": 1.0,
            "max_grad_norm": 1e-3,
            "weight_decay": 1e-3,
        },
        {"optim": "rmsprop", "optim_args": "alpha=0.9", "max_grad_norm": 0.0},
    ],
    ids=lambda keywords: keywords["optim"],
)
def test_other_optimizers_and_norms_known_by_their_names(transformers, tmp_path, keywords):
    run = trainers.train(
        transformers, trainers.build(transformers, "gpt2", 1), tmp_path, **keywords
    )
    run.assert_followed(*ours.from_checkpoint(run.folder, run.weights[SAVED_AT]))
    run.assert_followed(ours.from_arguments(run.args), start=0)


def test_weights_that_are_saved_under_older_names(transformers, tmp_path):
    run = trainers.train(transformers, trainers.build(transformers, "neox", 1), tmp_path)
    file = importlib.import_module("safetensors.numpy").load_file(run.folder / "model.safetensors")
    _, state = ours.from_checkpoint(run.folder, run.weights[SAVED_AT])
    _, same = ours.from_checkpoint(run.folder, file)
    assert np.array_equal(
        state.groups[0].nu["lm_head.weight"], same.groups[0].nu["embed_out.weight"]
    )


def test_a_mapping_to_another_tree(run):
    def as_flax(weights):
        tree = {}
        for name, x in weights.items():
            *modules, _ = name.split(".")
            leaf = {"scale": x} if "norm" in name else {"embedding": x} if "embed" in name else None
            tree["/".join(modules)] = leaf or {"kernel": x.swapaxes(-1, -2)}
        return tree

    params = as_flax(run.weights[SAVED_AT])
    tx, state = ours.from_checkpoint(run.folder, params, mapping=presets.FLAX)
    run.assert_followed(tx, state, tree=as_flax)
    with pytest.raises(ValueError, match="does not hold the values"):
        ours.from_checkpoint(run.folder, as_flax(run.weights[0]), mapping=presets.FLAX)


def test_frozen_layers(transformers, tmp_path):
    model = trainers.build(transformers, "llama")
    model.model.layers[:10].requires_grad_(False)
    run = trainers.train(transformers, model, tmp_path, gradient_accumulation_steps=2)
    params, frozen = run.weights[SAVED_AT], [f"model.layers.{i}.*" for i in range(10)]
    with pytest.raises(ValueError, match=r"could be .* frozen=, or give model="):
        ours.from_checkpoint(run.folder, params)
    tx, state = ours.from_checkpoint(run.folder, params, model=model)
    assert ours.from_checkpoint(run.folder, params, frozen=frozen)[0] == tx
    run.assert_followed(tx, state)
    run.assert_followed(ours.from_arguments(run.args, model=model, params=params), start=0)


def test_frozen_embeddings_show_in_the_shapes_and_unused_weights_stay(transformers, tmp_path):
    model = trainers.build(transformers, "llama", 2)
    model.model.embed_tokens.requires_grad_(False)
    run = trainers.train(transformers, model, tmp_path / "plain")
    run.assert_followed(*ours.from_checkpoint(run.folder, run.weights[SAVED_AT]))

    model.unused = importlib.import_module("torch").nn.Linear(4, 4)
    run = trainers.train(transformers, model, tmp_path / "unused")
    run.assert_followed(*ours.from_checkpoint(run.folder, run.weights[SAVED_AT], model=model))


def test_lora(transformers, tmp_path):
    peft = importlib.import_module("peft")
    trainers.build(transformers, "llama").save_pretrained(tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=4, target_modules=["v_proj", "q_proj"], modules_to_save=["norm"]
    )
    model = peft.get_peft_model(base, config)
    run = trainers.train(transformers, model, tmp_path)
    run.assert_followed(*ours.from_checkpoint(run.folder, run.weights[SAVED_AT]))

    def as_in_the_file(weights):
        trained = (name for name in weights if ".default." in name)
        return {
            x.replace(".modules_to_save", "").replace(".default", ""): weights[x] for x in trained
        }

    params = importlib.import_module("safetensors.numpy").load_file(
        run.folder / "adapter_model.safetensors"
    )
    run.assert_followed(*ours.from_checkpoint(run.folder, params), tree=as_in_the_file)
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(ValueError, match=r"base has no config\.json .* Give model="):
        ours.from_checkpoint(run.folder, params)
    ours.from_checkpoint(run.folder, params, model=model)


def test_an_optimizer_and_a_scheduler_that_the_trainer_was_handed(transformers, torch32, tmp_path):
    model = trainers.build(transformers, "llama", 2)
    optimizer = torch32.optim.RMSprop(model.parameters(), lr=1e-3, momentum=0.5)
    scheduler = transformers.get_scheduler("cosine", optimizer, 1, 20)
    run = trainers.train(transformers, model, tmp_path, (optimizer, scheduler))
    with pytest.raises(ValueError, match=r"training_args\.bin gives .* lr="):
        ours.from_checkpoint(run.folder, run.weights[SAVED_AT])
    rate = ours.get_scheduler("cosine", 1e-3, 1, 20)
    run.assert_followed(*ours.from_checkpoint(run.folder, run.weights[SAVED_AT], lr=rate))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("greedy", {"smooth": True, "window_size": 2, "cooldown": 1, "warmup": 2}),
        ("reduce_lr_on_plateau", {"threshold": 0.5}),
    ],
)
def test_a_scheduler_that_follows_a_metric_resumes(transformers, torch32, tmp_path, name, options):
    options = {"patience": 0, "factor": 0.5, **options}
    keywords = {"lr_scheduler_type": name, "lr_scheduler_kwargs": options}
    model = trainers.build(transformers, "llama", 1)
    run = trainers.train(
        transformers, model, tmp_path, eval_strategy="steps", eval_steps=1, **keywords
    )
    _, state = ours.from_checkpoint(run.folder, run.weights[SAVED_AT])
    history = json.loads((tmp_path / "checkpoint-6" / "trainer_state.json").read_text())
    for entry in history["log_history"][SAVED_AT:]:
        state = ours.step_scheduler(state, entry["eval_loss"])
    (theirs, _) = torch32.load(tmp_path / "checkpoint-6" / "optimizer.pt")["param_groups"]
    assert float(state.groups[0].plateau.lr) == pytest.approx(theirs["lr"]) != 0.01


@pytest.mark.parametrize(
    "name",
    [
        "optimizer.pt",
        "scheduler.pt",
        "training_args.bin",
        "trainer_state.json",
        "config.json",
        "model.safetensors",
    ],
)
def test_a_missing_or_damaged_file_is_named(run, copied, name):
    (copied / name).write_bytes((copied / name).read_bytes()[:40])
    with pytest.raises(ValueError, match=name):
        ours.from_checkpoint(copied, run.weights[SAVED_AT])
    (copied / name).unlink()
    with pytest.raises(FileNotFoundError, match=name):
        ours.from_checkpoint(copied, run.weights[SAVED_AT])


def test_the_folder_above_the_checkpoints_is_refused_with_the_last_ones_name(run):
    with pytest.raises(FileNotFoundError, match=r"Give .*checkpoint-6"):
        ours.from_checkpoint(run.folder.parent, run.weights[SAVED_AT])


def test_an_optimizer_that_we_lack_is_named(run, copied, torch32, transformers, monkeypatch):
    monkeypatch.setattr(run.args, "optim", transformers.training_args.OptimizerNames.LION)
    torch32.save(run.args, copied / "training_args.bin")
    with pytest.raises(ValueError, match="no optim='lion_32bit'"):
        ours.from_checkpoint(copied, run.weights[SAVED_AT])


def test_an_unknown_optimizer_that_the_trainer_was_handed_is_refused(run, copied, torch32):
    saved = torch32.load(copied / "optimizer.pt")
    for group in saved["param_groups"]:
        group["trust_clip"] = True
    torch32.save(saved, copied / "optimizer.pt")
    with pytest.raises(ValueError, match=r"not from AdamW.* trust_clip"):
        ours.from_checkpoint(copied, run.weights[SAVED_AT])


class Touching:
    """Unpickling it in the usual way makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


@pytest.mark.parametrize(
    "name", ["optimizer.pt", "scheduler.pt", "training_args.bin", "config.json"]
)
def test_no_code_in_a_checkpoint_is_run(run, copied, torch32, name):
    mark = copied / "mark"
    if name == "config.json":
        (copied / "own.py").write_text(f"open({str(mark)!r}, 'w').close()")
        config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
        (copied / name).write_text(json.dumps(config))
    else:
        torch32.save(Touching(mark), copied / name)
    with pytest.raises(ValueError, match=name):
        ours.from_checkpoint(copied, run.weights[SAVED_AT])
    assert not mark.exists()
