"""Writes a model as a Hugging Face folder."""

import json
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from spmd_rl.model.pretrained import CLASSIFIER_SUFFIX, Pretrained
from spmd_rl.model.read import StoredWeights

type _Settings = dict[str, Any]  # the content of a JSON file

_TOKEN_SETTINGS = ("bos_token_id", "eos_token_id", "pad_token_id")
_OWN_DTYPE = "spmd_rl_dtype"  # in config.json. Many published models are stored in fp16, and lose nothing in bf16


def was_trained_in_fp16(model: Pretrained) -> bool:
    """Return whether a run in fp16 wrote this model.

    Its small updates lie between bf16's numbers, so rounding it to bf16 would undo most of the training.
    """
    settings = json.loads((model.folder / "config.json").read_bytes())
    return settings.get(_OWN_DTYPE) == settings.get("dtype") == "float16"


def write_config(
    model: Pretrained, folder: Path, stop_ids: Collection[int] = (), stored_as: torch.dtype | None = None
) -> None:
    """Write config.json and generation_config.json, the latter with every token at which training stopped.

    They keep the source's own keys, which the libraries of its day read.
    """
    settings = _model_settings(model, stored_as or model.dtype)
    _write_json(settings, folder / "config.json")
    write_processor(model, folder)
    _write_json(_generation_settings(model, settings, stop_ids), folder / "generation_config.json")


def write_processor(model: Pretrained, folder: Path) -> None:
    """Copy the files without which a multimodal model cannot be served."""
    if model.whole_architecture:
        for file in model.folder.glob("*processor_config.json"):
            (folder / file.name).write_bytes(file.read_bytes())


def _model_settings(model: Pretrained, dtype: torch.dtype) -> _Settings:
    settings = json.loads((model.folder / "config.json").read_bytes())
    settings.pop("auto_map", None)  # it names code that is not in this folder, and that we never ran
    for section in (settings, *settings.values()):
        if isinstance(section, dict):
            section.pop("quantization_config", None)  # the weights were unpacked as they were read
            section.pop("_name_or_path", None)  # a path on the machine that saved the source
    settings["architectures"] = [model.whole_architecture or model.architecture]
    if model.exported_model_type:
        settings["model_type"] = model.exported_model_type

    text_settings = settings.get("text_config", settings)
    if model.has_score:
        derived_name = model.architecture.partition("For")[0] + CLASSIFIER_SUFFIX
        settings["architectures"] = [model.classifier_in_transformers or derived_name]
        settings["id2label"] = {"0": "LABEL_0"}
        settings["label2id"] = {"LABEL_0": 0}
        text_settings["pad_token_id"] = model.classifier_pad_id

    dtype_name = str(dtype).removeprefix("torch.")
    for key in ("dtype", "torch_dtype"):
        settings[key] = dtype_name
        if key in text_settings:
            text_settings[key] = dtype_name
    settings.pop(_OWN_DTYPE, None)
    if dtype == torch.float16:
        settings[_OWN_DTYPE] = dtype_name

    rope = model.attention.ropes.get(None)
    if rope and "rope_theta" not in text_settings:  # transformers 4 would silently take 10,000
        text_settings["rope_theta"] = rope["rope_theta"]
        text_settings["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    return settings


def _generation_settings(model: Pretrained, model_settings: _Settings, stop_ids: Collection[int]) -> _Settings:
    source = model.folder / "generation_config.json"
    if source.exists():
        settings = json.loads(source.read_bytes())
    else:
        available = model_settings.get("text_config", {}) | model_settings
        settings = {name: available[name] for name in _TOKEN_SETTINGS if name in available}

    eos_ids = settings.get("eos_token_id")
    if eos_ids is None:
        eos_ids = []
    elif not isinstance(eos_ids, list):
        eos_ids = [eos_ids]
    missing = [token for token in stop_ids if token not in eos_ids]
    if missing:
        settings.pop("_from_model_config", None)  # or transformers may take config.json's in its place
        settings["eos_token_id"] = eos_ids + missing
    return settings


def _write_json(settings: _Settings, file: Path) -> None:
    file.write_text(json.dumps(settings, indent=2) + "\n")


def write_tensors(tensors: dict[str, Tensor], file: Path) -> None:
    try:
        save_file(tensors, file, {"format": "pt"})
    except SafetensorError as error:  # its name for a full disk
        raise OSError(str(error)) from error


def as_in_files(
    model: Pretrained, tensors: Iterable[tuple[str, Tensor]], tower: StoredWeights | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Yield the text model's `tensors` as the files have them, and then the others, with any trained `tower`."""
    yield from model.to_files(tensors)
    yield from model.beside_text_model(tower).items()


def write_weights(tensors: Iterable[tuple[str, Tensor]], folder: Path, file_bytes: int = 4 * 2**30) -> None:
    """Write safetensors files of about `file_bytes` each. The host holds one file's tensors at a time."""
    weight_map: dict[str, str] = {}  # each written tensor's file
    pending: dict[str, Tensor] = {}
    pending_bytes = 0
    total_bytes = 0
    file_count = 0

    def write_shard() -> None:
        nonlocal pending_bytes, file_count
        file_count += 1
        file = f"model-{file_count:05d}.safetensors"
        write_tensors(pending, folder / file)
        weight_map.update(dict.fromkeys(pending, file))
        pending.clear()
        pending_bytes = 0

    for name, tensor in tensors:
        if pending_bytes >= file_bytes:
            write_shard()
        pending[name] = tensor.to("cpu", copy=True).contiguous()  # safetensors refuses views of one buffer
        pending_bytes += tensor.nbytes
        total_bytes += tensor.nbytes

    if file_count == 0:
        write_tensors(pending, folder / "model.safetensors")
        return
    write_shard()
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
