"""From prompts to scored groups of samples, which every rank then holds in full."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from spmd_rl.batch import Batch, Request, Sampling, Sequence, joined
from spmd_rl.config import OnPolicyConfig
from spmd_rl.data.dataset import Dataset
from spmd_rl.data.order import rows_of_step
from spmd_rl.data.prompts import Prompt
from spmd_rl.inputs.prompts import PromptInputs, reward_columns
from spmd_rl.monitor.clock import Clock
from spmd_rl.rewards.functions import Call
from spmd_rl.rewards.scorer import Score
from spmd_rl.rollout.episodes import Episode, Player, Task
from spmd_rl.rollout.groups import Groups
from spmd_rl.system.distributed import Mesh
from spmd_rl.system.terminal import progress

if TYPE_CHECKING:
    from spmd_rl.generator import Generator

type Generating = Callable[[], contextlib.AbstractContextManager[Generator]]


class Rollouts:
    """Samples and scores. Each engine takes a run of the samples; their seeds do not depend on which."""

    def __init__(
        self, config: OnPolicyConfig, inputs: PromptInputs, generating: Generating, mesh: Mesh, clock: Clock
    ) -> None:
        self._config, self._inputs, self._generating, self._mesh, self._clock = config, inputs, generating, mesh, clock
        limit = inputs.workload.prompt_tokens
        self._player = Player(inputs.pool, config.env, inputs.tokenizer, limit) if inputs.pool else None

    def collect(self, step: int, attempt: int = 0) -> Groups:
        """Collective. The groups of step number `step`. Each further `attempt` has other rows and other seeds."""
        rollout, train = self._config.rollout, self._inputs.train
        rows = rows_of_step(step, rollout.prompts_per_step, len(train), self._config.seed, attempt)
        return self._sample(train, rows, rollout.samples_per_prompt, rollout.temperature, (step, attempt), step - 1)

    def validation(self, steps_done: int) -> Groups | None:
        """Collective. The groups of every validation row, with the same seeds each time."""
        if (val := self._inputs.val) is None:
            return None
        config = self._config.val
        temperature = self._config.rollout.temperature if config.temperature is None else config.temperature
        return self._sample(val, range(len(val)), config.samples_per_prompt, temperature, (0, 0), steps_done)

    def requests(self, prompts: list[Prompt], size: int, stream: tuple[int, int]) -> list[Request]:
        """`size` requests for each prompt, with seeds that no other `stream` has."""
        entropy = np.random.SeedSequence([self._config.seed, *stream], spawn_key=[1])
        seeds, new_tokens = entropy.generate_state(len(prompts) * size, np.uint64), self._config.rollout.max_new_tokens
        return [Request(prompts[i // size].ids, new_tokens, int(seed) >> 1) for i, seed in enumerate(seeds)]

    def _sample(
        self,
        source: Dataset[Prompt],
        rows: Iterable[int],
        size: int,
        temperature: float,
        stream: tuple[int, int],
        steps_done: int,
    ) -> Groups:
        prompts, tp = [source[row] for row in rows], self._inputs.engine.tp
        (engine, place), engines = divmod(self._mesh.rank, tp), self._mesh.size // tp
        sampling = Sampling(temperature, self._config.rollout.top_p, self._config.rollout.top_k)
        requests = self.requests(prompts, size, stream)
        mine = range(len(requests) * engine // engines, len(requests) * (engine + 1) // engines)
        done: dict[int, Episode] = {}
        scoring: dict[int, Callable[[], list[Score]]] = {}

        def end(at: int, episode: Episode) -> None:
            """One rank of each engine speaks for it, and scores a group as soon as that is complete."""
            done[mine[at]] = episode
            report(len(done) / len(mine))
            score_if_whole(mine[at] // size, done)

        def score_if_whole(group: int, known: dict[int, Episode]) -> None:
            if all(i in known for i in range(group * size, (group + 1) * size)):
                members = [known[group * size + i] for i in range(size)]
                scoring[group] = self._score(source, prompts[group], members, steps_done)

        failure = None
        with self._generating() as generator, progress("generating") as report:
            if self._player is not None:
                tasks = (Task(prompts[i // size], requests[i], requests[i - i % size].seed) for i in mine)
                failure = self._player.play(lambda feed: generator.serve(feed, sampling), tasks, end)
            else:
                for at, completion in generator.generate([requests[i] for i in mine], sampling):
                    if place == 0:
                        end(at, Episode.of_one_turn(requests[mine[at]].prompt, completion))
        with self._clock.phase("reward"):
            if len(prompts) % engines:  # a group that several engines have sampled is scored where it begins
                parts = self._mesh.gather_objects({i: x for i, x in done.items() if i // size not in scoring})
                joint = {i: episode for part in parts for i, episode in part.items()}
                for first in (i for i in done if i % size == 0 and i // size not in scoring):
                    score_if_whole(first // size, joint)
            with self._mesh.sharing_failure():
                if failure is not None:
                    raise failure
                scores = [score for group in sorted(scoring) for score in scoring[group]()]
        with self._clock.phase("gather"):
            return self._gathered(prompts, size, sampling, [done[i] for i in sorted(done)], scores)

    def _score(
        self, source: Dataset[Prompt], prompt: Prompt, episodes: list[Episode], steps_done: int
    ) -> Callable[[], list[Score]]:
        played = [episode for episode in episodes if episode.turns]
        ids = [joined(turn.tokens for turn in episode.turns).tolist() for episode in played]
        columns = {name: prompt.row.fields.get(field) for name, field in reward_columns(source).items()}
        texts = [self._inputs.tokenizer.decode(episode.turns[-1].tokens.tolist()) for episode in played]
        call = Call(prompt.content, columns, texts, ids, steps_done, self._config.steps)
        call = replace(call, opens_thought=prompt.text.rstrip().endswith("<think>"))
        if self._player is not None:
            call = replace(call, episodes=[(episode.first_messages, episode.messages) for episode in played])
        scorer = self._inputs.scorer
        result = scorer.submit(call, prompt.row)

        def scores() -> list[Score]:
            found = iter(result())
            return [next(found) if episode.turns else scorer.blank() for episode in episodes]

        return scores

    def _gathered(
        self, prompts: list[Prompt], size: int, sampling: Sampling, own: list[Episode], scores: list[Score]
    ) -> Groups:
        has_env = self._player is not None
        starts = [0 if has_env else len(episode.opening) - 1 for episode in own]  # every rank has the rows' prompts
        tails = tuple(Sequence(x.tokens[start:], x.trained[start:]) for x, start in zip(own, starts, strict=True))
        logprobs = np.concatenate([np.empty(0, np.float32), *(turn.logprobs for x in own for turn in x.turns)])
        outcomes = np.fromiter((x.outcome for x in own), object)
        part = Batch(tails, sampling).with_per_token(sampled_logprobs=logprobs).with_per_sequence(outcome=outcomes)
        (first, *others), scored = zip(*self._mesh.gather_objects((part, scores)), strict=True)
        batch, scores = sum(others, first), list(itertools.chain.from_iterable(scored))
        if self._config.env.name or self._config.env.gym:
            scores = list(map(_with_env_reward, scores, (x.reward for x in batch.per_sequence["outcome"])))
        batch = batch.with_per_sequence(score=np.fromiter(scores, object))
        if not has_env:
            whole = (Sequence.of(prompts[i // size].ids, tail.tokens[1:]) for i, tail in enumerate(batch.sequences))
            batch = replace(batch, sequences=tuple(whole))
        return Groups(prompts, batch, has_env)


def _with_env_reward(score: Score, reward: float | None) -> Score:
    parts = score.parts | {"env": math.nan if reward is None else reward}
    if reward is None or score.timeouts:
        return replace(score, parts=parts)
    return replace(score, parts=parts, total=reward + (0 if math.isnan(score.total) else score.total))
