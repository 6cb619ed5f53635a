"""On-policy distillation: the student samples, and moves towards what a frozen teacher would have said there.

launch/run distill --model.name Qwen/Qwen3-0.6B --teacher.name Qwen/Qwen3-8B --data.train prompts.jsonl
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from spmd_rl.config import DistillConfig, TeacherConfig
from spmd_rl.run.algorithm import OnPolicy

if TYPE_CHECKING:
    from spmd_rl.batch import Batch, Metrics
    from spmd_rl.losses import DistillationLoss
    from spmd_rl.rollout.groups import Groups


class Distill(OnPolicy):
    name, Config, quick_start = "distill", DistillConfig, "distill-quickstart"
    config: DistillConfig

    def step(self, number: int) -> "Metrics":
        groups = self.rollouts.collect(number)
        self.log_samples(number, groups)
        loss = self._loss(groups.batch, groups)
        with self.models.training():
            terms = self.trainer.forward_backward(groups.batch, loss, last=True)
            self.check_mismatch(number, terms, groups.batch.token_count)
            return self.finish_step(groups.metrics() | terms | self.trainer.optim_step())

    def further_validation(self, groups: "Groups") -> "Metrics":
        """The divergence that is trained, at whatever temperature the validation was sampled."""
        batch = replace(
            groups.batch, sampling=replace(groups.batch.sampling, temperature=self.config.rollout.temperature)
        )
        loss = self._loss(batch, groups)
        with self.models.training():
            return {name: x for name, x in self.trainer.evaluate(batch, loss).items() if "mismatch" not in name}

    def _loss(self, batch: "Batch", groups: "Groups") -> "DistillationLoss":
        import torch

        from spmd_rl.losses import DistillationLoss

        (frozen,) = self.inputs.workload.frozen
        teacher, known = self.models.frozen[frozen.role], frozen.model.config.vocab_size
        # The student may sample a spare row of its vocabulary, beyond all tokens, that the teacher's lacks.
        shown = replace(
            batch, sequences=tuple(replace(x, tokens=x.tokens.clip(max=known - 1)) for x in batch.sequences)
        )
        count = min(self.config.loss.top_k, known, self.inputs.model.config.vocab_size)
        with self.models.scoring("teacher"):
            logprobs, ids = teacher.likeliest(shown, count) if count else (teacher.logprobs(shown), None)
        sampled = torch.from_numpy(groups.logprobs).to(logprobs.device)
        return DistillationLoss(batch, sampled, logprobs, ids, self.config.loss)

    @classmethod
    def teacher_options(cls, config: DistillConfig) -> TeacherConfig:
        return config.teacher


options, train = Distill.options, Distill.train

if __name__ == "__main__":
    Distill.main()
