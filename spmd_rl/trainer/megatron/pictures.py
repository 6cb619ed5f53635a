"""Pictures in the trainer's passes: their embeddings, positions and attention, and a tower that trains.

A pass always reads the rows that the tower has kept, which the generator has often asked for already. If the tower
trains, the backward pass sends the rows' gradients through it afterwards, a few pictures at a time.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.utils import unwrap_model
from torch import Tensor

from spmd_rl.batch import Ints, Picture, concatenate_ids
from spmd_rl.kernels.plain import AutogradContext
from spmd_rl.losses.base import send_to_device
from spmd_rl.model.names import Names
from spmd_rl.model.picture_tokens import Placement, grid_offsets, place_pictures
from spmd_rl.model.read import StoredWeights
from spmd_rl.model.tower import Tower
from spmd_rl.model.vision import TRAINED_TOWER
from spmd_rl.system.distributed import Mesh
from spmd_rl.trainer.megatron.convert import TOWER_MODULE, Chunk, MegatronParameter, Shard
from spmd_rl.trainer.megatron.packed_params import PackedParams
from spmd_rl.trainer.microbatch import MicroBatch
from spmd_rl.trainer.picture_exchange import fetch_rows


@dataclass(kw_only=True)
class PicturedParams(PackedParams):
    picture_places: Tensor | None = None  # among the tokens whose hidden states this rank holds
    deep_features: list[Tensor] = field(default_factory=list)  # for each of the first layers, [places, hidden]


class PictureInputs:
    """Gives a model's chunks the pictures of their micro-batches."""

    def __init__(self, tower: Tower, chunks: list[Chunk], device: torch.device, sequence_parallel: bool) -> None:
        self._tower = tower
        self._device = device
        self._sequence_parallel = sequence_parallel
        self._readers: list[GPTModel] = []  # the chunks that take any of the tower's rows
        for stage in unwrap_model(chunks):
            deep_layers = [layer for layer in stage.decoder.layers if layer.layer_number <= tower.vision.deep_layers]
            for layer in deep_layers:
                layer.register_forward_hook(_add_deep_features, with_kwargs=True)
            if stage.pre_process or deep_layers:
                self._readers.append(stage)

    def expect(self, micro_batches: list[MicroBatch]) -> None:
        """Collective. Get the rows that other ranks have, and start preparing the remaining pictures."""
        if self._readers:
            pictures = [picture for micro in micro_batches for picture in micro.pictures]
            fetch_rows(self._tower, pictures, parallel_state.get_data_parallel_group())
            self._tower.expect(pictures)

    def positions(self, micro: MicroBatch) -> Ints:
        """Return [tokens], or [tokens, 3] where a picture's tokens lie on a grid."""
        if not micro.pictures or not self._tower.vision.rope_axes:
            return micro.positions
        shifts, turns = grid_offsets(len(micro.tokens), place_pictures(micro.tokens, micro.pictures))
        # Each segment counts its shifts anew, from where its prefix has left them.
        at_bounds = shifts[micro.query_bounds]
        inherited = np.where(micro.prefixes < 0, 0, np.diff(at_bounds)[micro.prefixes])
        own_shifts = shifts[:-1] + np.repeat(inherited - at_bounds[:-1], np.diff(micro.query_bounds))
        return (micro.positions + own_shifts)[:, None] + turns

    def embed(
        self, chunk: Chunk, micro: MicroBatch, local: slice, ids: Tensor, packed: PicturedParams
    ) -> Tensor | None:
        """Return the first layer's input, or None to leave that to the chunk. `packed` gets any deep features.

        `ids` [1, tokens] are those in the `local` slice of the micro-batch, with any id of text for a picture's.
        """
        stage = unwrap_model(chunk)
        trains = torch.is_grad_enabled() and hasattr(stage, TOWER_MODULE)
        if stage not in self._readers or not (micro.pictures or trains):
            return None
        placements = self._own_placements(micro, local)
        places = concatenate_ids(placement.places for placement in placements)
        packed.picture_places = send_to_device(torch.from_numpy(places), self._device)
        rows = self._tower.rows_at(placements)
        group = parallel_state.get_tensor_model_parallel_group()
        if len(rows) and group.size() > 1 and not self._sequence_parallel:
            # These ranks must compute alike, but their towers may have rounded a picture in different batches.
            dist.broadcast(rows, group=group, group_src=0)
        embeddings, *packed.deep_features = rows.unbind(1)
        if not stage.pre_process:
            return None
        if trains:  # also without pictures, since DDP waits for a gradient of each weight
            # These are leaves, because a recomputed layer has a backward pass of its own.
            packed.deep_features = [features.clone().requires_grad_() for features in packed.deep_features]
            differentiate = functools.partial(self._tower_gradients, placements, packed.deep_features)
            embeddings = _FromTower.apply(embeddings, differentiate, *self._tower.module.parameters())
        text = stage.embedding(input_ids=ids, position_ids=None)
        return text.index_copy(0, packed.picture_places, embeddings[:, None])

    def _own_placements(self, micro: MicroBatch, local: slice) -> list[Placement]:
        """Find the pictures among the tokens whose hidden states this rank holds."""
        start = local.start
        count = local.stop - local.start
        if self._sequence_parallel:
            group = parallel_state.get_tensor_model_parallel_group()
            count //= group.size()
            start += group.rank() * count
        return place_pictures(micro.tokens[start : start + count], micro.pictures)

    def _tower_gradients(self, placements: list[Placement], deep: list[Tensor], gradient: Tensor) -> list[Tensor]:
        """`gradient` is the embeddings'. The `deep` features have theirs by now, since they enter later."""
        parts = [gradient]
        for features in deep:
            assert features.grad is not None
            parts.append(features.grad)
        gradients = torch.stack(parts, 1).float()
        by_picture: dict[Picture, Tensor] = {}
        for placement, part in zip(placements, gradients.split([len(each.places) for each in placements]), strict=True):
            indices = send_to_device(torch.from_numpy(placement.indices), self._device)
            total = part.new_zeros(placement.picture.tokens, *part.shape[1:])
            by_picture[placement.picture] = total.index_add_(0, indices, part)
        return self._tower.gradients(by_picture)


