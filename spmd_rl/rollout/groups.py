"""Scored groups with their batch, as every rank holds them after a rollout, and what the logs say of them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from spmd_rl.batch import Batch, Floats, Ints, Metrics, Sampling, Sequence
from spmd_rl.data.picture_marks import readable
from spmd_rl.data.prompts import Prompt
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.rewards.graders import gold_answer
from spmd_rl.rewards.score import Score
from spmd_rl.rollout.sample import Group, Sample, samples_of, scores_of

_MOST_DATA_SOURCES = 256  # with more values than this, `data_source` is taken to name rows


def make_batch(samples: list[Sample], sampling: Sampling, has_experts: bool, age_at: int | None) -> Batch:
    """The samples as the trainer takes them. With `age_at`, each token has the age that it has in that step."""
    batch = Batch(tuple(sample.sequence for sample in samples), sampling)
    batch = batch.with_per_token(sampled_logprobs=np.concatenate([sample.sampled_logprobs for sample in samples]))
    if has_experts:
        batch = batch.with_per_sequence(routes=np.fromiter((sample.routes for sample in samples), object))
    if age_at is not None:
        batch = batch.with_per_token(age=age_at - np.concatenate([sample.sampled_steps for sample in samples]))
    return batch


@dataclass(frozen=True, eq=False)
class Groups:
    """Equally many scored samples for each prompt. Samples are listed group after group."""

    groups: list[Group]
    batch: Batch  # a sequence for each sample, with `sampled_logprobs` and under lag an `age` for each token
    has_env: bool = False  # whether the samples are episodes

    @cached_property
    def prompts(self) -> list[Prompt]:
        return [group.prompt for group in self.groups]

    @cached_property
    def samples(self) -> list[Sample]:
        return samples_of(self.groups)

    @cached_property
    def scores(self) -> list[Score]:
        """[samples] Each one's final score."""
        return scores_of(self.samples)

    @property
    def logprobs(self) -> Floats:
        """[trained tokens] The generator's logprobs."""
        return self.batch.per_token["sampled_logprobs"]

    @property
    def size(self) -> int:
        """The number of samples in a group."""
        return len(self.batch) // len(self.groups)

    @property
    def rewards(self) -> NDArray[np.float64]:
        """[prompts, samples of each] The rewards, with NaN for a missing one."""
        return np.array([score.total for score in self.scores]).reshape(len(self.groups), -1)

    def reward_part(self, name: str) -> NDArray[np.float64]:
        """[prompts, samples of each] The unweighted reward that is logged as `reward/NAME`, or NaN for none."""
        return np.array([score.parts[name] for score in self.scores]).reshape(len(self.groups), -1)

    @property
    def truncated(self) -> NDArray[np.bool_]:
        """[samples] Whether each ran into one of the run's limits on tokens. An agent's own `max_tokens` is none."""
        has_no_room = np.array([sample.finish_reason == "length" for sample in self.samples])
        if not self.has_env:
            return has_no_room
        return has_no_room & np.array([sample.is_at_limit for sample in self.samples])

    @property
    def spans(self) -> Ints:
        """[samples] The tokens after the prompt, which that limit counts. An agent's longest context counts."""
        return np.array([_longest_span(sequence) for sequence in self.batch.sequences])

    def select(self, indices: Iterable[int]) -> "Groups":
        """The groups with these indices, in this order."""
        groups = []
        sequences: list[int] = []
        for index in indices:
            groups.append(self.groups[index])
            sequences += range(index * self.size, (index + 1) * self.size)
        return Groups(groups, self.batch.select(sequences), self.has_env)

    def __add__(self, other: "Groups") -> "Groups":
        """The groups of both, in this order."""
        return Groups(self.groups + other.groups, self.batch + other.batch, self.has_env)

    def subsets(self) -> dict[str, "Groups"]:
        """The groups by the name of their rows' source, and by their rows' `data_source`."""
        subsets = defaultdict(list)
        data_sources = defaultdict(list)
        for index, prompt in enumerate(self.prompts):
            subsets[prompt.row.source].append(index)
            data_sources[str(prompt.row.fields.get("data_source") or "")].append(index)
        if len(data_sources) <= _MOST_DATA_SOURCES:
            for name, indices in data_sources.items():
                if name and subsets.get(name, indices) != indices:  # a source of other rows has this name too
                    name = f"data_source/{name}"
                subsets[name] = indices
        return {name: self.select(indices) for name, indices in subsets.items() if name}

    def metrics(self, missing_reward: float = math.nan) -> Metrics:
        """Means leave out what is missing, and are NaN if all is. A `missing_reward` stands in for a missing total."""
        metrics = {}
        if self.scores[0].parts:
            metrics = self._reward_metrics(missing_reward)
        metrics["completion/length"] = self.batch.token_count / len(self.batch)
        metrics["completion/truncated"] = float(self.truncated.mean())
        ages = self.batch.per_token.get("age")
        if ages is not None:
            metrics["lag/mean"] = float(ages.mean())
            metrics["lag/max"] = float(ages.max())
            metrics["lag/fresh"] = float(np.mean(ages == 0))
        if self.has_env:
            metrics |= self._episode_metrics()
        return metrics

    def records(
        self, tokenizer: Tokenizer, advantages: NDArray[np.float64] | None = None
    ) -> Iterator[dict[str, object]]:
        """The samples, as samples.jsonl holds them."""
        for index in range(len(self.batch)):
            advantage = None if advantages is None else float(advantages.flat[index])
            yield self._record(index, tokenizer, advantage)

    def _record(self, index: int, tokenizer: Tokenizer, advantage: float | None) -> dict[str, object]:
        group = self.groups[index // self.size]
        sample = group.samples[index % self.size]
        sequence = self.batch.sequences[index]
        row = group.prompt.row
        assert sample.score is not None
        opening, rest = np.split(sequence.tokens, [len(sample.contexts[0].prompt)])

        record: dict[str, object] = {"row": row.index, "row_number": row.index + 1}
        if row.source:
            record["source"] = row.source
        record["group"] = index // self.size
        if self.has_env:
            record["prompt"] = tokenizer.decode(opening.tolist(), special=True)
            record["completion"] = tokenizer.decode(rest.tolist(), special=True)
        else:
            record["prompt"] = readable(group.prompt.text)
            record["completion"] = tokenizer.decode_reply(rest)
        if sequence.pictures:
            record["pictures"] = list(dict.fromkeys(picture.source.key for picture in sequence.pictures))
        answer = gold_answer(row.fields)
        if answer:
            record["answer"] = answer
        record["reward"] = sample.score.total
        record["advantage"] = advantage
        record["finish_reason"] = sample.finish_reason
        record["tokens"] = int(sequence.trained.sum())
        record["rewards"] = sample.score.parts
        if self.has_env:
            record["turns"] = sample.turns
            record["failed"] = sample.has_failed
        if sample.dialogue.transcript:
            record["messages"] = sample.dialogue.transcript
        if sample.score.extras:
            record["extra"] = sample.score.extras
        return record

    def _reward_metrics(self, missing_reward: float) -> Metrics:
        scores = self.scores
        is_missing = np.isnan(self.rewards)
        rewards = np.where(is_missing, missing_reward, self.rewards)
        mean = _mean(rewards.flat)

        metrics = {}
        if scores[0].errors is not None:
            metrics["reward/errors"] = float(sum(bool(score.errors) for score in scores))
        metrics["reward/mean"] = mean
        metrics["reward/std"] = _mean(((rewards - mean) ** 2).flat) ** 0.5
        metrics["reward/missing"] = float(is_missing.sum())
        metrics["reward/timeouts"] = float(sum(score.timeouts for score in scores))
        for name in scores[0].parts:
            metrics[f"reward/{name}"] = _mean(score.parts[name] for score in scores)
        logged = defaultdict(list)
        for score in scores:
            for name, value in score.metrics:
                logged[name].append(value)
        for name, values in logged.items():
            metrics[f"custom/{name}"] = _mean(values)
        return metrics

    def _episode_metrics(self) -> Metrics:
        samples = self.samples
        metrics = {
            "env/turns": _mean(sample.turns for sample in samples),
            "env/tool_calls": _mean(sample.dialogue.tool_calls for sample in samples),
            "env/tool_errors": _mean(sample.dialogue.tool_errors for sample in samples),
        }
        for reason in ("max_turns", "timeout", "died", "prompt_length", "error"):
            metrics[f"env/{reason}"] = _mean(sample.finish_reason == reason for sample in samples)
        metrics["env/failed"] = _mean(sample.has_failed for sample in samples)
        return metrics


def _longest_span(sequence: Sequence) -> int:
    """The most tokens that any of its contexts has from its first trained token on."""
    longest = 0
    for start, end in sequence.contexts:
        trained = sequence.trained[start:end]
        if trained.any():
            longest = max(longest, len(trained) - int(trained.argmax()))
    return longest


def _mean(values: Iterable[float]) -> float:
    """The mean of the values that are not NaN, or NaN if there are none."""
    present = [value for value in values if not np.isnan(value)]
    return float(np.mean(present)) if present else np.nan
