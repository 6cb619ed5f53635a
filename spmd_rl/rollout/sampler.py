"""Samples given groups on all engines, scores each as soon as it is complete, and gathers them on every rank."""

import contextlib
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

from spmd_rl.batch import Sampling
from spmd_rl.config import OnPolicyConfig
from spmd_rl.data.dataset import Dataset
from spmd_rl.data.prompts import Prompt
from spmd_rl.errors import RunError
from spmd_rl.inputs.prompts import PromptInputs
from spmd_rl.monitor.clock import Clock
from spmd_rl.rewards.score import Score
from spmd_rl.rollout.agents import AgentPlayer
from spmd_rl.rollout.conversations import Budget
from spmd_rl.rollout.engine_rank import EngineRank
from spmd_rl.rollout.environments import EnvironmentPlayer
from spmd_rl.rollout.episodes import EpisodeDriver, Player, Share
from spmd_rl.rollout.sample import Group, Sample, samples_of
from spmd_rl.rollout.scoring import Judging, PendingScores, add_reward_model, score_group
from spmd_rl.rollout.work_stealing import Quota, QuotaCounter, RolloutStore, SingleTurns
from spmd_rl.system.distributed import Mesh
from spmd_rl.system.terminal import progress

if TYPE_CHECKING:
    from spmd_rl.generator import Generator

type Generating = Callable[[], contextlib.AbstractContextManager[Generator]]  # hands the device to the generator


