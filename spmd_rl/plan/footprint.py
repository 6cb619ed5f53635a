"""Estimates of the bytes that a model takes on a rank, for a step of a given size."""

from collections.abc import Callable
from dataclasses import dataclass

from spmd_rl.config import AlgorithmConfig, ParallelConfig
from spmd_rl.model.latent_attention import LatentAttention
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.counts import AdapterCounts, Counts, ModelCounts, count_adapter
from spmd_rl.plan.fp8_products import Fp8Bytes, count_fp8_bytes
from spmd_rl.plan.latent_attention import count_workspace_bytes
from spmd_rl.plan.layout import PREFILL_TOKENS, EngineLayout, count_trainer_groups, expert_tp

GIB = 2**30
FRAGMENTATION = 1.15
COMMUNICATOR_BYTES = 700 * 2**20  # NCCL's buffers. vLLM has two communicators for a group of ranks
# An optimizer on the host passes through the device in this many windows at a time, each of this many values.
WINDOWS = 3
WINDOW_VALUES = {"cuda": 2**24, "cpu": 2**16}

_FP32 = 4  # bytes
_MOST_SEQUENCES = 1024  # sampled at one time
_MOST_SHARED_TOKENS = 16384  # in one pass of all engines that share experts
_CONTEXT_BYTES = 650 * 2**20  # what a process takes of an H100 before its first tensor
_LIBRARY_BYTES = 2 * GIB  # CUDA graphs, kernels, workspaces


@dataclass(frozen=True)
class ExtraModel:
    """A model beside the policy, as found from its `ModelSpec`."""

    role: str
    model: Pretrained
    parallel: ParallelConfig
    offload: bool | None = None  # None leaves it to the plan
    offload_flag: str | None = None
    trains: bool = False
    temporary: bool = False  # it is gone before the others load


@dataclass(frozen=True)
class InputLimits:
    """What a run's inputs allow, which advice on other flags must respect."""

    least_row_limit: int = 0  # in tokens. With a lower limit, a source would have no row left
    sequences_in_a_row: int = 1  # the limit is on each, and a row's length is their sum
    prompts_may_grow: bool = False  # with fewer new tokens, the context would have room for longer prompts
    check_layout: Callable[[ParallelConfig, EngineLayout | None], None] | None = None  # raises `UsageError`


@dataclass(frozen=True)
class Workload:
    """One engine's share of a step at its largest, or with no engine, the whole step."""

    prompts: int
    samples: int
    prompt_tokens: int
    new_tokens: int
    engine: EngineLayout | None = EngineLayout()
    extra_models: tuple[ExtraModel, ...] = ()  # those that stay beside the policy, with weights of their own
    usual_share: float = 1.0  # a usual step's tokens, divided by those of the largest
    episode_tokens: int = 0  # in all of an agent's conversations
    limits: InputLimits = InputLimits()
    picture_tokens: int = 0  # the most in one row; 0 for a run that cannot meet pictures
    trial_tokens: tuple[int, ...] = ()  # some prompts' text, on which the engine tries an int8 cache

    @property
    def longest(self) -> int:
        """The tokens of the longest sequence."""
        return self.prompt_tokens + self.new_tokens

    @property
    def largest_sample(self) -> int:
        """The tokens that a micro-batch must have room for, since no sample is cut."""
        return max(self.longest, self.episode_tokens)

    @property
    def tokens(self) -> int:
        """All tokens, with each prompt counted once."""
        return self.prompts * self.prompt_tokens + self.samples * self.new_tokens

    @property
    def concurrent(self) -> int:
        """The samples that are under way at one time."""
        return min(self.samples, _MOST_SEQUENCES)

    def pass_tokens(self, device_type: str) -> int:
        """Return the most tokens of an engine's pass. Experts keep a workspace for those of all that share them."""
        assert self.engine is not None
        engines = self.engine.engines_in_step
        share = PREFILL_TOKENS[device_type] // engines
        affordable = _MOST_SHARED_TOKENS // engines
        needed = self.concurrent + self.picture_tokens  # a token for each sample; some models' pictures must stay whole
        floor = min(max(affordable, needed), min(PREFILL_TOKENS.values()))
        return max(share, floor)


