"""Loads a run's Megatron models by its memory plan, and explains a lack of memory."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from spmd_rl.errors import explaining_memory
from spmd_rl.footprint import GIB
from spmd_rl.inputs.common import Inputs
from spmd_rl.memory import plan_memory
from spmd_rl.parallelism import evenly_staged
from spmd_rl.pretrained import Pretrained
from spmd_rl.quant.scheme import describe_counts
from spmd_rl.run import Run
from spmd_rl.terminal import say
from spmd_rl.trainer import FrozenModel, Trainer


class Models:
    """Loading is collective. Load frozen models first: those that are offloaded then never meet the trainer."""

    def __init__(self, inputs: Inputs[Any], run: Run) -> None:
        model, workload, self._quantization = inputs.model, inputs.workload, inputs.quantization
        self._model, self._workload, self._run, mesh = model, workload, run, run.mesh
        self.plan = plan = plan_memory(model, workload, run.config, mesh.size, mesh.device.type, run.free_bytes)
        say(f"memory    {run.free_bytes / GIB:.1f} GiB free: {plan.describe()}")
        self._train = replace(run.config.train, micro_batch_tokens=plan.micro_batch_tokens, recompute=plan.recompute)

    def load_reference(self) -> FrozenModel:
        """The starting model."""
        with self._loading("reference"):
            return FrozenModel(
                self._model, self._train, self._run.mesh, self._run.config.seed, self.plan.offload_reference
            )

    def load_teacher(self, teacher: Pretrained) -> FrozenModel:
        """Its distribution is over the ids that the student has too."""
        mesh = replace(self._run.mesh, parallel=evenly_staged(self._run.mesh.parallel))
        shared = min(teacher.config.vocab_size, self._model.config.vocab_size)
        with self._loading("teacher"):
            return FrozenModel(teacher, self._train, mesh, self._run.config.seed, self.plan.offload_teacher, shared)

    def load_trainer(self) -> Trainer:
        """From the checkpoint that the run resumes, if there is one."""
        run, config = self._run, self._run.config
        saved = run.resumed.state if run.resumed else None
        with self._loading("model"):
            offload = self.plan.offload_optimizer
            trainer = Trainer(
                self._model, self._train, config.optim, run.mesh, config.seed, offload, saved, self._quantization
            )
        if trainer.quantized is not None:
            say(f"quant     {describe_counts(trainer.quantized.counts())}")
        return trainer

    def training(self) -> contextlib.AbstractContextManager[None]:
        """Time the trainer's work, and explain a lack of memory in it."""
        plan = self.plan
        remedies = [f"lower --train.micro-batch-tokens from {plan.micro_batch_tokens}"]
        untried = {
            "--train.recompute": not plan.recompute,
            "--memory.sleep": not plan.sleep and self._workload.engine is not None,
            "--memory.offload-optimizer": not plan.offload_optimizer,
        }
        remedies += [f"pass {flag} True" for flag, is_untried in untried.items() if is_untried]
        return self._phase("train", "training", ", or ".join(remedies))

    def scoring(self, role: str) -> contextlib.AbstractContextManager[None]:
        """The same for the work of the teacher or the reference."""
        remedy = f"lower --train.micro-batch-tokens from {self.plan.micro_batch_tokens}"
        return self._phase(role, f"the {role} scores", f"{remedy}, or pass --memory.offload-optimizer True")

    def _loading(self, what: str) -> contextlib.AbstractContextManager[None]:
        return self._phase("load", f"loading the {what}", "use more ranks, or a larger --parallel.tp, .pp or .ep")

    @contextlib.contextmanager
    def _phase(self, name: str, doing: str, remedy: str) -> Iterator[None]:
        with explaining_memory(doing, remedy), self._run.clock.phase(name):
            yield
