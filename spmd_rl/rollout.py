"""From prompts to scored groups of completions, which every rank then holds in full."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from spmd_rl.batch import Batch, Completion, Metrics, Request, Sampling, Sequence, joined
from spmd_rl.config import GRPOConfig
from spmd_rl.data.order import rows_of_step
from spmd_rl.data.prompts import Prompt, PromptSet
from spmd_rl.inputs import Inputs
from spmd_rl.rewards.functions import Call
from spmd_rl.rewards.scorer import Score, column_names
from spmd_rl.run import Run

if TYPE_CHECKING:
    from spmd_rl.colocation import Colocation


@dataclass(frozen=True, eq=False)
class Groups:
    """Equally many scored completions for each prompt. Samples are listed group after group."""

    prompts: list[Prompt]
    batch: Batch
    logprobs: NDArray[np.float32]  # [tokens] the generator's
    truncated: NDArray[np.bool_]  # [samples]
    scores: list[Score]  # [samples]

    @property
    def rewards(self) -> NDArray[np.float64]:
        """[prompts, samples of each], with NaN for a missing reward."""
        return np.array([score.total for score in self.scores]).reshape(len(self.prompts), -1)

    def metrics(self) -> Metrics:
        """Means leave out what is missing, and are NaN if all is."""
        rewards, logged = self.rewards, defaultdict(list)
        for name, value in itertools.chain.from_iterable(score.metrics for score in self.scores):
            logged[name].append(value)
        mean = _mean(rewards.flat)
        return {
            "reward/mean": mean,
            "reward/std": _mean(((rewards - mean) ** 2).flat) ** 0.5,
            "reward/missing": float(np.isnan(rewards).sum()),
            "reward/timeouts": float(sum(score.timeouts for score in self.scores)),
            **{f"reward/{name}": _mean(score.parts[name] for score in self.scores) for name in self.scores[0].parts},
            **{f"custom/{name}": _mean(values) for name, values in logged.items()},
            "completion/length": self.batch.token_count / len(self.batch),
            "completion/truncated": float(self.truncated.mean()),
        }


class Rollouts:
    """Samples and scores. Each engine takes a run of the samples; their seeds do not depend on which."""

    def __init__(self, config: GRPOConfig, inputs: Inputs, models: "Colocation", run: Run) -> None:
        self._config, self._inputs, self._models, self._mesh, self._clock = config, inputs, models, run.mesh, run.clock
        self._columns = {
            each: column_names([prompt.row for prompt in each.prompts]) for each in (inputs.train, inputs.val) if each
        }

    def collect(self, step: int) -> Groups:
        """Collective. The groups that step number `step` trains on."""
        rollout, train = self._config.rollout, self._inputs.train
        rows = rows_of_step(step, rollout.prompts_per_step, len(train.prompts), self._config.seed)
        return self._sample(train, rows, rollout.samples_per_prompt, rollout.temperature, step, step - 1)

    def validate(self, steps_done: int) -> Metrics:
        """Collective. Scores on every validation row, with the same seeds each time."""
        if (val := self._inputs.val) is None:
            return {}
        config = self._config.val
        temperature = self._config.rollout.temperature if config.temperature is None else config.temperature
        groups = self._sample(val, range(len(val.prompts)), config.samples_per_prompt, temperature, 0, steps_done)
        metrics = {f"val/{name}".removesuffix("/mean"): value for name, value in groups.metrics().items()}
        return metrics | {"val/rows": len(val.prompts)}

    def records(self, groups: Groups, advantages: NDArray[np.float64]) -> Iterator[dict[str, Any]]:
        """The samples, as samples.jsonl holds them."""
        size = len(groups.batch) // len(groups.prompts)
        for index, (sequence, score) in enumerate(zip(groups.batch.sequences, groups.scores, strict=True)):
            prompt = groups.prompts[index // size]
            yield {
                "row": prompt.row.index,
                "prompt": prompt.text,
                "completion": self._inputs.tokenizer.decode(sequence.tokens[sequence.trained].tolist()),
                "reward": score.total,
                "advantage": float(advantages.flat[index]),
                "finish_reason": "length" if groups.truncated[index] else "stop",
                "tokens": int(sequence.trained.sum()),
                "rewards": score.parts,
                **({"extra": score.extras} if score.extras else {}),
            }

    def requests(self, prompts: list[Prompt], size: int, stream: int) -> list[Request]:
        """`size` requests for each prompt, with seeds that no other `stream` has."""
        seeds = np.random.SeedSequence([self._config.seed, stream], spawn_key=[1]).generate_state(
            len(prompts) * size, np.uint64
        )
        new_tokens = self._config.rollout.max_new_tokens
        return [Request(prompts[i // size].ids, new_tokens, int(seed) >> 1) for i, seed in enumerate(seeds)]

    def _sample(
        self, source: PromptSet, rows: Iterable[int], size: int, temperature: float, stream: int, steps_done: int
    ) -> Groups:
        prompts, tp = [source.prompts[row] for row in rows], self._inputs.workload.engine.tp
        (engine, place), engines = divmod(self._mesh.rank, tp), self._mesh.size // tp
        sampling = Sampling(temperature, self._config.rollout.top_p, self._config.rollout.top_k)
        requests = self.requests(prompts, size, stream)
        mine = range(len(requests) * engine // engines, len(requests) * (engine + 1) // engines)

        # One rank of each engine speaks for it, and scores a group as soon as that is complete.
        done: dict[int, Completion] = {}
        scoring: dict[int, Callable[[], list[Score]]] = {}
        with self._models.generating() as generator:
            for at, completion in generator.generate([requests[i] for i in mine], sampling):
                if place == 0:
                    done[mine[at]], group = completion, mine[at] // size
                    members = range(max(group * size, mine.start), min((group + 1) * size, mine.stop))
                    if all(i in done for i in members):
                        scoring[group] = self._score(source, prompts[group], [done[i] for i in members], steps_done)
        with self._clock.phase("reward"):
            scores = [score for group in sorted(scoring) for score in scoring[group]()]
        with self._clock.phase("gather"):
            return self._gathered(prompts, sampling, [done[i] for i in sorted(done)], scores)

    def _score(
        self, source: PromptSet, prompt: Prompt, completions: list[Completion], steps_done: int
    ) -> Callable[[], list[Score]]:
        ids = [completion.tokens.tolist() for completion in completions]
        columns = {name: prompt.row.fields.get(name) for name in self._columns[source]}
        texts = [self._inputs.tokenizer.decode(each) for each in ids]
        return self._inputs.scorer.submit(
            Call(prompt.content, columns, texts, ids, steps_done, self._config.steps), prompt.row
        )

    def _gathered(
        self, prompts: list[Prompt], sampling: Sampling, own: list[Completion], scores: list[Score]
    ) -> Groups:
        mesh = self._mesh
        lengths = mesh.concatenate(np.array([len(each.tokens) for each in own], np.int64))
        tokens = np.split(mesh.concatenate(joined(each.tokens for each in own)), lengths.cumsum()[:-1])
        logprobs = mesh.concatenate(np.concatenate([np.empty(0, np.float32), *(each.logprobs for each in own)]))
        truncated = mesh.concatenate(np.array([each.truncated for each in own], bool))
        scores = list(itertools.chain.from_iterable(mesh.gather_objects(scores)))
        size = len(tokens) // len(prompts)
        sequences = tuple(Sequence.of(prompts[i // size].ids, completion) for i, completion in enumerate(tokens))
        return Groups(prompts, Batch(sequences, sampling), logprobs, truncated, scores)


def _mean(values: Iterable[float]) -> float:
    present = [value for value in values if not np.isnan(value)]
    return float(np.mean(present)) if present else np.nan
