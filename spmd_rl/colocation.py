"""The trainer and the generator on one device, and the hand-over between them."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from dataclasses import replace

from spmd_rl.errors import RunError
from spmd_rl.generator import Generator, SharedWeights, StreamedWeights
from spmd_rl.memory import GIB, Workload, plan_memory
from spmd_rl.pretrained import Pretrained
from spmd_rl.run import Run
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
        run: Run,
    ) -> None:
        config, mesh, layout, self._clock = run.config, run.mesh, workload.engine, run.clock
        self.plan = plan = plan_memory(model, workload, config, mesh.size, mesh.device.type, run.free_bytes)
        say(f"memory    {run.free_bytes / GIB:.1f} GiB free: {plan.describe()}")
        say(f"weights   {layout.describe()}")
        train = replace(config.train, micro_batch_tokens=plan.micro_batch_tokens, recompute=plan.recompute)

        with self._phase("load", "loading the model", "use more ranks, or a larger --parallel.tp, .pp or .ep"):
            self.reference = None
            if workload.has_reference:
                self.reference = FrozenModel(model, train, mesh, config.seed, plan.offload_reference)
            saved = run.resumed.state if run.resumed else None
            self.trainer = Trainer(model, train, config.optim, mesh, config.seed, plan.offload_optimizer, saved)
        weights = SharedWeights(self.trainer.weights()) if layout.shared else StreamedWeights(self.trainer.hf_tensors)
        with self._phase("engine", "starting the generator", self._smaller_cache), self._room_for_cache():
            self.generator = Generator(model, weights, mesh, workload, plan, stop_ids, cuda_graphs)
            gc.freeze()  # or every later collection, and so every sleep, would walk the libraries' objects
            self.generator.sleep()

    @contextlib.contextmanager
    def generating(self) -> Iterator[Generator]:
        """Hand the device to the generator. Collective."""
        with contextlib.ExitStack() as room:
            with self._phase("handover", "waking the generator", self._smaller_cache):
                room.enter_context(self._room_for_cache())
                self.trainer.gather_weights()
                self.generator.wake()
            with self._phase("generate", "generating", self._smaller_cache):
                yield self.generator
            with self._phase("handover", "returning to the trainer", self._smaller_cache):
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
