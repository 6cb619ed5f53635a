"""Counts of a model's parameters and activations, from its shape alone."""

from dataclasses import dataclass

from spmd_rl.config import ParallelConfig
from spmd_rl.model.adapter import Adapter, Place
from spmd_rl.model.architecture import Block
from spmd_rl.model.attention import Attention
from spmd_rl.model.latent_attention import LatentAttention
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.layout import expert_tp, has_sequence_parallelism, stage_layers

_EXPERT_IMBALANCE = 2  # under EP, the tokens that the busiest rank gets, divided by its fair share


@dataclass(frozen=True)
class Counts:
    """The values in one or more blocks. Parameters are those of all ranks, and activations one token's on one rank."""

    split: int = 0  # parameters that TP splits
    unsplit: int = 0  # parameters that every TP rank has
    experts: int = 0  # parameters of the routed experts
    activations: int = 0  # kept for the backward pass

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(
            self.split + other.split,
            self.unsplit + other.unsplit,
            self.experts + other.experts,
            self.activations + other.activations,
        )


@dataclass(frozen=True)
class AdapterCounts:
    """An adapter's values on one rank."""

    common: int = 0  # in the factors outside the experts
    experts: int = 0  # in the experts' factors
    joined: int = 0  # in all factors, once those of each fused projection are joined into one pair


class ModelCounts:
    """A model's counts by layer and by pipeline rank."""

    def __init__(self, model: Pretrained, parallel: ParallelConfig) -> None:
        self.stream_width = model.config.hidden_size  # of one token between two layers, on one rank
        if has_sequence_parallelism(model, parallel):
            self.stream_width //= parallel.tp

        has_cache = [layer in model.attentions_with_cache for layer in range(len(model.layers))]
        kinds = list(zip(model.layers, model.attention.windows, has_cache, strict=True))
        by_kind = {}  # a search over layouts counts many times, and most layers are alike
        for kind in set(kinds):
            layer = kinds.index(kind)
            blocks, *_ = kind
            block_counts = [_count_block(model, parallel, layer, block, self.stream_width) for block in blocks]
            by_kind[kind] = sum(block_counts, _count_layer_input(model))
        self.layers: list[Counts] = [by_kind[kind] for kind in kinds]

        self.layers_by_rank: list[list[int]] = [[] for _ in range(parallel.pp)]
        first = 0
        for stage, count in enumerate(stage_layers(model, parallel)):
            self.layers_by_rank[stage % parallel.pp] += range(first, first + count)
            first += count

        self.by_rank: list[Counts] = []
        for indices in self.layers_by_rank:
            self.by_rank.append(sum((self.layers[index] for index in indices), Counts()))

        self.embedding = model.padded_vocab_size * model.config.hidden_size
        self.tables = 1 if model.is_tied or model.has_score else 2  # of that size: the embedding, and an untied head
        self.layer_inputs = len(model.layers) * model.per_layer_width  # of a token, from the per-layer embeddings
        self.layer_table = model.padded_vocab_size * self.layer_inputs
        self.experts_in_a_layer = max(layer.experts for layer in self.layers)


