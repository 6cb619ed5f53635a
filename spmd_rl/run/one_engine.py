"""The rollouts of a rehearsal: one engine samples its share of a step, and the other samples borrow from those."""

import math
from dataclasses import replace

import numpy as np

from spmd_rl.batch import Sampling
from spmd_rl.config import OnPolicyConfig
from spmd_rl.data.dataset import Dataset
from spmd_rl.data.prompts import Prompt
from spmd_rl.inputs.prompts import PromptInputs
from spmd_rl.monitor.clock import Clock
from spmd_rl.plan.lengths import completion_lengths, has_given_lengths
from spmd_rl.rollout.sample import Finish, Group, Sample, samples_of
from spmd_rl.rollout.sampler import Generating, Sampler
from spmd_rl.rollout.scoring import Judging, add_reward_model
from spmd_rl.rollout.work_stealing import Quota
from spmd_rl.system.distributed import Mesh


class OneEngineSampler(Sampler):
    """The reward functions run, for their time. Then every sample gets a random reward, so that all are trained."""

    def __init__(
        self,
        config: OnPolicyConfig,
        inputs: PromptInputs,
        generating: Generating,
        mesh: Mesh,
        clock: Clock,
        judging: Judging | None,
    ) -> None:
        super().__init__(config, inputs, generating, replace(mesh, rank=0, size=inputs.engine.tp), clock, None)
        self._engines = mesh.size // inputs.engine.tp
        self._reward_model = judging  # all ranks share its work, so it needs the complete step
        self._random = np.random.default_rng(config.seed)

    def roll_out(
        self,
        groups: list[Group],
        source: Dataset[Prompt],
        sampling: Sampling,
        steps_done: int,
        quota: Quota | None = None,
        is_validation: bool = False,
    ) -> None:
        played = self._own_share(groups)
        super().roll_out(played, source, sampling, steps_done, is_validation=is_validation)

        lenders = [(group, sample) for group in played for sample in group.samples]
        for group_index, group in enumerate(groups):
            for position in range(len(group.samples)):
                lending_group, lender = lenders[(group_index * len(group.samples) + position) % len(lenders)]
                group.samples[position] = _borrow(lender, lending_group, group, group_index)
        if self._reward_model is not None:
            add_reward_model(groups, self._reward_model, self._inputs, self._config.reward.model_weight)
        for sample in samples_of(groups):
            assert sample.score is not None
            sample.env_reward = self._random.random()
            parts = {name: self._random.random() for name in sample.score.parts}  # some algorithms compare each
            sample.score = replace(sample.score, total=sample.env_reward, parts=parts)

    def _own_share(self, groups: list[Group]) -> list[Group]:
        """Return copies of the groups with the first engine's samples. The last may be cut short."""
        size = len(groups[0].samples)
        count = math.ceil(len(groups) * size / self._engines)
        played = [group.copy() for group in groups[: math.ceil(count / size)]]
        del played[-1].samples[count - (len(played) - 1) * size :]
        if has_given_lengths(self._config, self._inputs.engine):
            lengths = self._random.permutation(completion_lengths(self._config, count))
            for sample, length in zip(samples_of(played), lengths.tolist(), strict=True):
                sample.max_new_tokens = length
        return played


def _borrow(lender: Sample, lending_group: Group, group: Group, group_index: int) -> Sample:
    """Return a sample for `group` with the lender's completions. It counts as complete, so that no filter drops it."""
    sample = lender.copy()
    sample.finish = Finish("stop")
    context = sample.contexts[0]
    if np.array_equal(context.prompt, lending_group.prompt.ids):
        context.prompt = group.prompt.ids
        context.pictures = group.prompt.pictures + context.pictures[len(lending_group.prompt.pictures) :]
    else:  # an environment has written it. The trainer would compute equal prompts of several groups only once
        context.prompt = np.roll(context.prompt, group_index)
    if context.routes is not None:
        context.routes = np.resize(context.routes, (context.length - 1, *context.routes.shape[1:]))
    return sample
