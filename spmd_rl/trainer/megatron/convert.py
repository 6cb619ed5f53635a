"""Weights between Hugging Face's layout and Megatron's, one tensor at a time, by Bridge's mappings."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from megatron.bridge.models.conversion import param_mapping
from megatron.core import parallel_state
from megatron.core.utils import get_model_config, unwrap_model
from torch import Tensor

from spmd_rl.errors import UsageError
from spmd_rl.model.names import HEAD, SCORE, Names, Split
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.read import cast
from spmd_rl.system.distributed import Mesh
from spmd_rl.system.terminal import counted
from spmd_rl.trainer.megatron.groups import tensor_group
from spmd_rl.trainer.megatron.mixer import Mixer

_ROUTER_BIAS = "router.expert_bias"  # a buffer: it is stored with the weights, but never trained
_MAPPINGS: dict[Split, Any] = {
    "none": param_mapping.ReplicatedMapping,
    "rows": param_mapping.ColumnParallelMapping,
    "columns": param_mapping.RowParallelMapping,
    "gate_up": param_mapping.GatedMLPMapping,
}


class _Fused(param_mapping.MegatronParamMapping):
    """Each group of rows, or else each rank's, has a share of every run of every stored tensor."""

    def __init__(self, name: str, names: Names) -> None:
        super().__init__(name, dict(zip(names.stored, names.stored, strict=True)))
        self._names, self._rows = names, param_mapping.ColumnParallelMapping(name, name)
        self._groups = names.groups or self.tp_size

    def hf_to_megatron(self, weights: dict[str, Tensor], module: Any) -> Tensor:
        parts = zip(weights.values(), self._names.sections, strict=True)
        runs = [run.unflatten(0, (self._groups, -1)) for tensor, sizes in parts for run in tensor.split(sizes)]
        return self._rows.hf_to_megatron(torch.cat(runs, 1).flatten(0, 1), module)

    def megatron_to_hf(self, weight: Tensor | None, module: Any) -> dict[str, Tensor]:
        (whole,), sections = self._rows.megatron_to_hf(weight, module).values(), self._names.sections
        shares = [size // self._groups for sizes in sections for size in sizes]
        runs = (run.flatten(0, 1) for run in whole.unflatten(0, (self._groups, -1)).split(shares, 1))
        stored = zip(self._names.stored, sections, strict=True)
        return {name: torch.cat([next(runs) for _ in sizes]) for name, sizes in stored}


def _mapping(name: str, names: Names) -> Any:
    return _Fused(name, names) if names.split == "fused" else _MAPPINGS[names.split](name, *names.stored)


@dataclass(frozen=True)
class Shard:
    """This rank's part of a parameter, or of one expert in it."""

    name: str  # Megatron's; an expert's ends in its number among all
    names: Names
    module: Any
    parameter: Any
    expert: int | None = None  # its index in the parameter
    is_copy: bool = False  # the last pipeline stage's, of tied embeddings

    @property
    def group(self) -> Any:
        return tensor_group(self.expert is not None)

    @property
    def place(self) -> tuple[int, int]:
        """This part's number, and into how many the weight is cut."""
        return (0, 1) if self.names.split == "none" else (self.group.rank(), self.group.size())

    def of(self, tensor: Tensor) -> Tensor:
        """The shard within a tensor of the parameter's shape."""
        return tensor if self.expert is None else tensor[self.expert]


class Converter:
    """Knows which Hugging Face tensors the parameters are made of. Building it and its methods are collective."""

    def __init__(self, model: Pretrained, chunks: list[Any], mesh: Mesh) -> None:
        self._model = model
        self.shards = [shard for weight in named_weights(chunks) for shard in self._shards(*weight)]
        for module in (shard.module for shard in self.shards if not hasattr(shard.module, "config")):
            module.config = get_model_config(chunks[0])  # where Bridge looks for it

        # Every stage takes part in exporting every tensor, so all walk one list.
        own, width = {shard.name: shard for shard in self.shards if not shard.is_copy}, mesh.size // mesh.parallel.pp
        stages = mesh.gather_objects([(name, replace(x.names, derive=None)) for name, x in own.items()])
        self._exports = [
            (_mapping(name, names), own[name] if stage == mesh.pp_rank else None)
            for stage, entries in enumerate(stages[mesh.rank % width :: width])
            for name, names in entries
        ]

    @torch.no_grad()
    def load(self, mesh: Mesh) -> None:
        """Every parameter must be in the checkpoint, and every tensor of the checkpoint must be used."""
        model, used = self._model, set()
        stored, tied = model.weights(), model.config.tie_word_embeddings

        def read(name: str) -> Tensor:
            source = HEAD if tied and name == model.embedding and name not in stored else name
            if source == SCORE and source not in stored and model.role == "critic":
                return torch.zeros(1, model.config.hidden_size, dtype=model.dtype)
            if source not in stored:
                raise UsageError(f"{model.flag}: the weights of {model.options.name} lack {name}")
            used.add(source)
            tensor = cast(name, stored[source], model.dtype)
            if name in (model.embedding, HEAD) and model.padded_vocab_size > model.config.vocab_size:
                tensor = torch.nn.functional.pad(tensor, (0, 0, 0, model.padded_vocab_size - model.config.vocab_size))
            return tensor

        def check(names: Any, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
            if found != wanted:
                raise UsageError(
                    f"{model.flag}: {names} has the shape {tuple(found)} in the weights of "
                    f"{model.options.name}, but {tuple(wanted)} by its config.json"
                )

        for shard in counted(self.shards, "loading weights"):
            mapping = _mapping(shard.name, shard.names)
            names, target = mapping.hf_param, shard.of(shard.parameter)
            source: Any = read(names) if isinstance(names, str) else {part: read(name) for part, name in names.items()}
            for name, runs in zip(shard.names.stored, shard.names.sections, strict=False):
                check(name, source[name].shape, (sum(runs), *target.shape[1:]))
            loaded = mapping.hf_to_megatron(source, _module_as_bridge_expects(shard))
            check(names, loaded.shape, target.shape)
            target.copy_(loaded)

        unused = {name for name in stored if not name.endswith("inv_freq")} - (
            {HEAD} if tied or model.has_score else set()
        )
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

    def _shards(self, name: str, module: Any, parameter: Tensor) -> Iterator[Shard]:
        if name == "output_layer.weight" and self._model.is_tied:
            name = "embedding.word_embeddings.weight"
            yield Shard(name, self._model.names(name), module, parameter, is_copy=True)
        elif ".experts." in name:
            first = parallel_state.get_expert_model_parallel_rank() * len(parameter)
            for index, number in enumerate(range(first, first + len(parameter))):
                names = self._model.names(name)
                names = replace(names, stored=tuple(each.format(number) for each in names.stored))
                yield Shard(f"{name}{number}", names, module, parameter, index)
        else:
            yield Shard(name, self._model.names(name), module, parameter)


def named_weights(chunks: list[Any]) -> Iterator[tuple[str, Any, Tensor]]:
    """With their modules, under Megatron's usual names, which count the layers over all stages. No adapters."""
    for chunk in unwrap_model(chunks):
        biases = [(name, buffer) for name, buffer in chunk.named_buffers() if name.endswith(_ROUTER_BIAS)]
        for name, weight in (each for each in (*chunk.named_parameters(), *biases) if ".lora_" not in each[0]):
            module = chunk.get_submodule(name.rpartition(".")[0])
            if layer := re.match(r"decoder\.layers\.(\d+)(.*)", name):
                own = chunk.decoder.layers[int(layer[1])]
                name = f"decoder.layers.{own.layer_number - 1}{layer[2]}"
                name = name.replace("self_attention", "mixer") if isinstance(own.self_attention, Mixer) else name
            yield name, module, weight


def _module_as_bridge_expects(shard: Shard) -> Any:
    """To scatter a tensor, Bridge reads its shape from the module, where an expert's is `weight0` or `bias0`."""
    if shard.expert is None:
        return shard.module
    module = torch.nn.Module()
    module.weight0 = module.bias0 = torch.nn.Parameter(shard.of(shard.parameter))
    return module