class Sampler:
    """Runs the rollouts of training and validation."""

    def __init__(
        self,
        config: OnPolicyConfig,
        inputs: PromptInputs,
        generating: Generating,
        mesh: Mesh,
        clock: Clock,
        judging: Judging | None,
    ) -> None:
        self._config = config
        self._inputs = inputs
        self._generating = generating
        self._mesh = mesh
        self._clock = clock
        self._judging = judging
        self._rank = EngineRank.of(mesh, inputs.engine.tp)
        self._player = _choose_player(config, inputs, mesh)
        self._lagging = self._new_driver() if config.rollout.max_lag else None  # its episodes outlast their rollouts
        self._begun: dict[int, bool] = {}  # by the seed of each that is unfinished: whether this engine has it

    def roll_out(
        self,
        groups: list[Group],
        source: Dataset[Prompt],
        sampling: Sampling,
        steps_done: int,
        quota: Quota | None = None,
        is_validation: bool = False,
    ) -> None:
        """Collective. Sample the groups in place, to their ends or until the `quota` is met, and score the complete."""
        group_size = len(groups[0].samples)
        share, driver = self._share_out(groups, is_validation)
        finished_count = itertools.count(1)
        store = RolloutStore(self._mesh)
        pending: dict[int, PendingScores] = {}  # of the groups that this rank has scored, by their index

        def score_if_complete(group_index: int) -> None:
            group = groups[group_index]
            if group.is_complete and not group.is_scored:
                pending[group_index] = score_group(group, source, self._inputs, self._config, steps_done)

        def on_finish(index: int) -> None:
            report(min(next(finished_count) / max(len(share), 1), 1))
            score_if_complete(index // group_size)

        with self._generating() as generator, generator.exact_weights(is_validation), progress("generating") as report:
            if driver is None:
                failure = None
                single_turns = SingleTurns(groups, quota, self._rank, store, on_finish)
                sampled_here = single_turns.run(generator, sampling, steps_done + 1)
            else:
                counter = QuotaCounter(groups, quota, store) if quota else None
                episodes = Share(groups, share, on_finish, counter)
                failure = self._play_episodes(driver, episodes, generator, sampling, steps_done + 1)
                sampled_here = _finished_samples(groups, share)
        with self._clock.phase("gather"):
            being_scored = self._gather_samples(groups, sampled_here, set(pending))
            store.clear()
        with self._clock.phase("reward"):
            if self._rank.is_first:  # the engines share the groups whose samples have met only now
                others = [index for index in range(len(groups)) if index not in being_scored]
                for group_index in others[self._rank.engine :: self._rank.engines]:
                    score_if_complete(group_index)
        self._gather_scores(groups, pending, failure)

    def _share_out(self, groups: list[Group], is_validation: bool) -> tuple[list[int], EpisodeDriver | None]:
        """The indices of this engine's unfinished samples and, if they are episodes, the driver that plays them.

        An episode's process cannot move, so each engine plays its share and no more, and keeps what it has begun.
        """
        samples = samples_of(groups)
        unfinished = [index for index, sample in enumerate(samples) if sample.finish is None]
        if self._lagging is None or is_validation:  # during which the episodes of earlier steps wait
            return self._rank.share_of(unfinished), self._new_driver()
        new = [index for index in unfinished if samples[index].seed not in self._begun]
        own_new = set(self._rank.share_of(new))
        for index in new:
            self._begun[samples[index].seed] = index in own_new
        return [index for index in unfinished if self._begun[samples[index].seed]], self._lagging

    def _new_driver(self) -> EpisodeDriver | None:
        if self._player is None or self._inputs.pool is None:
            return None
        return EpisodeDriver(self._player, self._inputs.pool, self._config.env.concurrency)

    def _play_episodes(
        self, driver: EpisodeDriver, share: Share, generator: "Generator", sampling: Sampling, step: int
    ) -> RunError | None:
        """Collective. Returns the error of an episode for which the run must stop."""
        with generator.running(sampling, step, is_led=True) as engine:
            if not self._rank.is_first:
                engine.follow()
                return None
            failure = driver.play(share, engine)
            if self._lagging is not None and self._inputs.pool is not None:
                # While the trainer has the device, tools answer, agents' calls are accepted, and timeouts count.
                self._inputs.pool.loop.run_in_background()
            return failure

    def _gather_samples(self, groups: list[Group], sampled_here: dict[int, Sample], scored_here: set[int]) -> set[int]:
        """Collective. Put all ranks' samples into the groups, and return the groups that some rank is scoring."""
        group_size = len(groups[0].samples)
        being_scored = set()
        for samples, scored in self._mesh.gather_objects((sampled_here, scored_here)):
            being_scored |= scored
            for index, sample in samples.items():
                known = groups[index // group_size].samples
                # A sample that has changed engines is reported by each, and the furthest counts.
                known[index % group_size] = max(known[index % group_size], sample, key=_progress)
                self._begun.pop(sample.seed, None)
        return being_scored

    def _gather_scores(self, groups: list[Group], pending: dict[int, PendingScores], failure: RunError | None) -> None:
        """Collective. Give the samples all ranks' scores and the reward model's, or raise any rank's failure."""
        with self._clock.phase("reward"), self._mesh.sharing_failure():
            if failure is not None:
                raise failure
            scored_here = {index: pending[index]() for index in sorted(pending)}
        scores: dict[int, list[Score]] = {}
        with self._clock.phase("gather"):
            for part in self._mesh.gather_objects(scored_here):
                scores |= part
        for index, group_scores in scores.items():
            for sample, score in zip(groups[index].samples, group_scores, strict=True):
                sample.score = score
        if self._judging is not None:
            newly_scored = [groups[index] for index in sorted(scores)]
            add_reward_model(newly_scored, self._judging, self._inputs, self._config.reward.model_weight)


def _choose_player(config: OnPolicyConfig, inputs: PromptInputs, mesh: Mesh) -> Player | None:
    """The run's agent or environment, or None if its samples are single turns."""
    env = config.env
    if inputs.pool is None:
        return None
    tokenizer = inputs.tokenizer
    if config.rollout.max_lag:  # between rollouts they are played in another thread, and encoding changes a tokenizer
        tokenizer = tokenizer.copy()
    if env.is_agent:
        context = inputs.workload.longest
        budget = Budget(env.max_turns, context, env.episode_tokens(context))
        return AgentPlayer(inputs.pool, tokenizer, budget, mesh)
    return EnvironmentPlayer(inputs.pool, tokenizer, env.max_turns, inputs.workload.prompt_tokens)


def _finished_samples(groups: list[Group], indices: list[int]) -> dict[int, Sample]:
    samples = samples_of(groups)
    return {index: samples[index] for index in indices if samples[index].finish is not None}


def _progress(sample: Sample) -> tuple[bool, int]:
    """Orders the copies of a sample by how far each has come."""
    return sample.finish is not None, sample.contexts[0].length