def count_adapter(adapter: Adapter, tp: int, ep: int, layers: list[int]) -> AdapterCounts:
    """Count what one rank holds of the adapter in these layers."""
    common = 0
    experts = 0
    joined = 0
    for site in adapter.targets:
        if site.layer not in layers:
            continue
        place = Place(0, 1, 0, ep) if site.experts and ep > 1 else Place(0, tp)
        size = sum(factor.size(place) for factor in adapter.factors(site))
        if site.experts:
            experts += size
        else:
            common += size

        rows = sum(sum(runs) for runs in site.rows)
        columns = site.width
        if site.is_output:
            columns //= place.tp
        elif not site.is_whole:
            rows //= place.tp
        joined += (rows + columns) * adapter.width(site) * (site.experts // place.ep or 1)
    return AdapterCounts(common, experts, joined)


def _count_block(model: Pretrained, parallel: ParallelConfig, layer: int, block: Block, stream_width: int) -> Counts:
    """A block keeps its norm's input and output for the backward pass, and what lies between its projections."""
    hidden = model.config.hidden_size
    counts = Counts(unsplit=hidden, activations=2 * stream_width)
    if model.has_output_norms:
        counts += Counts(unsplit=hidden, activations=stream_width)
    if model.adapter is not None:  # it keeps its input unsplit, even under sequence parallelism
        counts += Counts(activations=hidden - stream_width + 4 * model.adapter.rank)

    if block == "attention":
        return counts + _count_attention(model.attention_in(layer), hidden, parallel.tp)
    if block == "mixer":
        return counts + _count_mixer(model, parallel.tp)
    if block == "mlp":
        return counts + _count_mlp(model, model.mlp_width_in(layer), parallel.tp)
    if model.has_experts_beside_mlp:  # three further norms, and the router's input in its three steps
        counts += Counts(unsplit=4 * hidden + model.experts, activations=6 * stream_width)
    return counts + _count_mlp(model, model.shared_width, parallel.tp) + _count_routed_experts(model, parallel)


def _count_layer_input(model: Pretrained) -> Counts:
    """A layer's gate and projection for its own embedding, and its rows of the projection that all layers share."""
    width = model.per_layer_width
    hidden = model.config.hidden_size
    if not width:
        return Counts()
    return Counts(split=3 * hidden * width, unsplit=hidden, activations=2 * hidden + 3 * width)


def _count_latent_attention(block: LatentAttention, hidden: int, tp: int) -> Counts:
    to_heads = (block.query_rank or hidden) * block.query_rows + block.latent_rank * block.key_value_rows
    # The latents before and after their norms; Q, K, V and their result, all of one size; and that without its padding.
    kept = 2 * block.latent_rows + 4 * block.query_rows + block.width
    return Counts(split=to_heads + block.width * hidden, unsplit=hidden * block.latent_rows, activations=kept // tp)


def _count_attention(block: Attention, hidden: int, tp: int) -> Counts:
    if isinstance(block, LatentAttention):
        return _count_latent_attention(block, hidden, tp)
    keys = 0 if block.borrows_cache else block.groups * block.head_dim
    gates = block.width if block.has_gate else 0
    kept = 3 * block.width + 4 * keys + 3 * gates  # Q, K and V before and after RoPE
    if block.has_value_norm:
        kept += keys
    return Counts(split=hidden * (sum(block.projected_rows.values()) + block.width), activations=kept // tp)


def _count_mixer(model: Pretrained, tp: int) -> Counts:
    mixer = model.mixer
    assert mixer is not None
    rows = 0  # of its input projections
    for name, part in mixer.parts.items():
        if name.endswith("_proj.weight"):
            rows += sum(sum(runs) for runs in part.sections)
    projections = model.config.hidden_size * (rows + mixer.width)
    small_parts = sum(mixer.conv_rows) * (mixer.kernel + 1) + 3 * mixer.heads + mixer.width
    return Counts(split=projections + small_parts, activations=(2 * rows + 3 * mixer.width) // tp)


def _count_mlp(model: Pretrained, width: int, tp: int) -> Counts:
    matrices = _matrices_in_an_mlp(model)
    return Counts(split=matrices * model.config.hidden_size * width, activations=matrices * width // tp)


def _count_routed_experts(model: Pretrained, parallel: ParallelConfig) -> Counts:
    """For each expert that a token goes to, a rank keeps that expert's products and a copy of the token."""
    hidden = model.config.hidden_size
    matrices = _matrices_in_an_mlp(model)
    copies = model.experts_per_token
    if parallel.ep > 1:
        copies *= _EXPERT_IMBALANCE
    per_copy = matrices * model.expert_width // parallel.tp + hidden * expert_tp(parallel) // parallel.tp
    return Counts(
        unsplit=hidden * model.experts,  # the router
        experts=model.experts * matrices * hidden * model.expert_width,
        activations=copies * per_copy,
    )


def _matrices_in_an_mlp(model: Pretrained) -> int:
    return 3 if model.is_gated else 2