class Footprint:
    """Estimated bytes on one `stage` of a pipeline, or else the most of each kind that any rank has."""

    def __init__(
        self,
        model: Pretrained,
        workload: Workload,
        config: AlgorithmConfig,
        ranks: int,
        device: str,
        stage: int | None = None,
    ) -> None:
        self._model = model
        self._workload = workload
        self._config = config
        self._device = device
        self._counts = ModelCounts(model, config.parallel)
        self._stages = range(config.parallel.pp) if stage is None else range(stage, stage + 1)
        self._has_head = config.parallel.pp - 1 in self._stages
        self._has_table = self._has_head or 0 in self._stages
        self._by_rank = [self._counts.by_rank[rank] for rank in self._stages]
        self._adapter = self._count_adapter()
        self._value_bytes = model.dtype.itemsize
        self._expert_ranks = config.parallel.ep * expert_tp(config.parallel)  # they hold a layer's experts between them
        self._estimate_training_state(ranks)
        self._estimate_generator()
        if config.dry_run and device == "cuda":  # a real run measures its free memory once this is taken
            self.working_memory += self._bytes_before_plan(ranks)
        self._estimate_micro_batch()
        self.keeps_logits = False  # whether a micro-batch's memory includes its logits. The planner decides that
        self.keeps_fp8_weights = bool(config.train.keep_fp8_weights)  # likewise

    @property
    def model(self) -> Pretrained:
        return self._model

    @property
    def complete_weights(self) -> int:
        """The bytes of the unsplit model, which every rank receives when the weights are streamed."""
        total = sum(self._counts.layers, Counts())
        tables = self._counts.tables * self._counts.embedding + self._counts.layer_table
        return (total.split + total.unsplit + total.experts + tables) * self._value_bytes

    def micro_batch_bytes(self, tokens: int, recompute: bool) -> float:
        """Return what a micro-batch of that many tokens needs while it runs."""
        return (self._fixed_bytes + tokens * self._token_bytes(recompute)) * FRAGMENTATION

    def tokens_within(self, room: float, recompute: bool) -> int:
        """Return the tokens of the largest micro-batch that fits into `room` bytes."""
        return int((room / FRAGMENTATION - self._fixed_bytes) / self._token_bytes(recompute))

    @property
    def _fixed_bytes(self) -> float:
        """What a micro-batch of any size needs."""
        return self._head_bytes + self.keeps_fp8_weights * self.fp8_weights

    def _token_bytes(self, recompute: bool) -> float:
        size = self._token_bytes_recomputed if recompute else self._token_bytes_kept
        if self.keeps_logits:
            size += self.logits_per_token
        return size

    def _bytes_before_plan(self, ranks: int) -> int:
        """Return what CUDA's context and the trainer's communicators take."""
        if not self._config.trains_policy:
            return _CONTEXT_BYTES
        models = [self._model, *(extra.model for extra in self._workload.extra_models)]
        groups = count_trainer_groups(self._config.parallel, ranks, any(model.experts for model in models))
        return _CONTEXT_BYTES + groups * COMMUNICATOR_BYTES

    def _count_adapter(self) -> AdapterCounts:
        """Each count is the largest of any pipeline rank."""
        adapter = self._model.adapter
        if adapter is None:
            return AdapterCounts()
        parallel = self._config.parallel
        by_rank = [count_adapter(adapter, parallel.tp, parallel.ep, layers) for layers in self._counts.layers_by_rank]
        return AdapterCounts(
            common=max(counts.common for counts in by_rank),
            experts=max(counts.experts for counts in by_rank),
            joined=max(counts.joined for counts in by_rank),
        )

    def _estimate_training_state(self, ranks: int) -> None:
        """Set the bytes of the weights, the gradients and the optimizer."""
        model = self._model
        counts = self._counts
        parallel = self._config.parallel
        tables = counts.tables if parallel.pp == 1 else 1  # a pipeline has the two at its two ends
        if not self._has_table:
            tables = 0
        common = max(rank.split // parallel.tp + rank.unsplit for rank in self._by_rank)
        common += tables * counts.embedding // parallel.tp
        experts = max(rank.experts for rank in self._by_rank) // self._expert_ranks
        self.parameters = common + experts
        # Those that this rank multiplies a token with.
        self.active_parameters = (common + experts * parallel.ep * model.chosen_share) / parallel.cp
        common += counts.layer_table  # which is only looked up
        self.parameters += counts.layer_table
        self.weights = self.parameters * self._value_bytes

        if model.adapter is not None:  # then only the adapter trains
            common = self._adapter.common
            experts = self._adapter.experts
            copies = 2 if model.adapter.stored else 1  # the reference keeps the one that the run started from
            self.weights += (common + experts) * self._value_bytes * copies
        self.grads = (common + experts) * _FP32
        self.expert_grads = experts * _FP32

        # Adam has two moments and a master weight for each value, split among the ranks with the same parameters.
        updated = (common * parallel.tp + experts * self._expert_ranks) * parallel.pp // ranks
        weights_are_masters = self._value_bytes == _FP32 and not self._config.quant.format
        self.optimizer = updated * _FP32 * (2 if weights_are_masters else 3)
        self.optimizer_on_host = updated * _FP32 * 3
        self.optimizer_windows = WINDOWS * min(WINDOW_VALUES[self._device], updated) * _FP32 * 3

    def _estimate_generator(self) -> None:
        """Set the bytes that the libraries and the generator take, besides the KV cache's blocks."""
        self.working_memory = _LIBRARY_BYTES if self._device == "cuda" else 0
        self.engine_communicators = 0  # they are part of the working memory
        self.kv_per_token = 0
        self.kv_per_sequence = 0
        self.served_adapter = 0  # the generator's copy of the adapter
        self.int8_weights = 0  # its copy of the projections and the head
        self.streamed = 0  # its copy of the weights, where it cannot share the trainer's
        self.streaming_buffers = 0  # through which that copy is filled
        engine = self._workload.engine
        if engine is None:
            return

        model = self._model
        counts = self._counts
        if self._device == "cuda":  # the trainer's groups have their memory already
            if engine.tp > 1:
                self.engine_communicators += 2 * COMMUNICATOR_BYTES
            if engine.ep > engine.tp:
                self.engine_communicators += 2 * COMMUNICATOR_BYTES
        self.working_memory += self.engine_communicators
        # The fp32 logits, and the sampler's copies of them.
        self.working_memory += self._workload.concurrent * model.padded_vocab_size * _FP32 * 3
        self.working_memory += count_workspace_bytes(
            model, engine.tp, self._workload.longest, self._workload.concurrent
        )
        if model.experts and self._device == "cuda":
            self.working_memory += self._expert_workspace_bytes(engine)
        self.kv_per_token, self.kv_per_sequence = engine.cache_bytes(model, self._device)
        if model.adapter is not None:
            all_layers = list(range(len(counts.layers)))
            joined = count_adapter(model.adapter, engine.tp, engine.ep, all_layers).joined
            self.served_adapter = joined * self._value_bytes
        if engine.weight_dtype == "int8":  # with four bytes of scale for 128 values
            self.int8_weights = (sum(counts.layers, Counts()).split + counts.embedding) * 132 // 128 // engine.tp
        if not engine.shared:
            total = sum(counts.layers, Counts())
            self.streamed = (total.split + counts.tables * counts.embedding) * self._value_bytes // engine.tp
            self.streamed += counts.layer_table * self._value_bytes
            self.streamed += total.experts * self._value_bytes // max(engine.tp, engine.ep)
            if isinstance(model.attention, LatentAttention):  # each rank has its first projection whole
                self.streamed += total.unsplit * self._value_bytes
            mlp = 3 * model.config.hidden_size * model.mlp_width
            largest = max(counts.embedding, counts.layer_table, counts.experts_in_a_layer, mlp)
            self.streaming_buffers = 3 * largest * self._value_bytes

    def _expert_workspace_bytes(self, engine: EngineLayout) -> int:
        """vLLM keeps two buffers, each with a row for every choice of a token, also of other ranks' experts."""
        model = self._model
        rows = self._workload.pass_tokens(self._device) * engine.engines_in_step * model.experts_per_token
        width = model.expert_width if engine.ep > 1 else model.expert_width // engine.tp
        first_product = 2 * width if model.is_gated else width
        hidden = model.config.hidden_size
        return rows * (max(width, hidden) + max(first_product, hidden)) * self._value_bytes

    def _estimate_micro_batch(self) -> None:
        """Set the bytes that a micro-batch takes for each token, and those that it takes whatever its size."""
        model = self._model
        counts = self._counts
        parallel = self._config.parallel
        in_flight: float = parallel.pp - self._stages.start  # micro-batches in a pipeline
        if parallel.vpp > 1:
            in_flight *= 1 + 1 / parallel.vpp

        all_activations = max(rank.activations for rank in self._by_rank)
        layer_inputs = max(len(counts.layers_by_rank[rank]) for rank in self._stages) * counts.stream_width
        widest_layer = max(layer.activations for layer in counts.layers)
        # Per-layer embeddings outlive all layers, with the projection that they come from and with their gradients.
        repeated = self._repeated_prompt_values() + 4 * counts.layer_inputs
        kept = in_flight * all_activations + 2 * widest_layer + repeated
        recomputed = in_flight * layer_inputs + 3 * widest_layer + repeated
        fp8 = Fp8Bytes()
        if self._config.train.products == "fp8" and model.role == "model":
            by_rank = [counts.layers_by_rank[rank] for rank in self._stages]
            fp8 = count_fp8_bytes(model, parallel.tp, max(by_rank, key=len), counts.stream_width)
        self.fp8_weights = fp8.weights  # what keeping them adds
        self._token_bytes_kept = (kept * self._value_bytes + in_flight * fp8.per_token) / parallel.cp
        self._token_bytes_recomputed = recomputed * self._value_bytes / parallel.cp

        joined_adapters = in_flight * self._adapter.joined * self._value_bytes
        self._head_bytes = max(self._logit_chunk_bytes(), self._dense_gradient_bytes()) + joined_adapters

        self.logits_per_token = 0.0  # what keeping them adds. A frozen or a capped head has no use for them
        if model.adapter is None and not model.has_score and not model.logit_soft_cap:
            self.logits_per_token = model.padded_vocab_size // parallel.tp * self._value_bytes / parallel.cp

    def _repeated_prompt_values(self) -> int:
        """Without our own attention kernel, a shared prompt's keys and values are repeated for each sample."""
        has_our_kernel = self._device == "cuda" and self._value_bytes == 2
        if has_our_kernel or not self._config.train.share_prompts:
            return 0
        group_size = self._workload.samples // self._workload.prompts
        blocks = self._model.attentions or [self._model.attention]
        values = max((2 * block.heads + 4 * block.groups) * block.head_dim for block in blocks)
        return group_size * values // self._config.parallel.tp

    def _logit_chunk_bytes(self) -> int:
        """The head holds a chunk's fp32 logits and their gradient. On a CPU it is not fused, and holds eight arrays."""
        if self._model.has_score or not self._has_head:
            return 0
        logits = self._config.train.logprob_chunk_tokens * self._model.padded_vocab_size // self._config.parallel.tp
        if self._device == "cuda":
            cap_slopes = self._value_bytes if self._model.logit_soft_cap else 0
            return logits * (_FP32 + self._value_bytes + cap_slopes)
        return logits * 8 * _FP32

    def _dense_gradient_bytes(self) -> int:
        """Once the logits are freed, the backward pass holds the gradients that are not added straight to a buffer."""
        if self._model.adapter is not None:
            return 0
        experts = 2 * self._counts.experts_in_a_layer // self._expert_ranks
        return max(experts, self._counts.layer_table) * self._value_bytes
