"""Samples completions with vLLM, from the trainer's own weights."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import torch
from vllm.config import set_current_vllm_config

from spmd_rl.batch import Completion, Request, Sampling
from spmd_rl.generator import constrained, latent_attention
from spmd_rl.generator.building import Fittings, build_engine
from spmd_rl.generator.cache_type import CacheType
from spmd_rl.generator.engine import Engine, EngineParts
from spmd_rl.generator.int8_weights import Int8Weights
from spmd_rl.generator.lora import ServedAdapter
from spmd_rl.generator.pictures import PictureFeed
from spmd_rl.generator.quantized import InputQuantizers, quantize_inputs
from spmd_rl.generator.routes import RouteRecorder
from spmd_rl.generator.sharing import SharedWeights
from spmd_rl.generator.stop_texts import StopTexts
from spmd_rl.generator.streaming import StreamedWeights
from spmd_rl.model.latent_attention import LatentAttention
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.tower import Tower
from spmd_rl.plan.fast_paths import choose_fast_paths
from spmd_rl.plan.footprint import Workload
from spmd_rl.plan.memory import MemoryPlan
from spmd_rl.plan.residents import SLEEP
from spmd_rl.system.distributed import Mesh
from spmd_rl.system.gc import collection_paused

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


class Generator:
    """One engine for each tensor-parallel group. Building it is collective over all ranks, and leaves it awake.

    An algorithm gets it from `models.generating()`, with the policy's latest weights.
    """

    def __init__(
        self,
        model: Pretrained,
        weights: SharedWeights | StreamedWeights,
        mesh: Mesh,
        workload: Workload,
        plan: MemoryPlan,
        stop_ids: Iterable[int],
        cuda_graphs: bool,
        quantizers: InputQuantizers,
        adapter: ServedAdapter | None = None,
        stop_texts: StopTexts | None = None,
        tower: Tower | None = None,
    ) -> None:
        assert workload.engine is not None
        self._weights = weights
        self._adapter = adapter
        self._int8_weights = Int8Weights() if workload.engine.weight_dtype == "int8" else None
        self._may_sleep = SLEEP in plan.savings
        self._is_asleep = False

        additions: list[Callable[[torch.nn.Module], None]] = []  # each changes vLLM's model once it is loaded
        if adapter is not None:
            additions.append(adapter.attach)
        routes = None
        if model.experts:
            routes = RouteRecorder()
            additions.append(routes.attach)
        if quantizers:
            additions.append(functools.partial(quantize_inputs, quantizers=quantizers))
        pictures = None
        if tower is not None:
            pictures = PictureFeed(model, tower, mesh.device)
            additions.append(pictures.attach)
        if isinstance(model.attention, LatentAttention):
            additions.append(latent_attention.install)
        fast_paths = choose_fast_paths(model, mesh.device.type, workload.engine, cuda_graphs, tower is not None)
        cache_type = CacheType(workload.engine.kv_dtype, model, mesh, workload.trial_tokens, self._load_weights)
        fittings = Fittings(weights, additions, fast_paths, cache_type, self._int8_weights)
        self._vllm = build_engine(model, mesh, workload, plan, fittings)

        core = self._vllm.engine_core.engine_core
        self.scheduler = core.scheduler
        self.runner = core.model_executor.driver_worker.model_runner
        if self._int8_weights is not None:
            self._int8_weights.start(self.runner)
        if routes is not None:
            routes.follow(self.scheduler)
        if pictures is not None:
            pictures.follow(self.runner, self.scheduler)
        if stop_texts is not None:
            constrained.install(core.structured_output_manager, stop_texts.tokenizer)
        self._parts = EngineParts(
            vllm=self._vllm,
            routes=routes,
            pictures=pictures,
            stop_ids=list(stop_ids),
            stop_texts=stop_texts,
            longest=workload.longest,
            is_in_lockstep=workload.engine.engines_in_step > 1,
        )
        self.shared_fraction()

    def generate(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[tuple[int, Completion]]:
        """Yield each request's index and completion as it finishes.

        Collective, to its end: over the engine's ranks with the same requests, and over engines that share experts.
        """
        with self.running(sampling) as engine:
            for index, request in enumerate(requests):
                engine.submit(index, request)
            try:
                while engine.has_requests:
                    yield from engine.poll().items()
            except GeneratorExit:
                engine.abandon()
                raise

    @contextlib.contextmanager
    def running(self, sampling: Sampling, step: int = 0, *, is_led: bool = False) -> Iterator[Engine]:
        """Open the engine for requests. Collective over its ranks, and over engines that share experts.

        All its ranks make the same calls, unless it `is_led`. Then only the first does, while the others `follow`.
        """
        engine = Engine(self._parts, sampling, step, is_led)
        with collection_paused():  # the short-lived objects would set off many collections, and each stalls the GPU
            yield engine
            engine.close()

    def sleep(self) -> None:
        """If the plan says so, free the KV cache and any streamed weights. Shared ones are the trainer's, and stay."""
        if self._may_sleep:
            self._vllm.sleep(level=2)
            self._is_asleep = True

    def wake(self) -> None:
        """Collective over all ranks. Call it after every update, since it sends any streamed weights and adapter.

        Streaming is over, and its buffers are free, before the cache takes its room.
        """
        self._allocate("weights")
        self._load_weights(self.runner)
        self._allocate("kv_cache")
        self._is_asleep = False

    def exact_weights(self, is_wanted: bool = True) -> contextlib.AbstractContextManager[None]:
        """Return the context for a validation, in which no pass reads a copy of the weights in int8."""
        if self._int8_weights is None or not is_wanted:
            return contextlib.nullcontext()
        return self._int8_weights.left_aside()

    def shared_fraction(self) -> float:
        """The share of the engine's weight bytes that are the trainer's own. Raises, naming any that is not."""
        return self._weights.shared_fraction(self.module)

    @property
    def module(self) -> torch.nn.Module:
        """vLLM's model."""
        return self.runner.get_model()

    def _load_weights(self, runner: "GPUModelRunner") -> None:
        with set_current_vllm_config(runner.vllm_config):
            self._weights.refresh(runner.get_model(), runner.model_config)
        if self._adapter is not None:
            self._adapter.refresh()
        if self._int8_weights is not None:
            self._int8_weights.refresh()

    def _allocate(self, part: str) -> None:
        if self._is_asleep:
            torch.cuda.empty_cache()  # the engine's allocator is not torch's, and cannot use what that holds
            self._vllm.wake_up([part])
