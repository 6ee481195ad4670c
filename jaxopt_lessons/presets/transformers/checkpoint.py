"""Reading a Trainer's checkpoint folder, without running any code that is in it or named by it."""

import json
import os
import pickle
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxopt_lessons.presets.private import private
from jaxopt_lessons.presets.torch.weights import is_module, named_tensors

# What decides which tensors LoRA adds. Its other settings may make peft load or import things.
_LORA_KEYS = (
    *("task_type", "r", "rank_pattern", "bias", "lora_bias", "use_dora", "fan_in_fan_out"),
    *("target_modules", "target_parameters", "exclude_modules", "modules_to_save"),
    *("layers_to_transform", "layers_pattern", "layer_replication", "trainable_token_indices"),
)
_AUTO_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_WEIGHT_FILES = "adapter_model.safetensors", "model.safetensors", "pytorch_model.bin"
_GIVE_MODEL = "Give model=, built as it was for training."


class Checkpoint:
    """The files of one folder, such as `out/checkpoint-500`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        if not self.folder.is_dir():
            raise FileNotFoundError(f"There is no folder {self.folder}.")
        inside = sorted(self.folder.glob("checkpoint-*"), key=lambda path: (len(path.name), path))
        if inside and not (self.folder / "optimizer.pt").exists():
            raise FileNotFoundError(f"{self.folder} has no optimizer.pt. Give {inside[-1]}.")

    def json(self, name: str) -> Any:
        """A JSON file's content."""
        return self._read(name, lambda path: json.loads(path.read_text("utf-8")))

    def tensors(self, name: str) -> Any:
        """The content of a file that torch or safetensors saved."""
        import safetensors.torch
        import torch

        if name.endswith(".safetensors"):
            return self._read(name, safetensors.torch.load_file)
        return self._read(name, lambda path: torch.load(path, "cpu", weights_only=True))

    def weights(self) -> dict[str, Any]:
        """The model's weights, or only the adapter's, from one file or from shards."""
        for name in _WEIGHT_FILES:
            if (self.folder / name).exists():
                return self.tensors(name)
            if (self.folder / f"{name}.index.json").exists():
                shards = set(self.json(f"{name}.index.json")["weight_map"].values())
                return {key: x for shard in shards for key, x in self.tensors(shard).items()}
        raise FileNotFoundError(f"{self.folder} has none of {', '.join(_WEIGHT_FILES)}.")

    def arguments(self) -> dict[str, Any]:
        """The attributes of the pickled `TrainingArguments`."""
        return self._read("training_args.bin", _unpickled_arguments)

    def skeleton(self) -> Any:
        """The model as its config describes it, on torch's "meta" device, so without weights."""
        import torch

        with torch.device("meta"):
            if (self.folder / "adapter_config.json").exists():
                return self._with_adapter(self.json("adapter_config.json"))
            if not (self.folder / "config.json").exists():
                raise FileNotFoundError(f"{self.folder} has no config.json. {_GIVE_MODEL}")
            return _built(str(self.folder), None)

    def _with_adapter(self, saved: dict[str, Any]) -> Any:
        import peft

        if saved.get("peft_type") != "LORA" or not saved.get("base_model_name_or_path"):
            raise ValueError(f"adapter_config.json is not LoRA on a named model. {_GIVE_MODEL}")
        name = (saved.get("auto_mapping") or {}).get("base_model_class")
        base = _built(saved["base_model_name_or_path"], _AUTO_CLASSES.get(saved["task_type"], name))
        settings = {key: saved[key] for key in _LORA_KEYS if saved.get(key) is not None}
        return peft.get_peft_model(base, peft.LoraConfig(**settings))

    def _read(self, name: str, load: Callable[[Path], Any]) -> Any:
        if not (path := self.folder / name).is_file():
            raise FileNotFoundError(
                f"{self.folder} has no {name}, which a Trainer saves in each checkpoint unless it "
                "uses save_only_model, DeepSpeed or FSDP."
            )
        try:
            return load(path)
        except Exception as error:  # each format fails in ways of its own
            raise ValueError(f"{path} is damaged, or holds more than plain data.") from error


def with_saved_names(model: Any, files: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A model's tensors, also under the names that its files use, and their saved weights."""
    if not is_module(model):
        raise TypeError(f"model must be a torch module, got a {type(model).__name__}.")
    tensors = named_tensors(model)
    names = {name: name for name in tensors}
    for adapter in getattr(model, "peft_config", ()):  # peft leaves out the adapter's name
        own = re.compile(rf"(\.modules_to_save)?\.{re.escape(adapter)}(?=\.|$)")
        names = {name: name if name in files else own.sub("", names[name]) for name in names}
    is_whole = hasattr(model, "save_pretrained") and not hasattr(model, "peft_config")
    if is_whole and not names.keys() >= set(files):  # transformers saves some under older names
        from transformers import core_model_loading

        blanks = {name: tensor.to("meta").detach() for name, tensor in tensors.items()}
        reverted = private(core_model_loading, "revert_weight_conversion")(model, dict(blanks))
        older = {id(blank): name for name, blank in reverted.items()}
        names = {name: older.get(id(blank), name) for name, blank in blanks.items()}
    renamed = {saved: tensors[name] for name, saved in names.items() if saved not in tensors}
    return tensors | renamed, {
        name: files[saved] for name, saved in names.items() if saved in files
    }


def _built(source: str, class_name: str | None) -> Any:
    import transformers

    try:
        # Any other attention could name a kernel to download.
        config = transformers.AutoConfig.from_pretrained(
            source, trust_remote_code=False, attn_implementation="eager"
        )
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{source} has no config.json of one of transformers' own models. {_GIVE_MODEL}"
        ) from error
    class_name = class_name or next(iter(config.architectures or ()), "")
    cls = getattr(transformers, class_name, None)
    if class_name in _AUTO_CLASSES.values():
        return getattr(transformers, class_name).from_config(config, trust_remote_code=False)
    if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)):
        raise ValueError(f"{source} is for {class_name!r}, which transformers lacks. {_GIVE_MODEL}")
    return cls(config)


class _Inert:
    """Stands in for every class and function that a pickle names. It only keeps what it gets."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, item: Any) -> None:
        """What was a dict's subclass is not needed."""

    def extend(self, items: Any) -> None:
        """Nor is what was a list's."""


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return type(name, (_Inert,), {})

    def persistent_load(self, tensor: Any) -> None:
        """A subclass of the arguments may hold a tensor, which is not needed either."""


def _unpickled_arguments(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        (entry,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(entry) as file:
            attributes = dict(_InertUnpickler(file).load().state)
    # An enum is pickled as a call, whose last argument is its value, or in some Pythons its name.
    for key in ("optim", "lr_scheduler_type"):
        if isinstance(attributes[key], _Inert):
            attributes[key] = attributes[key].arguments[-1].lower()
    return attributes
