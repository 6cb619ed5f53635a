"""Adapters on the disk: PEFT's folders, and what a checkpoint of ours records of one and its base."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from spmd_rl.config.limits import LORA_RANK
from spmd_rl.errors import UsageError
from spmd_rl.model.adapter import Adapter
from spmd_rl.model.names import SCORE, last_part
from spmd_rl.model.pretrained import Pretrained, local_folder
from spmd_rl.model.read import StoredWeights
from spmd_rl.model.sites import stored_modules
from spmd_rl.model.targets import targets_among
from spmd_rl.model.write import write_processor, write_tensors
from spmd_rl.storage.adapter_record import PEFT_FOLDER, AdapterRecord, select_base_settings
from spmd_rl.storage.checkpoints import ADAPTER, Checkpoint

PEFT_CONFIG = "adapter_config.json"

_PEFT_WEIGHTS = "adapter_model.safetensors"
_PEFT_WEIGHT_FILES = (_PEFT_WEIGHTS, "adapter_model.bin")
_PEFT_PREFIX = "base_model.model."
_SCORE_MODULES = ("score", "classifier", "pre_classifier")  # PEFT saves any of these; our families have the first

# Any of PEFT's settings that is set is refused, unless it is in one of these two.
_HARMLESS_SETTINGS = {
    # We follow these.
    "r",
    "lora_alpha",
    "use_rslora",
    "base_model_name_or_path",
    "revision",
    # The tensors show these.
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    # These no longer matter once the adapter is trained.
    "auto_mapping",
    "inference_mode",
    "lora_dropout",
    "peft_version",
    "task_type",
    "ensure_weight_tying",
    "eva_config",
    "megatron_core",
    "qalora_group_size",
}
_SUPPORTED_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # the others change the base
}


@dataclass(frozen=True)
class StoredAdapter:
    """An adapter as it is stored, before it has met its model."""

    flag: str
    name: str
    rank: int
    alpha: float
    tensors: StoredWeights
    base: str | None  # as it was named in training
    revision: str | None  # the base's
    files: Path  # where its tokenizer is, if it has one
    record: AdapterRecord | None  # only adapters that we wrote have one
    checkpoint: Path | None = None  # if it is one of ours

    @property
    def has_score_head(self) -> bool:
        return SCORE in self.tensors or _PEFT_PREFIX + SCORE in self.tensors

    def on(self, model: Pretrained) -> Adapter:
        """Return the adapter for this model. Refuses another base, and tensors that the model has no place for."""
        where = f"{self.flag}: the adapter {self.name}"
        if self.record is not None:
            if not _is_base(model, self.record):
                raise UsageError(self._explain_other_base(model))
            self._check_settings(model, self.record)
        tensors = self.tensors.renamed(lambda name: _stored_name(model, name))
        head = tensors.get(SCORE)
        if head is not None and not model.has_score:
            raise UsageError(f"{where} is a reward model's, with a score head, and here a language model is needed")
        if head is not None and head.shape != (1, model.config.hidden_size):
            raise UsageError(
                f"{where} has a score head of the shape {tuple(head.shape)}, "
                f"but one label on {model.options.name} needs (1, {model.config.hidden_size})"
            )
        tensors = tensors.chosen(lambda name: name != SCORE)
        targets = targets_among(model, {_module_of(name) for name in tensors})
        adapter = Adapter(self.rank, self.alpha, targets, tensors, self.name, self.checkpoint, head)

        shapes = {name: factor.shape[-2:] for factor in adapter.factors() for name in factor.names}
        unused = tensors.keys() - shapes.keys()
        if unused:
            raise UsageError(
                f"{where} has {len(unused)} tensors that are no adapter of one of the projections of "
                f"{model.options.name}, such as {min(unused)}; merge it with PEFT first"
            )
        if not shapes:
            raise UsageError(f"{where} lacks all tensors")
        missing = shapes.keys() - tensors.keys()
        if missing:
            raise UsageError(f"{where} lacks {min(missing)}")
        for name, needed in shapes.items():
            shape = tuple(tensors[name].shape)
            if shape != needed:
                raise UsageError(f"{where} has the shape {shape} for {name}, but {model.options.name} needs {needed}")
        return adapter

    def _check_settings(self, model: Pretrained, record: AdapterRecord) -> None:
        differences = record.describe_other_settings(model.config.to_dict())
        if not differences:
            return
        message = (
            f"{self.flag}: the adapter {self.name} was trained on another configuration than {model.options.name} has: "
            f"{'; '.join(differences)}. Restore that in its config.json, or name a copy that has it: with --model.name "
            "beside --lora.adapter, or with an export's --base"
        )
        if self.checkpoint is None:
            message += f". To change it on purpose, name a copy of the adapter's folder without {ADAPTER}"
        raise UsageError(message)

    def _explain_other_base(self, model: Pretrained) -> str:
        base = self.base or "another model"
        if self.revision:
            base += f" at the revision {self.revision}"
        message = (
            f"{self.flag}: the adapter {self.name} was trained on {base}, and {model.options.name} now has other "
            "weights. Name a copy of the weights that it was trained on: with --model.name beside --lora.adapter, or "
            "with an export's --base. The hf/ of the adapter's run has those weights with the adapter merged"
        )
        if self.checkpoint is None:
            message += f". To put it on other weights on purpose, name a copy of its folder without {ADAPTER}"
        return message


def stored_adapter(name: str, flag: str, folder: Path, checkpoint: Checkpoint | None) -> StoredAdapter | None:
    """Return the adapter that this checkpoint is, or without a checkpoint this folder. None if it is no adapter."""
    try:
        if checkpoint is not None:
            return _read_checkpoint(name, flag, checkpoint)
        for prefix in ("", f"{PEFT_FOLDER}/"):
            if (folder / prefix / PEFT_CONFIG).exists():
                return _read_peft(name, flag, folder, prefix)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"{flag}: cannot use the adapter {name}: {error!r}") from None
    return None


def write_record(model: Pretrained, state: Path) -> None:
    """Record the adapter and its base in a checkpoint, which holds none of the base's weights."""
    _record_of(model).write(state)


