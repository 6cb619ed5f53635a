"""Builds vLLM's engine: its settings, and a loader that takes the weights from the trainer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedConfig
from vllm import EngineArgs, LLMEngine, ModelRegistry
from vllm.config import ModelConfig
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
from vllm.model_executor.model_loader import _LOAD_FORMAT_TO_MODEL_LOADER, register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from spmd_rl.compat.triton_compiles_ahead import compiling_only
from spmd_rl.compat.vllm import (
    keeps_process_groups,
    lone_engine,
    more_graphs,
    narrow_routers,
    quick_start,
    runner_kernels,
    sleep_beside_others,
    sleep_drops_copies,
    whole_block_copies,
)
from spmd_rl.compat.vllm.engine_groups import rank_within_group
from spmd_rl.errors import RunError
from spmd_rl.generator import (
    attention,
    decode_pass,
    delta_net,
    fused_heads,
    latent_attention,
    offset_norms,
    one_pass_sampler,
    strides,
)
from spmd_rl.generator.cache_type import CacheType
from spmd_rl.generator.int8_weights import Int8Weights
from spmd_rl.generator.lean_decode import LeanScheduler, hash_each_prompt_once
from spmd_rl.generator.served_class import served_class
from spmd_rl.generator.sharing import SharedWeights
from spmd_rl.generator.streaming import StreamedWeights
from spmd_rl.model.architecture import KV_BLOCK_TOKENS
from spmd_rl.model.latent_attention import LatentAttention
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.fast_paths import FastPath, FastPaths
from spmd_rl.plan.footprint import Workload
from spmd_rl.plan.memory import MemoryPlan
from spmd_rl.plan.residents import SLEEP
from spmd_rl.plan.windows import cached_windows
from spmd_rl.system.distributed import Mesh
from spmd_rl.system.mirror import MirroredMesh

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

_LOAD_FORMAT = "spmd_rl"

type ModelChange = Callable[[torch.nn.Module], None]  # gets vLLM's model with its weights, before any graph is captured


@dataclass(frozen=True)
class Fittings:
    """What goes into an engine as it is built."""

    weights: SharedWeights | StreamedWeights
    additions: list[ModelChange]
    fast_paths: FastPaths
    cache_type: CacheType
    int8_weights: Int8Weights | None


def build_engine(model: Pretrained, mesh: Mesh, workload: Workload, plan: MemoryPlan, fittings: Fittings) -> LLMEngine:
    """Collective over all ranks. Build an engine with all of its `fittings`."""
    fast_paths = fittings.fast_paths
    if isinstance(mesh, MirroredMesh):
        mesh.parting.enter_context(lone_engine.applied(mesh.ledger, mesh.device.type == "cuda"))
    mesh.parting.callback(_forget_engine)
    layout = workload.engine
    assert layout is not None
    is_gpu = mesh.device.type == "cuda"
    # vLLM refuses to capture a graph for more sequences than the cache has room for.
    _, sequence_bytes = layout.cache_bytes(model, mesh.device.type)
    concurrent = max(min(workload.concurrent, plan.kv_cache_bytes // sequence_bytes - 1), 1)

    # Given the class itself, vLLM does not start a second Python just to inspect it.
    ModelRegistry.register_model(model.architecture, served_class(model))
    install_paths = functools.partial(_install_model_paths, model, fast_paths, fittings.int8_weights, concurrent)
    _register_loader(fittings.weights, [*fittings.additions, install_paths])
    if SLEEP in plan.savings:
        sleep_beside_others.apply()
    if is_gpu and model.experts:
        narrow_routers.apply()
    if model.mixer is not None:
        whole_block_copies.apply()

    with rank_within_group(layout.tp * layout.engines_in_step):
        arguments = _engine_arguments(model, mesh, workload, plan, concurrent, fast_paths)
        settings = EngineArgs(**arguments).create_engine_config()
    prepare_capture = functools.partial(_prepare_capture, model, fast_paths, concurrent)
    with quick_start.applied(fittings.cache_type.settle, prepare_capture):
        engine = LLMEngine.from_vllm_config(settings, disable_log_stats=True)
    keeps_process_groups.apply(engine)
    core = engine.engine_core.engine_core
    if core.request_block_hasher is not None:
        core.request_block_hasher = hash_each_prompt_once(core.request_block_hasher)
    if fittings.int8_weights is not None:
        sleep_drops_copies.apply(core.model_executor.driver_worker.worker, fittings.int8_weights.tensors())
    if is_gpu:
        mesh.parting.callback(core.model_executor.shutdown)  # for its graphs and its cache
    _install_runner_paths(core, model, fast_paths, plan, mesh)
    return engine


def _install_model_paths(
    model: Pretrained,
    fast_paths: FastPaths,
    int8_weights: Int8Weights | None,
    concurrent: int,
    vllm_model: torch.nn.Module,
) -> None:
    """Install the fast paths that change the model's layers, and so precede the capture of graphs."""
    if FastPath.GENERATOR_NORMS in fast_paths:
        offset_norms.install(vllm_model)
    if FastPath.GENERATOR_HEADS in fast_paths:
        fused_heads.install(vllm_model, model)
    if FastPath.DELTA_STEP in fast_paths:
        delta_net.install(vllm_model, model)
    if FastPath.DECODE_PASS in fast_paths:
        decode_pass.install(vllm_model, model, concurrent, int8_weights)


