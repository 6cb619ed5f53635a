"""Which groups a step or a validation has: their rows, their seeds, and those that a lag leaves to later steps."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from spmd_rl.batch import Request
from spmd_rl.config import OnPolicyConfig
from spmd_rl.data.prompts import Prompt
from spmd_rl.inputs.prompts import PromptInputs
from spmd_rl.monitor.clock import Clock
from spmd_rl.rollout.dealing import Goal
from spmd_rl.rollout.drafts import Draft, Group, read_backlog, write_backlog
from spmd_rl.rollout.groups import Groups
from spmd_rl.rollout.sampler import Generating, Judging, Sampler
from spmd_rl.system.distributed import Mesh


class Rollouts:
    """Samples and scores. A sample's seed does not depend on the engine that draws it, or on the step in which."""

    def __init__(
        self,
        config: OnPolicyConfig,
        inputs: PromptInputs,
        generating: Generating,
        mesh: Mesh,
        clock: Clock,
        saved: Path | None = None,
        judging: Judging | None = None,
    ) -> None:
        """`saved` is the folder of `save` to go on from."""
        self._config, self._inputs, self._mesh = config, inputs, mesh
        self._sampler = Sampler(config, inputs, generating, mesh, clock, judging)
        # The groups that are started and not trained: after the last finished step, and after the one under way.
        self._backlog = read_backlog(saved, lambda place, step: self._started([place], step)[0]) if saved else []
        self._left = self._backlog

    def collect(self, step: int, attempt: int = 0) -> Groups:
        """Collective. The groups of step number `step`. Each further `attempt` has other rows and other seeds.

        With a lag, further groups are under way beside a step's own, and it takes the oldest that are whole.
        """
        rollout, is_last = self._config.rollout, step >= self._config.steps
        count, backlog = rollout.prompts_per_step, [] if attempt else self._backlog
        ahead = 0 if attempt or is_last else rollout.groups_ahead
        groups = backlog + self._started(range((step - 1) * count + len(backlog), step * count + ahead), step, attempt)
        due = sum(group.step + rollout.max_lag <= step for group in groups) if ahead else len(groups)
        goal = Goal(rollout.samples_per_prompt, due, max(count, due))
        groups = self._sampler.drawn(self._inputs.train, groups, rollout.temperature, step - 1, goal if ahead else None)
        taken = [group for group in groups if group.is_whole][: goal.wanted]
        if not attempt:
            self._left = [group for group in groups if group not in taken] if ahead else []
        return self._sampler.assembled(taken, rollout.temperature, step if rollout.max_lag or self._backlog else None)

    def validation(self, steps_done: int) -> Groups | None:
        """Collective. The groups of every validation row, with the same seeds each time."""
        if (val := self._inputs.val) is None:
            return None
        config = self._config.val
        temperature = self._config.rollout.temperature if config.temperature is None else config.temperature
        groups = self._groups([val[row] for row in range(len(val))], config.samples_per_prompt, (0, 0), 0, 0)
        return self._sampler.assembled(self._sampler.drawn(val, groups, temperature, steps_done), temperature)

    def end_step(self) -> None:
        self._backlog = self._left

    def save(self, folder: Path) -> None:
        """What the last finished step has left."""
        if self._mesh.rank == 0:
            write_backlog(self._backlog, folder)

    def requests(self, prompts: list[Prompt], size: int, stream: tuple[int, int]) -> list[Request]:
        """`size` requests for each prompt, with seeds that no other `stream` has."""
        entropy = np.random.SeedSequence([self._config.seed, *stream], spawn_key=[1])
        seeds, new_tokens = entropy.generate_state(len(prompts) * size, np.uint64), self._config.rollout.max_new_tokens
        # Without replay, a group's first sample is enough to count how the routes differ. Validation needs none.
        is_routed, replays = self._inputs.model.experts > 0 and stream != (0, 0), self._config.model.router_replay
        return [
            Request(prompts[i // size].ids, new_tokens, int(seed) >> 1, is_routed and (replays or i % size == 0))
            for i, seed in enumerate(seeds)
        ]

    def _started(self, places: Collection[int], step: int, attempt: int = 0) -> list[Group]:
        """Each has the row and the seeds that its place has in a run without lag."""
        rollout, train, groups = self._config.rollout, self._inputs.train, []
        count, size = rollout.prompts_per_step, rollout.samples_per_prompt
        for own in sorted({place // count + 1 for place in places}):
            prompts = train.of_step(own, count, self._config.seed, attempt)
            groups += self._groups(prompts, size, (own, attempt), (own - 1) * count, step)
        return [group for group in groups if group.place in places]

    def _groups(self, prompts: list[Prompt], size: int, stream: tuple[int, int], first: int, step: int) -> list[Group]:
        requests, drafts = self.requests(prompts, size, stream), [Draft()] * size
        return [
            Group(first + at, step, x, requests[at * size : (at + 1) * size], drafts) for at, x in enumerate(prompts)
        ]
