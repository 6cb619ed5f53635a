"""On-policy distillation: the student samples, and moves towards what a teacher would have said there.

    launch/run distill --model.name Qwen/Qwen3-0.6B --teacher.name Qwen/Qwen3-8B --data.train prompts.jsonl

The teacher is a frozen model, one for each source of rows, or the student itself with a hint in its prompt.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from spmd_rl.batch import Batch, Metrics, Sequence
from spmd_rl.config import DistillConfig
from spmd_rl.config.models import POLICY, REWARD
from spmd_rl.inputs.prompts import PromptInputs
from spmd_rl.inputs.teachers import Teachers
from spmd_rl.losses import DistillationLoss
from spmd_rl.rollout.groups import Groups
from spmd_rl.run.on_policy import OnPolicy
from spmd_rl.run.session import clip_to_vocabulary

if TYPE_CHECKING:
    from spmd_rl.trainer.megatron import MegatronModel


class Distill(OnPolicy[DistillConfig]):
    """Distillation: an `OnPolicy` algorithm that minimizes the KL divergence between the policy and a teacher."""

    name = "distill"
    Config = DistillConfig

    def step(self, number: int) -> Metrics:
        groups = self.rollouts.collect(number)
        self.log_samples(number, groups)
        loss = self._divergence_from_teacher(groups, groups.batch)
        with self.models.training():
            terms = self.trainer.forward_backward(groups.batch, loss, last=True)
            terms |= self.trainer.optim_step()
        return self.finish_step(groups.metrics() | terms)

    def extra_validation(self, groups: Groups) -> Metrics:
        """Measure the divergence that is trained, at whatever temperature the validation was sampled."""
        sampling = replace(groups.batch.sampling, temperature=self.config.rollout.temperature)
        batch = replace(groups.batch, sampling=sampling)
        loss = self._divergence_from_teacher(groups, batch)
        with self.models.training():
            terms = self.trainer.evaluate(batch, loss)
        return {name: value for name, value in terms.items() if "mismatch" not in name}

    @classmethod
    @contextlib.contextmanager
    def prepare_inputs(cls, config: DistillConfig) -> Iterator[PromptInputs]:
        with super().prepare_inputs(config) as inputs:
            workload = inputs.workload
            if config.teacher.depends_on_row:  # the memory plan must have room for the hinted prompts
                longest = Teachers(config, inputs).check_rows()
                workload = replace(workload, prompt_tokens=max(workload.prompt_tokens, longest))
            yield replace(inputs, workload=workload)
            if config.dry_run and config.teacher.hint:  # after the rows, as the student reads them
                Teachers(config, inputs).show_first_hint()

    def _divergence_from_teacher(self, groups: Groups, batch: Batch) -> DistillationLoss:
        """Collective. Run the teacher, and make a loss on its likeliest tokens, or on the sampled token alone."""
        if self.config.teacher.depends_on_row:
            return self._divergence_from_each_rows_teacher(groups, batch)
        options = self.config.loss
        with self.models.running("teacher") as teacher:
            readable = clip_to_vocabulary(batch, teacher.vocab_size)
            if not options.top_k:
                return DistillationLoss(batch, teacher.logprobs_on_host(readable), None, options)
            logprobs, ids = teacher.likeliest(readable, min(options.top_k, teacher.vocab_size))
        return DistillationLoss(batch, logprobs, ids, options)

    def _divergence_from_each_rows_teacher(self, groups: Groups, batch: Batch) -> DistillationLoss:
        """Collective. The ranks split a teacher's batch otherwise than the student's, so each gets all its scores."""
        options = self.config.loss
        teachers = [model for role, model in self.models.frozen.items() if role != REWARD]
        top_k = min(options.top_k, self.trainer.vocab_size, *(teacher.vocab_size for teacher in teachers))
        logprobs = torch.zeros((batch.token_count, top_k) if top_k else batch.token_count)
        ids = torch.zeros(batch.token_count, top_k, dtype=torch.int64)
        for role, sequences in self._sequences_by_teacher(groups).items():
            tokens = torch.from_numpy(batch.token_indices(sequences.keys()))
            with self._teaching(role) as teacher:
                readable = clip_to_vocabulary(Batch(tuple(sequences.values()), batch.sampling), teacher.vocab_size)
                if top_k:
                    logprobs[tokens], ids[tokens] = teacher.likeliest_on_host(readable, top_k)
                else:
                    logprobs[tokens] = teacher.logprobs_on_host(readable)
        return DistillationLoss(batch, logprobs, ids if top_k else None, options)

    def _sequences_by_teacher(self, groups: Groups) -> dict[str, dict[int, Sequence]]:
        """Return the samples as their teachers read them, by the teacher's role and their index in the batch."""
        by_teacher = defaultdict[str, dict[int, Sequence]](dict)
        for number, prompt in enumerate(groups.prompts):
            role = self._teachers.role_for(prompt.row)
            hinted = self._teachers.prompt_ids(prompt)
            for index in range(number * groups.size, (number + 1) * groups.size):
                sequence = groups.batch.sequences[index]
                if hinted is not None:
                    sequence = Sequence.of(hinted, sequence.tokens[sequence.trained], prompt.pictures)
                by_teacher[role][index] = sequence
        return by_teacher

    @functools.cached_property
    def _teachers(self) -> Teachers:
        return Teachers(self.config, self.inputs)

    @contextlib.contextmanager
    def _teaching(self, role: str) -> Iterator["MegatronModel"]:
        if role == POLICY:
            with self.models.training():
                yield self.trainer
        else:
            with self.models.running(role) as teacher:
                yield teacher


if __name__ == "__main__":
    Distill.main()
