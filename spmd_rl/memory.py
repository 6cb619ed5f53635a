"""The memory plan: what one rank keeps where, worked out from the model's shape before anything is loaded."""

import os
from dataclasses import dataclass

import psutil
import torch

from spmd_rl.config import RunConfig
from spmd_rl.errors import UsageError
from spmd_rl.pretrained import Pretrained

GIB = 2**30
KV_BLOCK_TOKENS = 16
PREFILL_TOKENS = {"cuda": 8192, "cpu": 2048}  # in one step of the engine

_MOST_SEQUENCES = 1024  # sampled at one time
_MOST_TOKENS = {"cuda": 16384, "cpu": 2048}  # a larger micro-batch is no faster
_COMFORTABLE_TOKENS = 8192  # on a GPU, a smaller one begins to wait for the host
_FEWEST_TOKENS = 2048  # below this, recomputing is faster than cutting finer
_LIBRARY_BYTES = 2 * GIB  # CUDA graphs, communicators, workspaces
_FRAGMENTATION = 1.15


@dataclass(frozen=True)
class Workload:
    """One data-parallel rank's share of a step, at its largest."""

    prompts: int
    samples: int
    prompt_tokens: int
    new_tokens: int
    has_reference: bool

    @property
    def longest(self) -> int:
        return self.prompt_tokens + self.new_tokens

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

    def describe(self) -> str:
        measures = {
            "activations recomputed": self.recompute,
            "KV cache asleep while training": self.sleep,
            "gradients released while generating": self.release_grads,
            "optimizer offloaded": self.offload_optimizer,
            "reference offloaded": self.offload_reference,
        }
        taken = ", ".join(name for name, is_on in measures.items() if is_on) or "everything stays in place"
        return f"KV cache {self.kv_cache_bytes / GIB:.3g} GiB, micro-batch {self.micro_batch_tokens} tokens, {taken}"


class Footprint:
    """Estimated bytes on one rank."""

    def __init__(self, model: Pretrained, workload: Workload, config: RunConfig, dp: int, device: str) -> None:
        shape, tp, item = model.config, config.parallel.tp, model.dtype.itemsize
        hidden, layers = shape.hidden_size, shape.num_hidden_layers
        # Widths of this rank's shards.
        queries = shape.num_attention_heads * model.head_dim // tp
        keys = shape.num_key_value_heads * model.head_dim // tp
        mlp, vocab = shape.intermediate_size // tp, model.padded_vocab_size // tp

        embeddings = (1 if shape.tie_word_embeddings else 2) * vocab * hidden
        self.parameters = layers * hidden * (2 * queries + 2 * keys + 3 * mlp + 2) + embeddings
        self.weights = self.parameters * item
        self.grads = self.parameters * 4
        self.optimizer = self.parameters * (8 if item == 4 else 12) // dp  # two moments, and masters under bf16
        self.reference = self.weights if workload.has_reference else 0
        self.kv_per_token = 2 * layers * keys * item
        # The sampler holds about three fp32 copies of the logits.
        self.engine = (_LIBRARY_BYTES if device == "cuda" else 0) + workload.concurrent * vocab * tp * 12

        # A layer keeps its two norms' inputs and outputs, QKV before and after RoPE, and the MLP's three products.
        layer = (4 * hidden + 3 * queries + 4 * keys + 3 * mlp) * item
        # One layer at a time repeats a shared prompt's keys and values, and their gradients, for each sample.
        repeats = config.train.share_prompts * workload.samples // workload.prompts * (2 * queries + 4 * keys) * item
        self._per_token = {False: (layers + 2) * layer + repeats, True: layers * hidden * item + 3 * layer + repeats}
        # The head's logits and their gradient, unfused on a CPU; later, the embedding's dense gradient and its sum.
        logits = config.train.logprob_chunk_tokens * vocab * (2 * item if device == "cuda" else 32)
        self._head = max(logits, 3 * vocab * hidden * item)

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
    model: Pretrained, workload: Workload, config: RunConfig, dp: int, device: str, free: int
) -> MemoryPlan:
    """Take the cheapest measures that make the run fit into `free` bytes. Options that are set stand as they are."""
    size, given, on_gpu = Footprint(model, workload, config, dp, device), config.memory, device == "cuda"
    if (update := size.weights + size.grads + size.optimizer) > free:
        raise UsageError(
            f"{model.options.name} needs {update / GIB:.1f} GiB on each rank for its weights, gradients and optimizer, "
            f"but {free / GIB:.1f} GiB are free; use more ranks, or a larger --parallel.tp"
        )
    # A sample may waste part of a block, and repeats its prompt's last one. The engine keeps one block back.
    slack = 2 * KV_BLOCK_TOKENS
    least_kv = (workload.longest + 2 * slack) * size.kv_per_token
    all_tokens = workload.prompts * workload.prompt_tokens + workload.samples * (workload.new_tokens + slack)
    wanted_kv = max(least_kv, (all_tokens + slack) * size.kv_per_token * workload.concurrent // workload.samples)
    if given.kv_cache_gib is not None:
        if (wanted_kv := int(given.kv_cache_gib * GIB)) < least_kv:
            raise UsageError(
                f"--memory.kv-cache-gib {given.kv_cache_gib} cannot hold one sequence of {workload.longest} tokens, "
                f"which takes {least_kv / GIB:.3g} GiB"
            )
        least_kv = wanted_kv
    tokens = config.train.micro_batch_tokens
    fewest = max(workload.longest, tokens or _FEWEST_TOKENS)
    comfortable = size.training(max(workload.longest, tokens or _COMFORTABLE_TOKENS), bool(config.train.recompute))

    def is_cramped(room: float) -> bool:
        to_train = size.training(fewest, config.train.recompute is not False)
        return on_gpu and (room < to_train or room + size.grads < max(least_kv, wanted_kv / 4))

    room = free - update - size.reference - size.engine
    offload_reference = workload.has_reference and _or(given.offload_reference, is_cramped(room))
    offload_optimizer = _or(given.offload_optimizer, is_cramped(room + size.reference * offload_reference))
    sleep = on_gpu and _or(given.sleep, room < wanted_kv + comfortable)
    room += size.reference * offload_reference + size.optimizer * offload_optimizer
    release_grads = _or(given.release_grads, sleep and room < wanted_kv)

    kv_room = room + size.grads * release_grads if sleep else max(room - comfortable, room / 2)
    kv_cache = max(least_kv, min(wanted_kv, int(kv_room)))
    room -= 0 if sleep else kv_cache
    recompute = _or(config.train.recompute, room < size.training(fewest, False))
    tokens = tokens or max(
        workload.longest, min(size.tokens_within(room, recompute) // 256 * 256, _MOST_TOKENS[device])
    )
    if sleep:
        _check_allocator()
    return MemoryPlan(kv_cache, tokens, recompute, sleep, release_grads, offload_optimizer, offload_reference)


def _or(option: bool | None, planned: bool) -> bool:
    return planned if option is None else option


def _check_allocator() -> None:
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        if "expandable_segments:True" in os.environ.get(name, "").replace(" ", ""):
            raise UsageError(
                f"{name} has expandable_segments:True, which the KV cache's sleep cannot work with; "
                "take that out, or pass --memory.sleep False"
            )
