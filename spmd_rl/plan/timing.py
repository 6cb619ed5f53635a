"""The time of a step, from the models' shapes and the card: its products, its use of memory, and its exchanges."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from spmd_rl.config import PolicyGradientConfig
from spmd_rl.config.models import REFERENCE
from spmd_rl.model.attention import Attention
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.advice import PlanRequest
from spmd_rl.plan.cards import Card
from spmd_rl.plan.counts import Counts, ModelCounts
from spmd_rl.plan.footprint import Footprint
from spmd_rl.plan.layout import expert_tp
from spmd_rl.plan.lengths import completion_lengths
from spmd_rl.plan.links import exchange_seconds
from spmd_rl.plan.memory import MemoryPlan
from spmd_rl.plan.number_types import int8_cache_obstacle
from spmd_rl.plan.residents import OFFLOAD_OPTIMIZER, RECOMPUTE, offload_saving
from spmd_rl.plan.towers import count_multiplications
from spmd_rl.plan.windows import cached_windows
from spmd_rl.system.mirror import Kind

# What good kernels reach of a card's figures. These three are the same for every card, model and workload.
_SHARE_OF_FLOPS = 0.6
_SHARE_OF_BANDWIDTH = 0.85
_KERNEL_SECONDS = 4e-6  # in which a kernel of a decode step starts and ends, while the memory idles

_KERNELS_IN_A_BLOCK = 4  # a norm, two products, and attention or an activation between them
_SAVED_BY_FP8 = 0.3  # of a dense product's time, once its factors are rounded
_FP32 = 4  # bytes


@dataclass(frozen=True)
class StepTime:
    """The seconds of one step, on its slowest rank."""

    generate: float  # with any streaming of the weights
    frozen: float
    train: float  # the passes of all models that train
    update: float  # with the exchange of gradients and weights

    @property
    def total(self) -> float:
        return self.generate + self.frozen + self.train + self.update


@dataclass(frozen=True)
class _Tokens:
    """The tokens of a step, on all ranks."""

    computed: float  # a shared prompt counts once
    trained: float
    context: float  # the mean number of tokens that one attends to


def estimate_step(request: PlanRequest, plan: MemoryPlan, card: Card, row_tokens: float) -> StepTime:
    """`row_tokens` is the mean length of a row: a prompt's, or in a run that samples nothing, all its text's."""
    config = request.config
    tokens = _count_tokens(request, row_tokens)
    rounds = config.passes if isinstance(config, PolicyGradientConfig) else 1
    policy = _Passes(request.model, request, plan, card, tokens)
    train = rounds * policy.train()
    update = config.updates_in_a_step * policy.update()
    if config.updates_in_a_step > 1:  # for the old logprobs
        train += policy.forward()

    frozen = 0.0
    for extra in request.workload.extra_models:
        in_its_layout = replace(request, config=replace(config, parallel=extra.parallel))
        passes = _Passes(extra.model, in_its_layout, plan, card, tokens)
        if extra.trains:
            train += passes.forward() + rounds * passes.train()
            update += config.updates_in_a_step * passes.update()
        elif extra.role != REFERENCE:
            frozen += passes.forward()
        if offload_saving(extra.role) in plan.savings:
            frozen += passes.footprint.weights / card.host_link
    if any(spec.role == REFERENCE for spec in config.declare_models()):  # also where it has no weights of its own
        frozen += policy.forward()

    tower = _tower_seconds(request, card, row_tokens)
    frozen += tower
    if request.model.options.train_vision:  # the backward pass, with its two recomputations
        train += 4 * rounds * tower

    generate = 0.0
    if request.workload.engine is not None:
        generate = _Generation(request, plan, card, row_tokens).seconds()
    return StepTime(generate, frozen, train, update)


def _tower_seconds(request: PlanRequest, card: Card, row_tokens: float) -> float:
    """Return the time of one pass over a rank's pictures. Those that episodes may bring are not known."""
    workload = request.workload
    if not 0 < workload.picture_tokens < workload.longest:
        return 0.0
    parallel = request.config.parallel
    rows = request.config.rows_per_step * parallel.tp * parallel.cp * parallel.pp / request.ranks
    multiplications = count_multiplications(request.model, min(workload.picture_tokens, row_tokens))
    return 2 * _product_seconds(card, rows * multiplications)  # as long again for what transformers does not fuse


