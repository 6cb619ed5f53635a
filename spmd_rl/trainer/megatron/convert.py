"""Converts weights between Hugging Face's form and Megatron's, one tensor at a time, by Bridge's mappings."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from megatron.bridge.models.conversion import param_mapping
from megatron.core import parallel_state
from megatron.core.utils import get_model_config, unwrap_model
from torch import Tensor
from torch.distributed import ProcessGroup

from spmd_rl.errors import UsageError
from spmd_rl.model.names import HEAD, SCORE, Names, Split
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.read import StoredWeights, cast
from spmd_rl.system.distributed import Mesh
from spmd_rl.system.terminal import with_progress
from spmd_rl.trainer.megatron.groups import tensor_group
from spmd_rl.trainer.megatron.mixer import Mixer

# These have attributes that depend on their settings, and that no class declares.
type Chunk = Any  # a rank's part of the `GPTModel` in one virtual pipeline stage, perhaps within DDP's wrappers
type MegatronModule = Any
type MegatronParameter = Any  # with `main_grad`, `allreduce` and the like

TOWER_MODULE = "tower"  # in the first chunk, if the vision tower trains
_CONSTANTS = ("router.expert_bias", "layer_scalar")  # buffers: they are stored with the weights, but never trained
_MAPPINGS: dict[Split, type[param_mapping.MegatronParamMapping]] = {
    "none": param_mapping.ReplicatedMapping,
    "rows": param_mapping.ColumnParallelMapping,
    "columns": param_mapping.RowParallelMapping,
    "gate_up": param_mapping.GatedMLPMapping,
}


class _FusedMapping(param_mapping.MegatronParamMapping):
    """Each group of rows, or else each rank's, has a share of every run of every stored tensor."""

    def __init__(self, name: str, names: Names) -> None:
        super().__init__(name, {stored: stored for stored in names.stored})
        self._names = names
        self._by_rows = param_mapping.ColumnParallelMapping(name, name)
        self._groups = names.groups or self.tp_size
        if names.split == "none":
            self._by_rows = param_mapping.ReplicatedMapping(name, name)
            self._groups = 1

    def hf_to_megatron(self, weights: dict[str, Tensor], module: MegatronModule) -> Tensor:
        runs = []  # each is [groups, a group's rows, ...]
        for tensor, sizes in zip(weights.values(), self._names.sections, strict=True):
            runs += [run.unflatten(0, (self._groups, -1)) for run in tensor.split(sizes)]
        return self._by_rows.hf_to_megatron(torch.cat(runs, 1).flatten(0, 1), module)

    def megatron_to_hf(self, weight: Tensor | None, module: MegatronModule) -> dict[str, Tensor]:
        (complete,) = self._by_rows.megatron_to_hf(weight, module).values()
        sections = self._names.sections
        shares = [size // self._groups for sizes in sections for size in sizes]
        runs = iter(complete.unflatten(0, (self._groups, -1)).split(shares, 1))
        tensors = {}
        for name, sizes in zip(self._names.stored, sections, strict=True):
            tensors[name] = torch.cat([next(runs).flatten(0, 1) for _ in sizes])
        return tensors


def _mapping(name: str, names: Names) -> param_mapping.MegatronParamMapping:
    if names.split == "fused" or (names.split == "none" and names.sections):
        return _FusedMapping(name, names)
    return _MAPPINGS[names.split](name, *names.stored)


@dataclass(frozen=True)
class Shard:
    """This rank's part of a parameter, or of one expert in it."""

    name: str  # Megatron's; an expert's ends in its number among all
    names: Names
    module: MegatronModule
    parameter: MegatronParameter
    expert: int | None = None  # its index in the parameter
    is_copy: bool = False  # the last pipeline stage's, of tied embeddings

    @property
    def group(self) -> ProcessGroup:
        """The ranks among which tensor parallelism splits the parameter."""
        return tensor_group(self.expert is not None)

    @property
    def place(self) -> tuple[int, int]:
        """This part's number, and into how many the weight is cut."""
        if self.names.split == "none":
            return 0, 1
        return self.group.rank(), self.group.size()

    def of(self, tensor: Tensor) -> Tensor:
        """Return the shard within a tensor of the parameter's shape."""
        return tensor if self.expert is None else tensor[self.expert]


@dataclass(frozen=True)
class _Export:
    mapping: param_mapping.MegatronParamMapping
    shard: Shard | None  # None if another pipeline stage has it


class Converter:
    """Knows which Hugging Face tensors the parameters are made of. Building it and its methods are collective."""

    def __init__(self, model: Pretrained, chunks: list[Chunk], mesh: Mesh) -> None:
        self._model = model
        self.shards: list[Shard] = []
        for name, module, parameter in named_weights(chunks):
            self.shards.extend(self._shards_of(name, module, parameter))
            if not hasattr(module, "config"):
                module.config = get_model_config(chunks[0])  # where Bridge looks for it
        self._exports = self._list_exports(mesh)

    @torch.no_grad()
    def load(self, mesh: Mesh) -> None:
        """Load the checkpoint. Every parameter must be in it, and every tensor of it must be used."""
        reader = _Reader(self._model, self._model.weights_with_head())
        for shard in with_progress(self.shards, "loading weights"):
            mapping = _mapping(shard.name, shard.names)
            target = shard.of(shard.parameter)
            source: Tensor | dict[str, Tensor]
            if isinstance(mapping.hf_param, str):
                source = reader.read(mapping.hf_param)
            else:
                source = {part: reader.read(name) for part, name in mapping.hf_param.items()}
                for name, runs in zip(shard.names.stored, shard.names.sections, strict=False):
                    self._check_shape(name, source[name].shape, (sum(runs), *target.shape[1:]))
            loaded = mapping.hf_to_megatron(source, _module_as_bridge_expects(shard))
            self._check_shape(mapping.hf_param, loaded.shape, target.shape)
            target.copy_(loaded)
        if not mesh.is_mirrored:  # where no rank reads the other stages and experts
            reader.refuse_unused(mesh)

    def hf_tensors(self, grads: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Yield the complete weights (or gradient buffers) by Hugging Face's names, without padding, on every rank."""
        return self._gather(self._exports, grads)

    def score_head(self, grads: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Yield the score head as `hf_tensors` does, or nothing for a language model."""
        return self._gather([export for export in self._exports if export.mapping.hf_param == SCORE], grads)

    def _gather(self, exports: list[_Export], grads: bool) -> Iterator[tuple[str, Tensor]]:
        for export in exports:
            if grads and export.mapping.megatron_param.endswith(_CONSTANTS):
                continue
            shard = export.shard
            if shard is None:
                tensors = export.mapping.megatron_to_hf(None, None)
            else:
                values = shard.parameter.main_grad if grads else shard.parameter.detach()
                tensors = export.mapping.megatron_to_hf(shard.of(values), shard.module)
            for name, tensor in tensors.items():
                if name in self._model.tables:
                    tensor = tensor[: self._model.config.vocab_size]
                yield name, tensor

    def _shards_of(self, name: str, module: MegatronModule, parameter: Tensor) -> Iterator[Shard]:
        if name == "output_layer.weight" and self._model.is_tied:
            name = "embedding.word_embeddings.weight"
            yield Shard(name, self._model.names(name), module, parameter, is_copy=True)
        elif ".experts." in name:
            names = self._model.names(name)
            first = parallel_state.get_expert_model_parallel_rank() * len(parameter)
            for index in range(len(parameter)):
                number = first + index
                stored = tuple(pattern.format(number) for pattern in names.stored)
                yield Shard(f"{name}{number}", replace(names, stored=stored), module, parameter, index)
        else:
            yield Shard(name, self._model.names(name), module, parameter)

    def _list_exports(self, mesh: Mesh) -> list[_Export]:
        """Collective. Every stage takes part in exporting every tensor, so all walk one list."""
        local_shards = {shard.name: shard for shard in self.shards if not shard.is_copy}
        picklable = {name: replace(shard.names, derive=None) for name, shard in local_shards.items()}
        ranks_per_stage = mesh.size // mesh.parallel.pp
        stages = mesh.gather_objects(picklable)[mesh.rank % ranks_per_stage :: ranks_per_stage]
        exports = []
        for stage, weights in enumerate(stages):
            for name, names in weights.items():
                shard = local_shards[name] if stage == mesh.pp_rank else None
                exports.append(_Export(_mapping(name, names), shard))
        return exports

    def _check_shape(self, name: object, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
        if shape != expected:
            raise UsageError(
                f"{self._model.flag}: {name} has the shape {tuple(shape)} in the weights of "
                f"{self._model.options.name}, but {tuple(expected)} by its config.json"
            )


class _Reader:
    """Reads a checkpoint's tensors in the trainer's type and with its padding, and notes which it has read."""

    def __init__(self, model: Pretrained, stored: StoredWeights) -> None:
        self._model = model
        self._stored = stored
        self._used: set[str] = set()

    def read(self, name: str) -> Tensor:
        model = self._model
        source = name
        if model.config.tie_word_embeddings and name == model.embedding and name not in self._stored:
            source = HEAD
        if source not in self._stored:
            raise UsageError(f"{model.flag}: the weights of {model.options.name} lack {name}")
        self._used.add(source)
        tensor = cast(name, self._stored[source], model.dtype)
        padding = model.padded_vocab_size - model.config.vocab_size
        if name in model.tables and padding:
            tensor = torch.nn.functional.pad(tensor, (0, 0, 0, padding))
        return tensor

    def refuse_unused(self, mesh: Mesh) -> None:
        """Collective. Raise if the checkpoint has a weight that no rank has read."""
        model = self._model
        unused = {name for name in self._stored if not name.endswith("inv_freq")}
        if model.config.tie_word_embeddings or model.has_score:
            unused.discard(HEAD)
        unused = unused.difference(*mesh.gather_objects(self._used))
        if unused:
            raise UsageError(
                f"{model.flag}: the config.json of {model.options.name} has no place for {len(unused)} of its weights, "
                f"such as {min(unused)}"
            )


def named_weights(chunks: list[Chunk]) -> Iterator[tuple[str, MegatronModule, Tensor]]:
    """Yield each weight's name, its module and the weight itself. An adapter's and a tower's are left out."""
    for chunk in unwrap_model(chunks):
        constants = [(name, buffer) for name, buffer in chunk.named_buffers() if name.endswith(_CONSTANTS)]
        for name, weight in (*chunk.named_parameters(), *constants):
            if ".lora_" not in name and not name.startswith(TOWER_MODULE):
                module = chunk.get_submodule(name.rpartition(".")[0])
                yield _name_in_complete_model(chunk, name), module, weight


def _name_in_complete_model(chunk: Chunk, name: str) -> str:
    """Count the layers over all pipeline stages, and call a mixer by that name, though it is in attention's place."""
    match = re.match(r"decoder\.layers\.(\d+)(.*)", name)
    if match is None:
        return name
    local_number, rest = match.groups()
    layer = chunk.decoder.layers[int(local_number)]
    if isinstance(layer.self_attention, Mixer):
        rest = rest.replace("self_attention", "mixer")
    return f"decoder.layers.{layer.layer_number - 1}{rest}"


def _module_as_bridge_expects(shard: Shard) -> MegatronModule:
    """To scatter a tensor, Bridge reads its shape from the module, where an expert's is `weight0` or `bias0`."""
    if shard.expert is None:
        return shard.module
    module = torch.nn.Module()
    module.weight0 = module.bias0 = torch.nn.Parameter(shard.of(shard.parameter))
    return module