def _prepare_capture(model: Pretrained, fast_paths: FastPaths, concurrent: int, runner: GPUModelRunner) -> None:
    """Add the graphs for prompts, and have the kernels of all graphs and of the first pass compile side by side."""
    prompt_sizes = _prompt_graph_sizes(concurrent, runner.max_num_tokens)
    if FastPath.PROMPT_GRAPHS in fast_paths:
        more_graphs.add_prompt_graphs(runner, prompt_sizes)
    if runner.device.type == "cuda":
        with compiling_only(package=""):
            one_pass_sampler.launch_on_blanks(runner.sampler, runner.vocab_size, runner.device)
            runner_kernels.launch_on_blanks(runner)
    if FastPath.DECODE_PASS in fast_paths and not model.experts:  # these passes compute nonsense, which routers read
        with compiling_only():
            if prompt_sizes:
                runner._dummy_run(prompt_sizes[0], skip_eplb=True)
            for size in reversed(_graph_sizes(concurrent)):  # the order of the captures
                runner._dummy_run(size, uniform_decode=True, skip_eplb=True)


def _install_runner_paths(
    core: EngineCore, model: Pretrained, fast_paths: FastPaths, plan: MemoryPlan, mesh: Mesh
) -> None:
    """Install the fast paths that change the runner of a finished engine."""
    runner = core.model_executor.driver_worker.model_runner
    if FastPath.DECODE_GRAPHS in fast_paths:
        if not runner.cudagraph_manager.graphs:
            raise RunError("vLLM captured no CUDA graph of a decode step; pass --rollout.no-cuda-graphs")
        core.scheduler.admit_in_batches()
    if FastPath.PAGED_ATTENTION in fast_paths:
        core.scheduler.order_by_prompt()
    if FastPath.ONE_PASS_SAMPLER in fast_paths:
        one_pass_sampler.install(runner.sampler)
    if FastPath.STRIDES in fast_paths:
        repeat_pass = strides.replaying(runner.cudagraph_manager)
        strides.apply(core.scheduler, runner, repeat_pass, model, plan.kv_cache_bytes)
        mesh.parting.callback(strides.remove, runner)