def _count_tokens(request: PlanRequest, row_tokens: float) -> _Tokens:
    config = request.config
    rollout = config.generator_options
    if rollout is None:
        tokens = config.rows_per_step * row_tokens
        return _Tokens(tokens, tokens, row_tokens / request.workload.limits.sequences_in_a_row / 2)
    lengths = completion_lengths(config, rollout.prompts_per_step * rollout.samples_per_prompt)
    prompts = rollout.prompts_per_step if config.train.share_prompts else len(lengths)
    computed = prompts * row_tokens + lengths.sum()
    attended = prompts * row_tokens**2 / 2 + (lengths * (row_tokens + lengths / 2)).sum()
    return _Tokens(computed, lengths.sum(), attended / computed)


def _product_seconds(card: Card, multiplications: float) -> float:
    return 2 * multiplications / (card.flops * _SHARE_OF_FLOPS)


def _memory_seconds(card: Card, size: float) -> float:
    return size / (card.bandwidth * _SHARE_OF_BANDWIDTH)


def _attended_tokens(model: Pretrained, context: float, size_of: Callable[[Attention], int]) -> float:
    """Sum over the layers the tokens that one with this context attends to, each times the size of its layer."""
    total = 0.0
    for layer, block in zip(model.layers_with("attention"), model.attentions, strict=True):
        total += min(context, block.windows[layer] or context) * size_of(block)
    return total


def _count_expert_layers(counts: ModelCounts) -> int:
    return sum(layer.experts > 0 for layer in counts.layers)


