"""Which groups a step or a validation has: their rows, their seeds, and those that a lag leaves to later steps."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from spmd_rl.batch import Batch, Sampling
from spmd_rl.config import GRPOConfig, OnPolicyConfig
from spmd_rl.data.order import Draw, RowOrder
from spmd_rl.data.prompts import Prompt
from spmd_rl.inputs.prompts import PromptInputs
from spmd_rl.monitor.clock import Clock
from spmd_rl.rollout.accounting import add_named_parts, settle_scores
from spmd_rl.rollout.backlog import read_backlog, write_backlog
from spmd_rl.rollout.episode_errors import EpisodeErrors
from spmd_rl.rollout.groups import Groups, make_batch
from spmd_rl.rollout.sample import Context, Group, Sample, samples_of
from spmd_rl.rollout.sampler import Generating, Sampler
from spmd_rl.rollout.scoring import Judging
from spmd_rl.rollout.work_stealing import Quota
from spmd_rl.storage.checkpoints import Checkpoint
from spmd_rl.storage.position import write_position
from spmd_rl.storage.run_folder import read_resumed_checkpoint
from spmd_rl.storage.settings import flatten_options
from spmd_rl.system.distributed import Mesh
from spmd_rl.system.terminal import say

# With one of these changed, what an unfinished sample has so far is not what the run would sample.
_SAMPLING_FLAGS = (
    "--rollout.stop",
    "--rollout.temperature",
    "--rollout.top-p",
    "--rollout.top-k",
    "--rollout.ignore-eos",
    "--model.router-replay",
)


@dataclass(frozen=True)
class SeedStream:
    """Names the seeds of one rollout's samples."""

    step: int
    attempt: int


_VALIDATION = SeedStream(step=0, attempt=0)


