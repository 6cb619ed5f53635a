"""The memory plan: what one rank keeps where, worked out from the model's shape before anything is loaded."""

import os
from dataclasses import asdict, dataclass, replace

import psutil
import torch

from spmd_rl.config import MemoryConfig, RunConfig
from spmd_rl.errors import UsageError
from spmd_rl.parallelism import EngineLayout, evenly_staged, expert_tp, has_sequence_parallelism, stage_layers
from spmd_rl.pretrained import Pretrained

GIB = 2**30
KV_BLOCK_TOKENS = 16
PREFILL_TOKENS = {"cuda": 8192, "cpu": 2048}  # in one step of the engine

_MOST_SEQUENCES = 1024  # sampled at one time
_MOST_TOKENS = {"cuda": 16384, "cpu": 2048}  # a larger micro-batch is no faster
_COMFORTABLE_TOKENS = 8192  # on a GPU, a smaller one begins to wait for the host
_FEWEST_TOKENS = 2048  # below this, recomputing is faster than cutting finer
_MICRO_BATCHES_PER_STAGE = 4
_LIBRARY_BYTES = 2 * GIB  # CUDA graphs, communicators, workspaces
_FRAGMENTATION = 1.15
_EXPERT_IMBALANCE = 2  # under EP, the tokens that the busiest rank gets, over its share


@dataclass(frozen=True)
class Workload:
    """One engine's share of a step at its largest, or with no engine, the whole step."""

    prompts: int
    samples: int
    prompt_tokens: int
    new_tokens: int
    has_reference: bool
    engine: EngineLayout | None = EngineLayout()
    teacher: Pretrained | None = None
    offload_teacher: bool = False

    @property
    def longest(self) -> int:
        return self.prompt_tokens + self.new_tokens

    @property
    def tokens(self) -> int:
        return self.prompts * self.prompt_tokens + self.samples * self.new_tokens

    @property
    def concurrent(self) -> int:
        return min(self.samples, _MOST_SEQUENCES)


@dataclass(frozen=True)
class MemoryPlan:
    kv_cache_bytes: int
    micro_batch_tokens: int
    recompute: bool
    sleep: bool
    release_grads: bool
    offload_optimizer: bool
    offload_reference: bool
    offload_teacher: bool = False

    @property
    def smaller_cache(self) -> str:
        """The remedy when the generator runs out of memory."""
        return f"lower --memory.kv-cache-gib from {self.kv_cache_bytes / GIB:.3g}"

    def describe(self) -> str:
        measures = {
            "activations recomputed": self.recompute,
            "generator asleep while training": self.sleep,
            "gradients released while generating": self.release_grads,
            "optimizer offloaded": self.offload_optimizer,
            "reference offloaded": self.offload_reference,
            "teacher offloaded": self.offload_teacher,
        }
        taken = ", ".join(name for name, is_on in measures.items() if is_on) or "everything stays in place"
        cache = f"KV cache {self.kv_cache_bytes / GIB:.3g} GiB, " if self.kv_cache_bytes else ""
        return f"{cache}micro-batch {self.micro_batch_tokens} tokens, {taken}"


