"""Writes a model as a Hugging Face folder."""

import copy
import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from spmd_rl.model.pretrained import Pretrained

_SHARD_BYTES = 4 * 2**30


def write_config(model: Pretrained, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.dtype = model.dtype
    vars(config).pop("auto_map", None)  # it names code that is not in this folder, and that we never ran
    config.save_pretrained(folder)
    if (generation := model.folder / "generation_config.json").exists():
        shutil.copyfile(generation, folder / generation.name)


def _save(tensors: dict[str, Tensor], file: Path) -> None:
    try:
        save_file(tensors, file, {"format": "pt"})
    except SafetensorError as error:  # its name for a full disk
        raise OSError(str(error)) from error


def write_weights(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """The host holds one file's worth of them at a time."""
    files: dict[str, str] = {}
    shard: dict[str, Tensor] = {}
    total = written = 0

    def flush() -> None:
        file = f"model-{len(set(files.values())) + 1:05d}.safetensors"
        _save(shard, folder / file)
        files.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, tensor in tensors:
        if total - written >= _SHARD_BYTES:
            flush()
            written = total
        shard[name] = tensor.to("cpu", copy=True).contiguous()  # safetensors refuses views of one buffer
        total += tensor.nbytes
    if files:
        flush()
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    else:
        _save(shard, folder / "model.safetensors")