class _FromTower(torch.autograd.Function):
    """Stands for the tower in the graph, without its activations."""

    @staticmethod
    def forward(
        ctx: AutogradContext, embeddings: Tensor, differentiate: Callable[[Tensor], list[Tensor]], *_weights: Tensor
    ) -> Tensor:
        ctx.differentiate = differentiate
        return embeddings.clone()

    @staticmethod
    def backward(ctx: AutogradContext, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.differentiate(gradient)


def _add_deep_features(
    layer: torch.nn.Module, _arguments: object, keywords: dict[str, PicturedParams], result: tuple[Tensor, None]
) -> tuple[Tensor, None]:
    packed = keywords["packed_seq_params"]
    hidden, context = result
    if packed.picture_places is None:
        return result
    features = packed.deep_features[layer.layer_number - 1]  # type: ignore[operator]
    return hidden.index_add(0, packed.picture_places, features[:, None]), context


class _FlatShard(Shard):
    """A checkpoint's boxes have at most two dimensions, and a convolution's weight has more."""

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.view(-1)


class TrainedTower:
    """A tower whose weights are among the first pipeline stage's, so that DDP and the optimizer treat them as any.

    The generators on the other stages read copies.
    """

    def __init__(self, tower: Tower, mesh: Mesh) -> None:
        self.vision = tower.vision
        self._tower = tower
        self._mesh = mesh
        self.shards: list[Shard] = []

    def attach(self, chunks: list[GPTModel]) -> list[GPTModel]:
        """Call this before DDP wraps the chunks. They get the bare weights, or Megatron would round the buffers."""
        first = chunks[0]
        if not first.pre_process:
            return chunks
        self._tower.start_training()
        holder = torch.nn.Module()
        first.add_module(TOWER_MODULE, holder)
        for own_name, weight in self._tower.module.named_parameters():
            parameter: MegatronParameter = weight
            holder.register_parameter(own_name.replace(".", "_"), parameter)
            # The TP ranks each have some of the tokens, or all have all. A mean keeps their copies exactly equal.
            parameter.sequence_parallel = first.config.sequence_parallel
            parameter.average_gradients_across_tp_domain = not first.config.sequence_parallel
            name = TRAINED_TOWER + own_name
            self.shards.append(_FlatShard(name, Names("none", name, (name,)), holder, parameter))
        return chunks

    def weights_changed(self) -> None:
        """Collective. Call this once the first stage has gathered its updated weights."""
        self._tower.forget()
        group = parallel_state.get_pipeline_model_parallel_group()
        if group.size() > 1 and not self._mesh.is_mirrored:
            for weight in self._tower.module.parameters():
                dist.broadcast(weight.data, group=group, group_src=0)

    def gradients(self) -> dict[str, Tensor]:
        """Return the gradient buffers, on the first stage, by the weights' names in a checkpoint."""
        return {shard.name: shard.parameter.main_grad for shard in self.shards}


def tower_weights(tower: Tower) -> StoredWeights:
    """Return a tower's present weights."""
    tensors = dict(tower.module.named_parameters()) | {
        name: tower.module.get_buffer(name) for name in tower.vision.constants
    }
    return StoredWeights({name: tensor.detach for name, tensor in tensors.items()})