class Footprint:
    """Estimated bytes on the fullest rank."""

    def __init__(self, model: Pretrained, workload: Workload, config: RunConfig, ranks: int, device: str) -> None:
        shape, parallel, item = model.config, config.parallel, model.dtype.itemsize
        hidden, tp, pp = shape.hidden_size, parallel.tp, parallel.pp
        # Widths before any split.
        queries, keys = shape.num_attention_heads * model.head_dim, shape.num_key_value_heads * model.head_dim
        embedding, expert = model.padded_vocab_size * hidden, 3 * hidden * model.mlp_width
        dense = hidden * (2 * queries + 2 * keys) + (0 if model.experts else expert)
        unsplit, tables = hidden * (2 + model.experts), 1 if shape.tie_word_embeddings else 2

        layers = max(sum(stage_layers(model, parallel)[rank::pp]) for rank in range(pp))
        common = layers * (dense // tp + unsplit) + (tables if pp == 1 else 1) * embedding // tp
        expert_ranks = parallel.ep * expert_tp(parallel)
        experts = layers * model.experts * expert // expert_ranks
        self.parameters = common + experts
        self.weights = self.parameters * item
        self.grads = self.parameters * 4
        # Two moments, and masters under bf16, split among the ranks that hold the same parameters.
        self.optimizer = (common * tp + experts * expert_ranks) * (8 if item == 4 else 12) * pp // ranks
        self.update = self.weights + self.grads + self.optimizer
        self.reference = self.weights if workload.has_reference else 0

        engine, everything = workload.engine, shape.num_hidden_layers
        self.engine = _LIBRARY_BYTES if device == "cuda" else 0
        self.kv_per_token = self.streamed = self.streaming = 0
        if engine is not None:
            self.kv_per_token = 2 * everything * keys // engine.tp * item
            self.engine += workload.concurrent * model.padded_vocab_size * 12  # the sampler's fp32 copies of the logits
        if engine is not None and not engine.shared:
            self.streamed = (everything * (dense + model.experts * expert) + tables * embedding) * item // engine.tp
            self.streaming = 3 * max(embedding, max(model.experts, 1) * expert) * item

        # A layer keeps its two norms' inputs and outputs, QKV before and after RoPE, and the MLP's three products.
        mlp = 3 * model.mlp_width // tp
        if model.experts:  # for each expert that a token goes to, and a copy of the token
            copies = shape.num_experts_per_tok * (_EXPERT_IMBALANCE if parallel.ep > 1 else 1)
            mlp = copies * (mlp + hidden * expert_tp(parallel) // tp)
        stream = hidden // (tp if has_sequence_parallelism(model, parallel) else 1)
        layer = (4 * stream + (3 * queries + 4 * keys) // tp + mlp) * item
        # One layer at a time repeats a shared prompt's keys and values, and their gradients, for each sample.
        group = config.train.share_prompts * workload.samples // workload.prompts
        repeats = group * (2 * queries + 4 * keys) // tp * item
        held = layers * pp * (1 + 1 / parallel.vpp if parallel.vpp > 1 else 1)  # a pipeline has several under way
        per_token = {False: (held + 2) * layer + repeats, True: held * stream * item + 3 * layer + repeats}
        self._per_token = {recompute: size / parallel.cp for recompute, size in per_token.items()}
        # The head's logits and their gradient, unfused on a CPU; later, a dense gradient and its sum.
        logits = (
            config.train.logprob_chunk_tokens * model.padded_vocab_size // tp * (2 * item if device == "cuda" else 32)
        )
        self._head = max(logits, 3 * embedding // tp * item, 2 * experts // layers * item)

    def training(self, tokens: int, recompute: bool) -> float:
        """What a micro-batch needs while it runs."""
        return (self._head + tokens * self._per_token[recompute]) * _FRAGMENTATION

    def tokens_within(self, room: float, recompute: bool) -> int:
        return int((room / _FRAGMENTATION - self._head) / self._per_token[recompute])


def free_bytes(device: torch.device) -> int:
    """The memory that this rank can count on."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def plan_memory(
    model: Pretrained, workload: Workload, config: RunConfig, ranks: int, device: str, free: int
) -> MemoryPlan:
    """Take the cheapest measures that make the run fit into `free` bytes. Options that are set stand as they are."""
    size, on_gpu = Footprint(model, workload, config, ranks, device), device == "cuda"
    given, teacher = MemoryConfig(**asdict(config.memory)), None
    if workload.teacher is not None:
        evenly = replace(config, parallel=evenly_staged(config.parallel))
        teacher = Footprint(workload.teacher, workload, evenly, ranks, device)
    _check_fit(model, size, teacher, free)
    least_kv, wanted_kv = _cache_bounds(size, workload, given)
    # An offloaded teacher takes its turn in the room that training needs anyway.
    visiting = teacher.weights if teacher and workload.offload_teacher else 0
    staying = teacher.weights - visiting if teacher else 0

    def working(tokens: int, recompute: bool) -> float:
        return max(size.training(tokens, recompute), visiting + teacher.training(tokens, True) if teacher else 0)

    tokens = config.train.micro_batch_tokens
    fewest = max(workload.longest, tokens or _FEWEST_TOKENS)
    comfortable = working(max(workload.longest, tokens or _COMFORTABLE_TOKENS), bool(config.train.recompute))

    def is_cramped(room: float) -> bool:
        to_train = working(fewest, config.train.recompute is not False)
        return on_gpu and (room < to_train or room + size.grads - size.streamed < max(least_kv, wanted_kv / 4))

    room = free - size.update - size.reference - size.engine - staying
    offload_reference = workload.has_reference and _or(given.offload_reference, is_cramped(room))
    offload_optimizer = _or(given.offload_optimizer, is_cramped(room + size.reference * offload_reference))
    sleep = on_gpu and wanted_kv > 0 and _or(given.sleep, size.streamed > 0 or room < wanted_kv + comfortable)
    room += size.reference * offload_reference + size.optimizer * offload_optimizer - size.streamed * (not sleep)
    release_grads = _or(given.release_grads, sleep and room - size.streamed < max(wanted_kv, size.streaming))

    kv_room = room - size.streamed + size.grads * release_grads if sleep else max(room - comfortable, room / 2)
    kv_cache = max(least_kv, min(wanted_kv, int(kv_room)))
    room -= 0 if sleep else kv_cache
    recompute = _or(config.train.recompute, room < size.training(fewest, False))
    most = min(size.tokens_within(room, recompute), _most_tokens(workload, config, ranks, device))
    most = min(most, teacher.tokens_within(room - visiting, True)) if teacher else most
    tokens = tokens or max(workload.longest, most // 256 * 256)
    if sleep:
        _check_allocator()
    offloads = offload_optimizer, offload_reference, visiting > 0
    return MemoryPlan(kv_cache, tokens, recompute, sleep, release_grads, *offloads)


def plan_engine(
    model: Pretrained, workload: Workload, config: RunConfig, ranks: int, device: str, free: int
) -> MemoryPlan:
    """The plan for a generator with no trainer beside it."""
    size = Footprint(model, workload, config, ranks, device)
    least_kv, wanted_kv = _cache_bounds(size, workload, MemoryConfig(**asdict(config.memory)))
    if (need := size.streamed + size.streaming + size.engine) + least_kv > free:
        raise UsageError(
            f"{model.options.name} needs {(need + least_kv) / GIB:.1f} GiB on each rank to generate, "
            f"but {free / GIB:.1f} GiB are free; use a larger --parallel.tp"
        )
    return MemoryPlan(max(least_kv, min(wanted_kv, int((free - need) / _FRAGMENTATION))), 0, *[False] * 5)


def _check_fit(model: Pretrained, size: Footprint, teacher: Footprint | None, free: int) -> None:
    def refuse(need: int, what: str, remedy: str = "more ranks, or a larger --parallel.tp, .pp or .ep") -> None:
        if need > free:
            raise UsageError(
                f"{model.options.name} needs {need / GIB:.1f} GiB on each rank for {what}, "
                f"but {free / GIB:.1f} GiB are free; use {remedy}"
            )

    refuse(size.update, "its weights, gradients and optimizer")
    refuse(
        size.weights + size.grads + (teacher.weights if teacher else 0), "its weights, its gradients and the teacher"
    )
    refuse(
        size.weights + size.streamed + size.streaming,
        "the trainer's weights and the streamed copy",
        "a larger --rollout.tp, or a layout that shares the weights",
    )


def _cache_bounds(size: Footprint, workload: Workload, given: MemoryConfig) -> tuple[int, int]:
    """The bytes of KV cache that will just do, and those that are of use."""
    # A sample may waste part of a block, and repeats its prompt's last one. The engine keeps one block back.
    slack = 2 * KV_BLOCK_TOKENS
    least = (workload.longest + 2 * slack) * size.kv_per_token
    if given.kv_cache_gib is None:
        everything = (workload.tokens + (workload.samples + 1) * slack) * size.kv_per_token
        return least, max(least, everything * workload.concurrent // workload.samples)
    if (chosen := int(given.kv_cache_gib * GIB)) < least:
        raise UsageError(
            f"--memory.kv-cache-gib {given.kv_cache_gib} cannot hold one sequence of {workload.longest} tokens, "
            f"which takes {least / GIB:.3g} GiB"
        )
    return chosen, chosen


def _most_tokens(workload: Workload, config: RunConfig, ranks: int, device: str) -> int:
    parallel = config.parallel
    most = _MOST_TOKENS[device] * parallel.cp
    if parallel.pp == 1:
        return most
    # A pipeline idles unless it has several micro-batches for each stage.
    whole = workload.tokens * (ranks // workload.engine.tp if workload.engine else 1)
    share = whole // (ranks // (parallel.tp * parallel.cp * parallel.pp))
    return min(most, max(share // (_MICRO_BATCHES_PER_STAGE * parallel.pp), _FEWEST_TOKENS))


def _or(option: bool | None, planned: bool) -> bool:
    return planned if option is None else option


def _check_allocator() -> None:
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        if "expandable_segments:True" in os.environ.get(name, "").replace(" ", ""):
            raise UsageError(
                f"{name} has expandable_segments:True, which the KV cache's sleep cannot work with; "
                "take that out, or pass --memory.sleep False"
            )
