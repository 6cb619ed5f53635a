"""Loads a run's Megatron models by its memory plan, and explains a lack of memory."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from spmd_rl.config import PPOConfig
from spmd_rl.errors import explaining_memory
from spmd_rl.inputs.common import Inputs
from spmd_rl.plan.footprint import GIB, Further
from spmd_rl.plan.memory import plan_memory
from spmd_rl.plan.residents import OFFLOAD_OPTIMIZER, RECOMPUTE, SLEEP, offloading
from spmd_rl.quant.scheme import describe_counts
from spmd_rl.run.context import Run
from spmd_rl.system.terminal import say
from spmd_rl.trainer.megatron import FrozenModel, ScoringModel, Trainer, connect


class Models:
    """Loading is collective. The frozen models come first, so that those that are offloaded never meet the trainer."""

    def __init__(self, inputs: Inputs[Any], run: Run) -> None:
        model, workload, self._quantization = inputs.model, inputs.workload, inputs.quantization
        self._model, self._workload, self._run, mesh = model, workload, run, run.mesh
        models, given = [model, *(each.model for each in workload.further)], run.config.train
        with run.clock.phase("load"):
            connect(mesh, any(each.experts for each in models))
        free, host = run.memory.free, run.memory.host
        self.plan = plan = plan_memory(model, workload, run.config, mesh.size, mesh.device.type, free, host)
        say(f"memory    {free / GIB:.1f} GiB free: {plan.describe(run.memory.in_use)}")
        # All models deal a batch to the ranks alike, so that a teacher's scores lie where the student needs them.
        tokens, recompute = plan.micro_batch_tokens, RECOMPUTE in plan.measures
        self._train = replace(given, micro_batch_tokens=tokens, recompute=recompute, keep_logits=plan.keeps_logits)
        frozen = (each for each in workload.further if not each.trains)
        self.frozen: dict[str, ScoringModel] = {each.role: self.load_frozen(each) for each in frozen}
        self.trained: dict[str, Trainer] = {}

    def load_frozen(self, frozen: Further) -> FrozenModel:
        """Its distribution is over the ids that the policy has too."""
        mesh, offload = replace(self._run.mesh, parallel=frozen.parallel), offloading(frozen.role) in self.plan.measures
        shared = min(frozen.model.config.vocab_size, self._model.config.vocab_size)
        with self._loading(frozen.role):
            loaded = FrozenModel(frozen.model, self._train, mesh, self._run.config.seed, offload, shared)
        loaded.given = self._run.config.train
        return loaded

    def load_trainer(self) -> Trainer:
        """The policy, and any critic. They come from the checkpoint that the run resumes, if there is one."""
        run, config = self._run, self._run.config
        saved = run.resumed.state if run.resumed else None
        with self._loading("model"):
            offload = OFFLOAD_OPTIMIZER in self.plan.measures
            trainer = Trainer(
                self._model, self._train, config.optim, run.mesh, config.seed, offload, saved, self._quantization
            )
        self.trained["policy"] = trainer
        for each in (each for each in self._workload.further if each.trains):
            assert isinstance(config, PPOConfig)
            mesh, own = replace(run.mesh, parallel=each.parallel), saved and saved / each.role
            with self._loading(each.role):
                self.trained[each.role] = Trainer(
                    each.model, self._train, config.critics_optim, mesh, config.seed, offload, own
                )
        for loaded in self.trained.values():
            loaded.given = config.train
        if trainer.quantized is not None:
            say(f"quant     {describe_counts(trainer.quantized.counts())}")
        return trainer

    def training(self) -> contextlib.AbstractContextManager[None]:
        """Time the trainer's work, and explain a lack of memory in it."""
        plan = self.plan
        remedies = [f"lower --train.micro-batch-tokens from {plan.micro_batch_tokens}"]
        flags = {RECOMPUTE: "train.recompute", SLEEP: "memory.sleep", OFFLOAD_OPTIMIZER: "memory.offload-optimizer"}
        useless = plan.measures if self._workload.engine else plan.measures | {SLEEP}
        remedies += [f"pass --{flag} True" for measure, flag in flags.items() if measure not in useless]
        return self._phase("train", "training", ", or ".join(remedies))

    def scoring(self, role: str) -> contextlib.AbstractContextManager[None]:
        """The same for the work of a frozen model."""
        remedy = f"lower --train.micro-batch-tokens from {self.plan.micro_batch_tokens}"
        return self._phase(role, f"the {role} scores", f"{remedy}, or pass --memory.offload-optimizer True")

    def _loading(self, what: str) -> contextlib.AbstractContextManager[None]:
        return self._phase("load", f"loading the {what}", "use more ranks, or a larger --parallel.tp, .pp or .ep")

    @contextlib.contextmanager
    def _phase(self, name: str, doing: str, remedy: str) -> Iterator[None]:
        with explaining_memory(doing, remedy), self._run.clock.phase(name):
            yield
