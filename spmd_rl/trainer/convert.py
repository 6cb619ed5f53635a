"""Weights between Hugging Face's layout and Megatron's, one tensor at a time, by Bridge's mappings."""

import copy
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from megatron.bridge import AutoBridge
from megatron.core.utils import unwrap_model
from safetensors.torch import save_file
from torch import Tensor

from spmd_rl.errors import UsageError
from spmd_rl.pretrained import Pretrained, StoredWeights

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_SHARD_BYTES = 4 * 2**30


def _tasks(model: Pretrained, chunks: list[Any]) -> list[Any]:
    """One for each parameter. Bridge's own loader only warns about a tensor that it cannot find, so we do the loop."""
    chunks = unwrap_model(chunks)
    tasks = AutoBridge.from_hf_config(model.config)._model_bridge.build_conversion_tasks(model.config, chunks)
    mapped = {id(task.param_weight) for task in tasks if task is not None}
    if unmapped := [name for chunk in chunks for name, p in chunk.named_parameters() if id(p) not in mapped]:
        raise RuntimeError(f"Bridge has no mapping for {', '.join(unmapped)}")
    return tasks


@torch.no_grad()
def load_weights(model: Pretrained, chunks: list[Any]) -> None:
    """Collective. Every parameter must be in the checkpoint, and every tensor of the checkpoint must be used."""
    stored, tied = StoredWeights(model.weight_files), model.config.tie_word_embeddings
    unused = {name for name in stored if not name.endswith("inv_freq")} - ({_HEAD} if tied else set())

    def read(name: str) -> Tensor:
        source = _HEAD if tied and name == _EMBEDDING and name not in stored else name
        if source not in stored:
            raise UsageError(f"--model.name: the weights of {model.options.name} lack {name}")
        unused.discard(source)
        tensor = stored[source].to(model.dtype)
        if name in (_EMBEDDING, _HEAD) and model.padded_vocab_size > model.config.vocab_size:
            tensor = torch.nn.functional.pad(tensor, (0, 0, 0, model.padded_vocab_size - model.config.vocab_size))
        return tensor

    for task in _tasks(model, chunks):
        names = task.mapping.hf_param
        source = read(names) if isinstance(names, str) else {part: read(name) for part, name in names.items()}
        shard = task.mapping.hf_to_megatron(source, task.megatron_module)
        if shard.shape != task.param_weight.shape:
            raise UsageError(
                f"--model.name: {names} has the shape {tuple(shard.shape)} in the weights of {model.options.name}, "
                f"but {tuple(task.param_weight.shape)} by its config.json"
            )
        task.param_weight.copy_(shard)
    if unused:
        raise UsageError(
            f"--model.name: the config.json of {model.options.name} has no place for {len(unused)} of its weights, "
            f"such as {min(unused)}"
        )


def hf_tensors(model: Pretrained, chunks: list[Any], grads: bool = False) -> Iterator[tuple[str, Tensor]]:
    """Collective. The whole weights (or this rank's gradient buffer) under Hugging Face's names, without padding."""
    for task in _tasks(model, chunks):
        shard = task.param_weight.main_grad if grads else task.param_weight.detach()
        for name, tensor in task.mapping.megatron_to_hf(shard, task.megatron_module).items():
            yield name, tensor[: model.config.vocab_size] if name in (_EMBEDDING, _HEAD) else tensor


def save_hf(model: Pretrained, chunks: list[Any], folder: Path | None) -> None:
    """Collective. The one rank that is given a `folder` writes weights and configuration into it."""
    files: dict[str, str] = {}
    shard: dict[str, Tensor] = {}
    total = 0

    def flush(folder: Path) -> None:
        file = f"model-{len(set(files.values())) + 1:05d}.safetensors"
        save_file(shard, folder / file, {"format": "pt"})
        files.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, tensor in hf_tensors(model, chunks):
        if folder is not None:
            if sum(held.nbytes for held in shard.values()) >= _SHARD_BYTES:
                flush(folder)
            shard[name] = tensor.to("cpu", copy=True).contiguous()  # safetensors refuses views of one buffer
            total += tensor.nbytes
    if folder is None:
        return
    if files:
        flush(folder)
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    else:
        save_file(shard, folder / "model.safetensors", {"format": "pt"})
    config = copy.deepcopy(model.config)
    config.dtype = model.dtype
    config.save_pretrained(folder)
    if (generation := model.folder / "generation_config.json").exists():
        shutil.copyfile(generation, folder / generation.name)