def write_peft(model: Pretrained, tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Write the adapter's `tensors` as a folder that PEFT loads, with our record of its base."""
    adapter = model.adapter
    assert adapter is not None
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": _base_name(model),
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if adapter.alpha.is_integer() else adapter.alpha,
        "target_modules": _target_modules(model, {factor.module for factor in adapter.factors()}),
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    if model.has_score:
        settings |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
    if model.commit is not None:
        settings["revision"] = model.commit
    (folder / PEFT_CONFIG).write_text(json.dumps(settings, indent=2) + "\n")
    write_processor(model, folder)
    replace(_record_of(model), base=None).write(folder)  # so that PEFT's file alone has a local path
    renamed = {_PEFT_PREFIX + _loaded_name(model, name): tensor for name, tensor in tensors.items()}
    write_tensors(renamed, folder / _PEFT_WEIGHTS)


def _record_of(model: Pretrained) -> AdapterRecord:
    assert model.adapter is not None
    return AdapterRecord(
        rank=model.adapter.rank,
        alpha=model.adapter.alpha,
        base=_base_name(model),
        revision=model.commit,
        weights_digest=model.weights_digest,
        base_settings=select_base_settings(model.config.to_dict()),
    )


def _is_base(model: Pretrained, record: AdapterRecord) -> bool:
    """Tell whether the model has the weights that the adapter was trained on, wherever it lies."""
    if model.commit is not None and model.commit == record.revision:
        return True  # without a download, which a dry run must not start
    if record.files_fingerprint is not None:
        return record.files_fingerprint == model.fingerprint + model.weights_fingerprint
    return record.weights_digest == model.weights_digest


def _read_checkpoint(name: str, flag: str, checkpoint: Checkpoint) -> StoredAdapter | None:
    record = AdapterRecord.read(checkpoint.state)
    if record is None:
        return None
    return StoredAdapter(
        flag=flag,
        name=name,
        rank=record.rank,
        alpha=record.alpha,
        tensors=StoredWeights.of_checkpoint(checkpoint.state),
        base=record.base,
        revision=record.revision,
        files=checkpoint.model_files,
        record=record,
        checkpoint=checkpoint.path,
    )


def _read_peft(name: str, flag: str, root: Path, prefix: str) -> StoredAdapter:
    """Read PEFT's files, whose names within the folder or repository `root` begin with `prefix`."""
    folder = root / prefix
    settings: dict[str, Any] = json.loads((folder / PEFT_CONFIG).read_bytes())
    unsupported = [f"{key} {value!r:.60}" for key, value in settings.items() if not _is_supported(key, value)]
    if unsupported:
        features = ", ".join(unsupported)
        raise UsageError(f"{flag}: the adapter {name} has what is not supported: {features}; merge it with PEFT first")

    rank = settings["r"]
    alpha = float(settings["lora_alpha"])
    if type(rank) is not int or not (1 <= rank <= LORA_RANK and math.isfinite(alpha)):
        raise UsageError(f"{flag}: the adapter {name} has r {rank!r} and lora_alpha {alpha}; r may be 1 to {LORA_RANK}")
    if settings.get("use_rslora"):  # whose scale is alpha / sqrt(rank)
        alpha *= math.sqrt(rank)

    weights = _find_weight_file(folder)
    if weights is None:  # of a repository on the Hub, only the small files have been fetched so far
        folder = local_folder(name, flag, f"{prefix}adapter_model.*") / prefix
        weights = _find_weight_file(folder)
    if weights is None:
        raise UsageError(f"{flag}: the adapter {name} lacks {_PEFT_WEIGHTS}")
    return StoredAdapter(
        flag=flag,
        name=name,
        rank=rank,
        alpha=alpha,
        tensors=StoredWeights.of_files([weights]),
        base=settings.get("base_model_name_or_path"),
        revision=settings.get("revision"),
        files=folder,
        record=AdapterRecord.read_for_peft(folder),
    )


def _is_supported(setting: str, value: object) -> bool:
    if not value or setting in _HARMLESS_SETTINGS:
        return True
    if setting == "modules_to_save" and isinstance(value, list):
        return all(module in _SCORE_MODULES for module in value)
    return value in _SUPPORTED_VALUES.get(setting, ())


def _find_weight_file(folder: Path) -> Path | None:
    for name in _PEFT_WEIGHT_FILES:
        if (folder / name).exists():
            return folder / name
    return None


def _target_modules(model: Pretrained, modules: set[str]) -> list[str]:
    """Name the adapted modules for PEFT: by the last parts of their names if those match no others, or in full."""
    short_names = {last_part(name) for name in modules}
    matched = {name for name in stored_modules(model) if last_part(name) in short_names}
    if matched == modules and not model.whole_architecture:
        return sorted(short_names)
    return sorted(_loaded_name(model, name).replace(".{}", "") for name in modules)


def _module_of(factor_name: str) -> str:
    """Return the module that a stored factor belongs to, with {} for an expert's number."""
    module, _, _ = factor_name.rpartition(".lora_")
    return re.sub(r"(?<=\.experts\.)\d+", "{}", module)


def _loaded_name(model: Pretrained, stored: str) -> str:
    """Convert a stored name to PEFT's, which is that of transformers' module, whatever the files call their trunk."""
    if stored == SCORE:
        return stored
    return model.wrapping.trunk + stored.removeprefix(model.stored_paths.trunk)


def _stored_name(model: Pretrained, name: str) -> str:
    """Convert PEFT's name to the stored one. An adapter may be of a multimodal model, or of its text model alone."""
    return re.sub(
        r"^(language_model\.)?model\.(language_model\.|text_model\.)?",
        f"{model.stored_paths.trunk}.",
        name.removeprefix(_PEFT_PREFIX),
    )


def _base_name(model: Pretrained) -> str | None:
    """Return a name of the base that is valid from any working directory. Random weights have none."""
    if model.options.random_init:
        return None
    path = Path(model.options.name).expanduser()
    if model.checkpoint:
        path = model.checkpoint.path
    if path.is_dir():
        return str(path.resolve())
    return model.options.name
