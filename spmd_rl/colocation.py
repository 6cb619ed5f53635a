"""The trainer and the generator on one device, and the hand-over between them."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from spmd_rl.config import RunConfig
from spmd_rl.errors import RunError
from spmd_rl.generator import Generator
from spmd_rl.loop import Run
from spmd_rl.memory import GIB, Workload, free_bytes, plan_memory
from spmd_rl.pretrained import Pretrained
from spmd_rl.terminal import say
from spmd_rl.trainer import FrozenModel, Trainer


class Colocation:
    """The models of a run. The device is the trainer's, except inside `generating`. Building this is collective."""

    def __init__(
        self,
        model: Pretrained,
        workload: Workload,
        stop_ids: Sequence[int],
        cuda_graphs: bool,
        config: RunConfig,
        run: Run,
    ) -> None:
        mesh, self._clock = run.mesh, run.clock
        free = min(mesh.gather_objects(free_bytes(mesh.device)))  # unequal caches would deadlock a TP group
        self.plan = plan = plan_memory(model, workload, config, mesh.dp, mesh.device.type, free)
        say(f"memory    {free / GIB:.1f} GiB free: {plan.describe()}")
        train = replace(config.train, micro_batch_tokens=plan.micro_batch_tokens, recompute=plan.recompute)

        with self._phase("load", "loading the model", "use more ranks or a larger --parallel.tp"):
            self.reference = None
            if workload.has_reference:
                self.reference = FrozenModel(model, train, mesh, config.seed, plan.offload_reference)
            self.trainer = Trainer(model, train, config.optim, mesh, config.seed, plan.offload_optimizer)
        with self._phase("engine", "starting the generator", self._smaller_cache), self._room_for_cache():
            self.generator = Generator(model, self.trainer.weights(), mesh, workload, plan, stop_ids, cuda_graphs)
            gc.freeze()  # or every later collection, and so every sleep, would walk the libraries' objects
            if plan.sleep:
                self.generator.sleep()

    @contextlib.contextmanager
    def generating(self) -> Iterator[Generator]:
        """Hand the device to the generator. There are no weights to send: it reads the trainer's."""
        with contextlib.ExitStack() as room:
            with self._phase("handover", "waking the generator", self._smaller_cache):
                room.enter_context(self._room_for_cache())
                if self.plan.sleep:
                    torch.cuda.empty_cache()  # the cache's allocator is not torch's, and cannot use what that holds
                    self.generator.wake()
            with self._phase("generate", "generating", self._smaller_cache):
                yield self.generator
            with self._phase("handover", "returning to the trainer", self._smaller_cache):
                if self.plan.sleep:
                    self.generator.sleep()
                room.close()

    def training(self) -> contextlib.AbstractContextManager[None]:
        """Time the trainer's work, and explain a lack of memory in it."""
        plan = self.plan
        remedies = [f"lower --train.micro-batch-tokens from {plan.micro_batch_tokens}"]
        untried = {
            "--train.recompute": not plan.recompute,
            "--memory.sleep": not plan.sleep,
            "--memory.offload-optimizer": not plan.offload_optimizer,
        }
        remedies += [f"pass {flag} True" for flag, is_untried in untried.items() if is_untried]
        return self._phase("train", "training", ", or ".join(remedies))

    @property
    def _smaller_cache(self) -> str:
        return f"lower --memory.kv-cache-gib from {self.plan.kv_cache_bytes / GIB:.3g}"

    def _room_for_cache(self) -> contextlib.AbstractContextManager[None]:
        return self.trainer.grads_released() if self.plan.release_grads else contextlib.nullcontext()

    @contextlib.contextmanager
    def _phase(self, name: str, doing: str, remedy: str) -> Iterator[None]:
        try:
            with self._clock.phase(name):
                yield
        except RuntimeError as error:  # vLLM's allocator and torch's for the CPU have no class of their own for it
            if "out of memory" not in str(error).lower() and "can't allocate memory" not in str(error):
                raise
            raise RunError(f"out of memory while {doing}; {remedy}. ({str(error).splitlines()[0]:.200})") from error