def _engine_arguments(
    model: Pretrained, mesh: Mesh, workload: Workload, plan: MemoryPlan, concurrent: int, fast_paths: FastPaths
) -> dict[str, object]:
    layout = workload.engine
    assert layout is not None
    is_gpu = mesh.device.type == "cuda"
    has_graphs = FastPath.DECODE_GRAPHS in fast_paths
    arguments: dict[str, object] = {
        "model": str(model.folder),
        "hf_overrides": functools.partial(_text_config, _config_changes(model)),
        "load_format": _LOAD_FORMAT,
        "dtype": model.dtype,
        "skip_tokenizer_init": True,
        "generation_config": "vllm",  # not the checkpoint's, whose sampling defaults the trainer would not know
        "logprobs_mode": "processed_logprobs",
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": layout.tp,
        "data_parallel_size": layout.engines_in_step,
        "enable_expert_parallel": layout.ep > 1,
        "distributed_timeout_seconds": int(mesh.parallel.timeout),
        "cpu_distributed_timeout_seconds": int(mesh.parallel.timeout),
        "max_model_len": workload.longest,
        "max_num_seqs": concurrent,
        "max_num_batched_tokens": workload.pass_tokens(mesh.device.type),
        "scheduler_cls": LeanScheduler,
        "block_size": KV_BLOCK_TOKENS,
        "enable_prefix_caching": model.caches_prompts,  # a group's prompt is computed and stored once
        "kv_cache_memory_bytes": plan.kv_cache_bytes,
        "kv_cache_dtype": "fp8" if layout.kv_dtype == "fp8" else "auto",  # `CacheType` sees to int8
        "gpu_memory_utilization": 0.01,  # only checked against free memory, since the cache's size is given
        "enable_sleep_mode": SLEEP in plan.savings,
        "enforce_eager": not has_graphs,
        "disable_log_stats": True,
        "additional_config": {"gdn_prefill_backend": "triton"},  # a delta net's other kernels need nvcc
        # The warm-up compiles the kernels of every feature of sampling, of which a run uses few.
        "kernel_config": {"enable_jit_warmup": False, "enable_flashinfer_autotune": False},
    }
    if mesh.is_mirrored:  # that kernel would wait for the other ranks
        arguments["disable_custom_all_reduce"] = True
    if cached_windows(model, workload.longest).window_share:
        arguments["prefix_cache_retention_interval"] = None  # or a next turn would find only the last one's prompt
    elif model.allows_windows:  # all layers have one table of blocks, and keep them all
        arguments["disable_hybrid_kv_cache_manager"] = True
    if model.experts and is_gpu:
        arguments["moe_backend"] = "triton"  # the others rearrange the weights
        arguments["all2all_backend"] = "allgather_reducescatter"  # a GB200 would get FlashInfer's, which needs nvcc
    if FastPath.DELTA_STEP in fast_paths:
        arguments |= delta_net.engine_arguments()
    if FastPath.PAGED_ATTENTION in fast_paths:
        arguments["attention_backend"] = attention.Backend.get_name()
    elif is_gpu and isinstance(model.attention, LatentAttention):
        arguments |= latent_attention.gpu_arguments()
    elif is_gpu:  # vLLM's own choice is often FlashInfer, which needs nvcc
        arguments["attention_backend"] = "TRITON_ATTN"
    if has_graphs:  # of complete decode steps over vLLM's own fused kernels, which needs no compilation
        arguments["compilation_config"] = {
            "mode": 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "decode_cudagraph_capture_request_sizes": _graph_sizes(concurrent),
        }
    return arguments


def _config_changes(model: Pretrained) -> dict[str, object]:
    """Say what vLLM needs changed in the model's configuration."""
    # vLLM takes this field as the whole context, but Qwen's recipe for YaRN leaves it at the length without YaRN.
    positions = max(model.config.max_position_embeddings, model.context_length)
    return {
        "architectures": [model.architecture],
        "max_position_embeddings": positions,
        "head_dtype": "float32",  # the logits are the product's own sums, as in the trainer
        **model.vllm_config,
    }


def _text_config(changes: dict[str, object], complete: PreTrainedConfig) -> PreTrainedConfig:
    config = complete.get_text_config()
    config.update(changes)
    vars(config).pop("quantization_config", None)  # the weights were unpacked as they were read
    return config


def _register_loader(weights: SharedWeights | StreamedWeights, changes: list[ModelChange]) -> None:
    """Register a loader that reads no file. It attaches the `weights`, and then makes the `changes` in their order."""

    @register_model_loader(_LOAD_FORMAT)
    class Loader(BaseModelLoader):
        def download_model(self, model_config: ModelConfig) -> None:
            pass

        def create_model(self, *args: object, **kwargs: object) -> torch.nn.Module:
            with weights.building():
                return super().create_model(*args, **kwargs)

        def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
            weights.attach(model)
            for change in changes:
                change(model)


def _forget_engine() -> None:
    _LOAD_FORMAT_TO_MODEL_LOADER.pop(_LOAD_FORMAT, None)  # it holds the weights
    destroy_model_parallel()
    destroy_distributed_environment()


def _graph_sizes(largest: int) -> list[int]:
    """Return the batch sizes to capture. Padding to the next costs little, since decoding is bound by memory."""
    sizes = [1, 2, 4, 8, 16, 32, 64, *range(128, 256, 32), *range(256, largest, 64)]
    return [size for size in sizes if size < largest] + [largest]


def _prompt_graph_sizes(concurrent: int, most_tokens: int) -> list[int]:
    """Return the numbers of tokens to capture with prompts. For a longer pass, the host is as quick as the GPU."""
    step = 256
    first = (concurrent // step + 1) * step
    return [size for size in range(first, first + 8 * step, step) if size <= most_tokens]
