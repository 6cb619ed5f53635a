"""The memory plan: what one rank keeps where, worked out from the model's shape before anything is loaded."""

import os
from dataclasses import asdict, dataclass, replace

import psutil
import torch

from spmd_rl.config import MemoryConfig, RunConfig
from spmd_rl.errors import UsageError
from spmd_rl.footprint import FRAGMENTATION, GIB, Footprint, Workload
from spmd_rl.parallelism import evenly_staged
from spmd_rl.pretrained import Pretrained

PREFILL_TOKENS = {"cuda": 8192, "cpu": 2048}  # in one step of the engine
_MOST_TOKENS = {"cuda": 16384, "cpu": 2048}  # a larger micro-batch is no faster
_COMFORTABLE_TOKENS = 8192  # on a GPU, a smaller one begins to wait for the host
_FEWEST_TOKENS = 2048  # below this, recomputing is faster than cutting finer
_MICRO_BATCHES_PER_STAGE = 4
_ENOUGH_SEQUENCES = 32  # few samples reach a long limit, so a cache for this many that do is worth no offloading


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
    least_kv, wanted_kv = _cache_bounds(model, size, workload, given)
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
        to_generate = max(least_kv, min(wanted_kv / 4, _ENOUGH_SEQUENCES * least_kv))
        return on_gpu and (room < to_train or room + size.grads - size.streamed < to_generate)

    room = free - size.update - size.reference - size.engine - staying
    offload_reference = workload.has_reference and _or(given.offload_reference, is_cramped(room))
    offload_optimizer = _or(given.offload_optimizer, is_cramped(room + size.reference * offload_reference))
    sleep = on_gpu and wanted_kv > 0 and _or(given.sleep, size.streamed > 0 or room < wanted_kv + comfortable)
    room += size.reference * offload_reference + size.optimizer * offload_optimizer - size.streamed * (not sleep)
    awake = room - size.streamed  # for the cache of a generator that sleeps
    release_grads = _or(given.release_grads, sleep and (_with_margin(awake) < wanted_kv or awake < size.streaming))

    kv_room = _with_margin(awake + size.grads * release_grads) if sleep else max(room - comfortable, room / 2)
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
    least_kv, wanted_kv = _cache_bounds(model, size, workload, MemoryConfig(**asdict(config.memory)))
    if (need := size.streamed + size.streaming + size.engine) + least_kv > free:
        raise UsageError(
            f"{model.options.name} needs {(need + least_kv) / GIB:.1f} GiB on each rank to generate, "
            f"but {free / GIB:.1f} GiB are free; use a larger --parallel.tp"
        )
    return MemoryPlan(max(least_kv, min(wanted_kv, int((free - need) / FRAGMENTATION))), 0, *[False] * 5)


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


def _cache_bounds(model: Pretrained, size: Footprint, workload: Workload, given: MemoryConfig) -> tuple[int, int]:
    """The bytes of KV cache that will just do, and those that are of use. The engine keeps one block back."""
    least = workload.longest * size.kv_per_token + 2 * size.kv_per_sequence
    if given.kv_cache_gib is None:
        tokens = workload.samples * workload.longest if model.mamba else workload.tokens  # its prompts are not shared
        everything = tokens * size.kv_per_token + (workload.samples + 1) * size.kv_per_sequence
        return least, max(least, everything * workload.concurrent // workload.samples)
    if (chosen := int(given.kv_cache_gib * GIB)) < least:
        raise UsageError(
            f"--memory.kv-cache-gib {given.kv_cache_gib} cannot hold one sequence of {workload.longest} tokens, "
            f"which takes {least / GIB:.3g} GiB"
        )
    return chosen, chosen


def _with_margin(room: float) -> float:
    """A cache must not fill its room: training leaves behind kernels, workspaces and partly used blocks."""
    return room - max(room / 10, 2 * GIB)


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