class Rollouts:
    """Samples and scores. A sample's seed depends neither on the engine that draws it nor on the step in which."""

    choose_rows: Callable[[int, int, list[int]], list[int]] | None = None  # from the step, the attempt and its rows

    def __init__(
        self,
        config: OnPolicyConfig,
        inputs: PromptInputs,
        generating: Generating,
        mesh: Mesh,
        clock: Clock,
        saved: Path | None = None,
        judging: Judging | None = None,
        on_collected: Callable[[Batch], None] | None = None,
    ) -> None:
        """`saved` is the folder of `save` to go on from. `on_collected` is shown the batch of every `collect`."""
        self._config = config
        self._inputs = inputs
        self._mesh = mesh
        self._clock = clock
        self._on_collected = on_collected
        self._sampler = Sampler(config, inputs, generating, mesh, clock, judging)
        self._episode_errors = EpisodeErrors()
        self._part_names: list[str] = []  # of the environment's or the agent's rewards
        resumed = read_resumed_checkpoint(saved.parent) if saved else None
        self._order = RowOrder.after(resumed, inputs.train, config)
        self._steps_done = self._order.steps_before
        # The groups that are started and not trained: after the last finished step, and after the one under way.
        self._backlog = self._restore_backlog(resumed) if resumed else []
        self._next_backlog = self._backlog

    def collect(self, step: int, attempt: int = 0) -> Groups:
        """Collective. The groups of step number `step`. Each further `attempt` has other rows and other seeds.

        With a lag, further groups are under way beside a step's own, and it takes the oldest that are complete.
        """
        rollout = self._config.rollout
        slots = self._order.slots(step)
        groups = []
        ahead = 0
        if attempt == 0:
            groups = [group.copy() for group in self._backlog]  # so that a step that fails leaves the backlog as it was
            ahead = min(rollout.groups_ahead, self._order.count_ahead(step))
        draws = self._order.draws(range(slots.start + len(groups), slots.stop + ahead), attempt)
        if self.choose_rows is not None:
            draws = self._order.choose(draws, attempt, functools.partial(self.choose_rows, step, attempt))
        groups += self._start_groups(draws, step, attempt)

        quota = None
        if ahead:
            quota = Quota(due=sum(group.step + rollout.max_lag <= step for group in groups), wanted=len(slots))
        sampling = Sampling(rollout.temperature, rollout.top_p, rollout.top_k)
        self._sampler.roll_out(groups, self._inputs.train, sampling, step - 1, quota)

        taken = [group for group in groups if group.is_complete][: len(slots)]
        if attempt == 0:
            taken_places = {group.place for group in taken}
            self._next_backlog = [group for group in groups if group.place not in taken_places]
        collected = self._assemble(taken, sampling, age_at=step if rollout.max_lag else None)
        if self._on_collected is not None:
            self._on_collected(collected.batch)
        return collected

    def validation(self, steps_done: int) -> Groups | None:
        """Collective. The groups of every validation row, with the same seeds each time."""
        rows = self._inputs.val
        if rows is None:
            return None
        rollout = self._config.rollout
        temperature = self._config.val.temperature
        if temperature is None:
            temperature = rollout.temperature
        sampling = Sampling(temperature, rollout.top_p, rollout.top_k)
        prompts = {index: rows[index] for index in range(len(rows))}
        samples = self.start_samples(prompts, self._config.val.samples_per_prompt, _VALIDATION)
        groups = [Group(index, 0, prompt, samples[index]) for index, prompt in prompts.items()]
        self._sampler.roll_out(groups, rows, sampling, steps_done, is_validation=True)
        return self._assemble(groups, sampling)

    def end_step(self) -> None:
        """Note that the step under way has finished, so that `save` stores what it has left."""
        self._backlog = self._next_backlog
        self._steps_done += 1

    def save(self, folder: Path) -> None:
        """Write the position in the rows, and the backlog, as the last finished step has left them."""
        if self._mesh.rank == 0:
            write_position(self._order.position(self._steps_done, [group.place for group in self._backlog]), folder)
            # No episode's process can be stored. To keep a group's finished episodes would favour the quick ones.
            if self._inputs.pool is None:
                write_backlog(self._backlog, folder)

    def start_samples(self, prompts: dict[int, Prompt], size: int, stream: SeedStream) -> dict[int, list[Sample]]:
        """`size` empty samples for each prompt. Their seeds follow from the `stream` and the prompt's index in it."""
        entropy = np.random.SeedSequence([self._config.seed, stream.step, stream.attempt], spawn_key=[1])
        seeds = entropy.generate_state((max(prompts) + 1) * size, np.uint64).reshape(-1, size) >> 1
        has_routes = self._inputs.model.experts > 0 and stream != _VALIDATION
        samples: dict[int, list[Sample]] = {index: [] for index in prompts}
        for index, prompt in prompts.items():
            for position, seed in enumerate(seeds[index].tolist()):
                # Without replay, a group's first sample is enough to count how the routes differ.
                wants_routes = has_routes and (self._config.model.router_replay or position == 0)
                context = Context(prompt.ids, pictures=prompt.pictures)
                sample = Sample(seed, self._config.rollout.max_new_tokens, wants_routes, [context])
                samples[index].append(sample)
        return samples

    def _start_groups(self, draws: list[Draw], step: int, attempt: int = 0) -> list[Group]:
        """Each group has the seeds that its place has in a run without lag: those of its index in its own step."""
        size = self._config.rollout.samples_per_prompt
        groups = []
        for own_step, steps_draws in itertools.groupby(draws, lambda draw: self._order.step_of(draw.place)[0]):
            places = {}
            prompts = {}
            for draw in steps_draws:
                _, index = self._order.step_of(draw.place)
                places[index] = draw.place
                prompts[index] = self._inputs.train[draw.row]
            samples = self.start_samples(prompts, size, SeedStream(own_step, attempt))
            groups += [Group(places[index], step, prompts[index], samples[index]) for index in prompts]
        return groups

    def _assemble(self, groups: list[Group], sampling: Sampling, age_at: int | None = None) -> Groups:
        """Settle the scores of complete groups, and make their batch. With `age_at`, it has the tokens' ages then."""
        self._episode_errors.review(groups)
        with self._clock.phase("gather"):
            settle_scores(samples_of(groups), len(groups[0].samples), self._config.env)
            is_per_reward = isinstance(self._config, GRPOConfig) and self._config.advantage.per_reward
            add_named_parts(samples_of(groups), self._part_names, must_add_up=is_per_reward)
            batch = make_batch(samples_of(groups), sampling, self._inputs.model.experts > 0, age_at)
            return Groups(groups, batch, has_env=self._inputs.pool is not None)

    def _restore_backlog(self, resumed: Checkpoint) -> list[Group]:
        """The groups that go on in the next step. Any others start again when the order comes to their rows."""
        stored = read_backlog(resumed.state)
        step = resumed.step + 1
        if not stored or step > self._config.steps:
            return []
        assert resumed.settings is not None
        options = flatten_options(asdict(self._config))
        samples_alike = all(resumed.settings.options.get(flag) == options[flag] for flag in _SAMPLING_FLAGS)
        if self._inputs.pool is not None:  # the stored samples are single turns
            samples_alike = False
        draws = self._order.draws(self._order.slots(step)[: len(stored)])
        groups = self._start_groups(draws, step)
        continued = 0  # a step takes its first groups for the oldest, so none goes on after one that starts again
        for group in groups:
            earlier = stored.get(group.place)
            if earlier is None or not samples_alike or not earlier.fits(group):
                break
            if earlier.step + self._config.rollout.max_lag < step:
                break
            earlier.restore(group)
            continued += 1
        if continued < len(stored):
            say(f"warning: {len(stored) - continued} unfinished groups start again, under the changed options")
        return groups