class _Passes:
    """The seconds in which a model goes once over a step's tokens. The last pipeline stage also has the head."""

    def __init__(self, model: Pretrained, request: PlanRequest, plan: MemoryPlan, card: Card, tokens: _Tokens) -> None:
        parallel = request.config.parallel
        self._model = model
        self._request = request
        self._parallel = parallel
        self._plan = plan
        self._card = card
        self._counts = ModelCounts(model, parallel)
        self._context = tokens.context
        self.footprint = Footprint(model, request.workload, request.config, request.ranks, "cuda")

        dp = request.ranks // (parallel.tp * parallel.cp * parallel.pp)
        self._tokens = tokens.computed / dp / parallel.cp  # of one rank
        self._trained = tokens.trained / dp / parallel.cp
        self._micro_batches = math.ceil(tokens.computed / dp / plan.micro_batch_tokens)
        self._with_idling = 1 + (parallel.pp - 1) / (parallel.vpp * self._micro_batches)
        self._expert_load = min(request.config.plan.expert_load, parallel.ep)

    def forward(self) -> float:
        return (self._layer_products() + self._layer_overhead() + self._head()) * self._with_idling

    def train(self) -> float:
        """A backward pass has two products for each of the forward pass, or one where the weight is frozen."""
        products = 3 if self._model.adapter is None else 2
        head_products = products
        if self._model.adapter is None and not self._plan.keeps_logits:
            head_products += 1
        seconds = products * self._layer_products() + 2 * self._layer_overhead() + head_products * self._head()
        if RECOMPUTE in self._plan.savings:
            seconds += self._layer_products() + self._layer_overhead()
        seconds += _memory_seconds(self._card, 2 * self.footprint.grads * self._micro_batches)  # to add them up
        return seconds * self._with_idling

    def update(self) -> float:
        footprint = self.footprint
        seconds = _memory_seconds(self._card, 2 * footprint.optimizer + footprint.grads)
        if OFFLOAD_OPTIMIZER in self._plan.savings:
            seconds = max(seconds, footprint.optimizer_on_host / self._card.two_way_host_link)

        parallel = self._parallel
        stage_ranks = self._request.ranks // parallel.pp
        replicas = range(0, stage_ranks, parallel.tp)
        expert_replicas = range(0, stage_ranks, parallel.ep * expert_tp(parallel))
        common_grads = footprint.grads - footprint.expert_grads
        for ranks, grads in ((replicas, common_grads), (expert_replicas, footprint.expert_grads)):
            seconds += self._exchange("reduce_scatter", ranks, grads, 1)
            seconds += self._exchange("all_gather", ranks, grads * self._model.dtype.itemsize / _FP32, 1)
        if parallel.pp > 1 and self._model.is_tied and self._model.adapter is None:  # each end has the table
            last_stage = self._request.ranks - stage_ranks  # its first rank
            ends = range(0, last_stage + 1, last_stage)
            seconds += self._exchange("all_reduce", ends, self._counts.embedding / parallel.tp * _FP32, 1)
        return seconds

    def _layer_products(self) -> float:
        model = self._model
        tp = self._parallel.tp
        experts_share = model.chosen_share * self._expert_load
        weights = max((rank.split + rank.experts * experts_share) / tp + rank.unsplit for rank in self._counts.by_rank)
        if self._request.config.train.products == "fp8" and model.role == "model":
            weights -= _SAVED_BY_FP8 * max(rank.split for rank in self._counts.by_rank) / tp
        attended = _attended_tokens(model, self._context, lambda block: block.heads * block.head_dim)
        attention = 2 * attended / tp / self._parallel.pp
        return _product_seconds(self._card, self._tokens * (weights + attention))

    def _layer_overhead(self) -> float:
        """Each activation is written and read once, and the ranks exchange some."""
        model = self._model
        parallel = self._parallel
        value_bytes = model.dtype.itemsize
        activations = max(rank.activations for rank in self._counts.by_rank)
        seconds = _memory_seconds(self._card, 2 * self._tokens * activations * value_bytes)

        stream = self._tokens * model.config.hidden_size * value_bytes
        calls = self._micro_batches
        blocks = sum(len(layer) for layer in model.layers)
        in_all_layers = blocks * self._exchange("all_reduce", range(parallel.tp), stream, calls)
        heads = 2 * model.attention.heads * model.attention.head_dim + model.attention.cached_values
        cp_ranks = range(0, parallel.tp * parallel.cp, parallel.tp)
        cp_bytes = self._tokens * heads / parallel.tp * value_bytes
        in_all_layers += model.count("attention") * self._exchange("all_to_all", cp_ranks, cp_bytes, 2 * calls)
        if model.experts:
            routed = stream / parallel.tp * model.experts_per_token * self._expert_load
            there_and_back = self._exchange("all_to_all", range(parallel.ep), 2 * routed, 2 * calls)
            in_all_layers += _count_expert_layers(self._counts) * there_and_back
        stages = range(0, self._request.ranks, self._request.ranks // parallel.pp)
        return seconds + in_all_layers / parallel.pp + parallel.vpp * self._exchange("send", stages, stream, calls)

    def _head(self) -> float:
        if self._model.has_score:
            return 0.0
        return _product_seconds(self._card, self._trained * self._counts.embedding / self._parallel.tp)

    def _exchange(self, kind: Kind, ranks: range, size: float, calls: float) -> float:
        return exchange_seconds(kind, ranks, size, calls, self._request.config.plan)


class _Generation:
    """The seconds in which one engine samples its share of a step."""

    def __init__(self, request: PlanRequest, plan: MemoryPlan, card: Card, prompt_tokens: float) -> None:
        rollout = request.config.generator_options
        assert request.workload.engine is not None and rollout is not None
        self._model = request.model
        self._engine = request.workload.engine
        self._request = request
        self._plan = plan
        self._card = card
        self._prompt_tokens = prompt_tokens
        self._counts = ModelCounts(request.model, request.config.parallel)
        self._total = sum(self._counts.layers, Counts())
        self._footprint = Footprint(request.model, request.workload, request.config, request.ranks, "cuda")

        engines = request.ranks // self._engine.tp
        self._lengths = completion_lengths(
            request.config, math.ceil(rollout.prompts_per_step * rollout.samples_per_prompt / engines)
        )
        self._prompts = math.ceil(len(self._lengths) / rollout.samples_per_prompt)

    def seconds(self) -> float:
        prompt_tokens = self._prompts * self._prompt_tokens
        seconds = _product_seconds(self._card, prompt_tokens * self._layer_multiplications())
        seconds += self._exchanges(prompt_tokens, passes=1) + self._decode()
        if not self._engine.shared:
            ranks = range(self._request.ranks)
            seconds += self._exchange("broadcast", ranks, self._footprint.complete_weights, len(self._model.layers))
        return seconds

    def _decode(self) -> float:
        """Go through the positions of a completion. Samples for which the cache has no room take further passes."""
        positions = np.arange(self._lengths[-1])
        running = len(self._lengths) - np.searchsorted(self._lengths, positions, side="right")
        cached_tokens = np.minimum(running, self._prompts) * self._prompt_tokens + running * positions
        per_token, per_sequence = self._likely_cache_bytes()
        cached_bytes = cached_tokens * per_token + running * per_sequence
        windows = cached_windows(self._model, self._request.workload.longest)
        kept_tokens = windows.count(cached_tokens, running * windows.tokens)
        kept_bytes = kept_tokens * per_token + running * per_sequence
        needed = np.maximum(kept_bytes / self._plan.kv_cache_bytes, running / self._request.workload.concurrent)
        passes = np.maximum(needed, 1)

        context = self._prompt_tokens + float(self._lengths.mean())
        share_read = 1.0  # a layer with a window reads only its end of the cache
        if self._model.count("attention"):
            cached = self._model.attentions_with_cache.values()
            read = _attended_tokens(self._model, context, lambda block: block.cached_values)
            share_read = read / (context * sum(block.cached_values for block in cached))
        kernels = _KERNELS_IN_A_BLOCK * sum(len(layer) for layer in self._model.layers)
        seconds = (passes * (self._products(running / passes) + kernels * _KERNEL_SECONDS)).sum()
        seconds += _memory_seconds(self._card, cached_bytes.sum() * share_read)
        return seconds + self._exchanges(running.sum(), passes.sum())

    def _likely_cache_bytes(self) -> tuple[int, int]:
        """Return the bytes for each token and each sequence. The trial of `auto` is taken to choose int8."""
        engine = self._engine
        if engine.kv_dtype == "auto" and int8_cache_obstacle(self._model, "cuda") is None:
            engine = replace(engine, kv_dtype="int8")
        return engine.cache_bytes(self._model)

    def _products(self, batch: NDArray[np.float64]) -> NDArray[np.float64]:
        """A pass's products wait for the weights if it has few sequences, and else for the arithmetic."""
        engine = self._engine
        head = self._counts.embedding / engine.tp
        experts_used = 1 - (1 - self._model.chosen_share) ** (batch * engine.engines_in_step)
        weights = self._total.split / engine.tp + self._total.unsplit + head
        weights += experts_used * self._total.experts / max(engine.tp, engine.ep)
        reading = weights * _memory_seconds(self._card, self._model.dtype.itemsize)
        return np.maximum(reading, batch * _product_seconds(self._card, self._layer_multiplications() + head))

    def _layer_multiplications(self) -> float:
        """Count those of one token on one rank."""
        total = self._total
        return (total.split + total.experts * self._model.chosen_share) / self._engine.tp + total.unsplit

    def _exchanges(self, tokens: float, passes: float) -> float:
        model = self._model
        engine = self._engine
        stream = tokens * model.config.hidden_size * model.dtype.itemsize
        blocks = sum(len(layer) for layer in model.layers)
        seconds = blocks * self._exchange("all_reduce", range(engine.tp), stream, passes)
        # Engines that share experts gather all their tokens, and scatter the results.
        partners = range(0, engine.engines_in_step * engine.tp, engine.tp)
        both_ways = 2 * self._exchange("all_gather", partners, stream * len(partners), passes)
        return seconds + _count_expert_layers(self._counts) * both_ways

    def _exchange(self, kind: Kind, ranks: range, size: float, calls: float) -> float:
        return exchange_seconds(kind, ranks, size, calls, self._request.config.plan)
