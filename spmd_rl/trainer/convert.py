"""Weights between Hugging Face's layout and Megatron's, one tensor at a time, by Bridge's mappings."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.bridge import AutoBridge
from megatron.bridge.models.conversion.param_mapping import ColumnParallelMapping, RowParallelMapping
from megatron.core import parallel_state
from megatron.core.utils import unwrap_model
from torch import Tensor

from spmd_rl.architecture import HEAD
from spmd_rl.distributed import Mesh
from spmd_rl.errors import UsageError
from spmd_rl.pretrained import Pretrained
from spmd_rl.terminal import counted
from spmd_rl.trainer.mamba import MambaMixer
from spmd_rl.weights import cast

_ROUTER_BIAS = "router.expert_bias"  # a buffer: it is stored with the weights, but never trained


@dataclass(frozen=True)
class Shard:
    """This rank's part of a parameter, or of one expert in it."""

    mapping: Any  # Bridge's
    module: Any
    parameter: Any
    expert: int | None = None  # its index in the parameter
    is_copy: bool = False  # the last pipeline stage's, of tied embeddings

    @property
    def is_split(self) -> bool:
        """Whether the tensor-parallel ranks hold different parts."""
        return getattr(self.parameter, "tensor_model_parallel", False)

    def of(self, tensor: Tensor) -> Tensor:
        """The shard within a tensor of the parameter's shape."""
        return tensor if self.expert is None else tensor[self.expert]


class Converter:
    """Knows which Hugging Face tensors the parameters are made of. Building it and its methods are collective."""

    def __init__(self, model: Pretrained, chunks: list[Any], mesh: Mesh) -> None:
        bridge = AutoBridge.from_hf_config(model.config)._model_bridge
        bridge.hf_config = model.config
        self._model, self._registry = model, bridge.mapping_registry()
        own = dict(pair for chunk in unwrap_model(chunks) for pair in self._named_shards(chunk))
        self.shards = list(own.values())

        # Every stage takes part in exporting every tensor, so all walk one list. Its mappings are new ones: those that
        # have loaded a tensor remember its kind, and would not tell the other stages.
        self._registry = bridge.mapping_registry()
        names, width = [name for name, shard in own.items() if not shard.is_copy], mesh.size // mesh.parallel.pp
        stages = mesh.gather_objects(names)[mesh.rank % width :: width]
        self._exports = [
            (self._mapping(name), own[name] if stage == mesh.pp_rank else None)
            for stage, names in enumerate(stages)
            for name in names
        ]

    @torch.no_grad()
    def load(self, mesh: Mesh) -> None:
        """Every parameter must be in the checkpoint, and every tensor of the checkpoint must be used."""
        model, used = self._model, set()
        stored, tied = model.weights(), model.config.tie_word_embeddings

        def read(name: str) -> Tensor:
            source = HEAD if tied and name == model.embedding and name not in stored else name
            if source not in stored:
                raise UsageError(f"{model.flag}: the weights of {model.options.name} lack {name}")
            used.add(source)
            tensor = cast(name, stored[source], model.dtype)
            if name in (model.embedding, HEAD) and model.padded_vocab_size > model.config.vocab_size:
                tensor = torch.nn.functional.pad(tensor, (0, 0, 0, model.padded_vocab_size - model.config.vocab_size))
            return tensor

        for shard in counted(self.shards, "loading weights"):
            names, target = shard.mapping.hf_param, shard.of(shard.parameter)
            source = read(names) if isinstance(names, str) else {part: read(name) for part, name in names.items()}
            loaded = shard.mapping.hf_to_megatron(source, _module_as_bridge_expects(shard))
            if loaded.shape != target.shape:
                raise UsageError(
                    f"{model.flag}: {names} has the shape {tuple(loaded.shape)} in the weights of "
                    f"{model.options.name}, but {tuple(target.shape)} by its config.json"
                )
            target.copy_(loaded)

        unused = {name for name in stored if not name.endswith("inv_freq")} - ({HEAD} if tied else set())
        if unused := unused.difference(*mesh.gather_objects(used)):
            raise UsageError(
                f"{model.flag}: the config.json of {model.options.name} has no place for {len(unused)} of its weights, "
                f"such as {min(unused)}"
            )

    def hf_tensors(self, grads: bool = False) -> Iterator[tuple[str, Tensor]]:
        """The whole weights (or gradient buffers) under Hugging Face's names, without padding, on every rank."""
        tables = self._model.embedding, HEAD
        for mapping, shard in self._exports:
            if grads and mapping.megatron_param.endswith(_ROUTER_BIAS):
                continue
            local = shard and shard.of(shard.parameter.main_grad if grads else shard.parameter.detach())
            for name, tensor in mapping.megatron_to_hf(local, shard and shard.module).items():
                yield name, tensor[: self._model.config.vocab_size] if name in tables else tensor

    def _named_shards(self, chunk: Any) -> Iterator[tuple[str, Shard]]:
        """Under Bridge's names, which count layers and experts over all ranks."""
        for local_name, parameter in named_weights(chunk):
            module, name = chunk.get_submodule(local_name.rpartition(".")[0]), local_name
            if not hasattr(module, "config"):
                module.config = chunk.config  # where Bridge looks for it
            if layer := re.match(r"decoder\.layers\.(\d+)(.*)", name):
                own = chunk.decoder.layers[int(layer[1])]
                name = f"decoder.layers.{own.layer_number - 1}{layer[2]}"
                name = name.replace("self_attention", "mixer") if isinstance(own.self_attention, MambaMixer) else name
            if name == "output_layer.weight" and self._model.config.tie_word_embeddings:
                copied = self._mapping("embedding.word_embeddings.weight")
                yield name, Shard(copied, module, parameter, is_copy=True)
            elif ".experts." in name:
                first = parallel_state.get_expert_model_parallel_rank() * len(parameter)
                for index in range(len(parameter)):
                    yield (
                        f"{name}{first + index}",
                        Shard(self._mapping(f"{name}{first + index}"), module, parameter, index),
                    )
            else:
                yield name, Shard(self._mapping(name), module, parameter)

    def _mapping(self, name: str) -> Any:
        if (mapping := self._registry.megatron_to_hf_lookup(name)) is None:
            raise RuntimeError(f"Bridge has no mapping for {name}")
        if ".experts." in name and isinstance(
            mapping.hf_param, str
        ):  # Bridge would go by a class that it does not know
            return (RowParallelMapping if "linear_fc2" in name else ColumnParallelMapping)(name, mapping.hf_param)
        return mapping


def named_weights(chunk: Any) -> Iterator[tuple[str, Tensor]]:
    yield from chunk.named_parameters()
    yield from ((name, buffer) for name, buffer in chunk.named_buffers() if name.endswith(_ROUTER_BIAS))


def _module_as_bridge_expects(shard: Shard) -> Any:
    """To scatter a tensor, Bridge reads its shape from the module, where an expert's is called `weight0`."""
    if shard.expert is None:
        return shard.module
    module = torch.nn.Module()
    module.weight0 = torch.nn.Parameter(shard.of(shard.parameter))
    return module
