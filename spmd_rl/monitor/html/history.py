"""What a run's folder tells of the run."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self, TypeGuard

from spmd_rl.config.secrets import message_for_sharing, without_secrets
from spmd_rl.errors import UsageError
from spmd_rl.monitor.html.embedded_thumbnails import read_thumbnails
from spmd_rl.monitor.html.held_out import HeldOut, LoggedSample, RowKey, by_step, mean_over_rows
from spmd_rl.monitor.html.lines import Record, StepLines, TolerantReader, stride_to_fit
from spmd_rl.monitor.html.tokens import read_token_values
from spmd_rl.storage.run_folder import (
    EVALUATION,
    FAILURE,
    METRICS,
    SAMPLES,
    TOKENS,
    VAL_SAMPLES,
    RunFolder,
    by_flag,
)
from spmd_rl.system.terminal import printable

KEYWORDS = ("--reward.kwargs", "--env.kwargs")  # whose text stays off the page, since a page is made to be passed on

_SAMPLE_BYTES = 8 * 2**20  # of one file, in the page
_ESTIMATES = re.compile(r"accuracy|pass@(?!1$)\d+")  # pass@1 is the accuracy
_COMPARED_METRICS = re.compile(r"(reward|completion|env|custom)/.*|.*/(accuracy|reward/mean)")
_SHOWN_FIELDS = (
    "step",
    "row",
    "group",
    "prompt",
    "completion",
    "reward",
    "advantage",
    "finish_reason",
    "tokens",
    "answer",
    "source",
)


class Reading(NamedTuple):
    """A metric's value at one step."""

    step: int
    value: float


@dataclass(frozen=True)
class History:
    path: Path
    algorithm: str
    options: Record  # by flag
    metrics: list[Record]  # one for each step
    samples: list[Record] = field(default_factory=list)  # of evenly spaced steps, if there are too many
    sample_count: int = 0  # all that were logged
    unreadable: int = 0  # lines of its files
    failure: Record = field(default_factory=dict)
    early_ending: str | None = None  # after which step, and why
    evaluation: Record = field(default_factory=dict)
    held_out: list[HeldOut] = field(default_factory=list)  # the evaluation, or the first and the latest validation
    margins: dict[int, float] = field(default_factory=dict)  # of the 95% interval of `val/reward`, by step

    @classmethod
    def read(cls, path: Path) -> Self:
        if not ((path / METRICS).is_file() or (path / SAMPLES).is_file()):
            raise UsageError(f"{path} is not a run's folder: it has no {METRICS}")
        algorithm, options = RunFolder(str(path)).description()
        reader = TolerantReader()
        metrics = reader.read_lines(path / METRICS)
        failure = reader.read_document(path / FAILURE)
        evaluation = reader.read_document(path / EVALUATION)
        if evaluation:
            evaluation["options"] = without_secrets(evaluation.get("options", {}))
            algorithm = "eval"
            options = by_flag(evaluation["options"])
        if "message" in failure:  # the options, once read, have shown which secrets to look for
            keywords = [keyword for flag in KEYWORDS for keyword in options.get(flag, ())]
            failure["message"] = message_for_sharing(str(failure["message"]), keywords)
        samples = _SampleFile(reader, path / SAMPLES, is_held_out=bool(evaluation))
        _add_token_values(samples, path / TOKENS)
        val_samples = _SampleFile(reader, path / VAL_SAMPLES, is_held_out=True)
        results = samples if evaluation else val_samples
        return cls(
            path,
            algorithm,
            options,
            metrics,
            samples.shown + [sample | {"is_val": True} for sample in val_samples.shown],
            sample_count=samples.count + val_samples.count,
            unreadable=reader.unreadable,
            failure=failure,
            early_ending=RunFolder(str(path)).early_ending(),
            evaluation=evaluation,
            held_out=results.held_out,
            margins=results.margins,
        )

    @property
    def steps(self) -> int:
        return max((line["step"] for line in self.metrics), default=0)

    @property
    def thumbnails(self) -> dict[str, str]:
        """Those of the samples' pictures, as data URLs by their keys. The latest steps' come first."""
        latest_first = sorted(self.samples, key=lambda sample: -sample["step"])
        return read_thumbnails(self.path, (key for sample in latest_first for key in sample.get("pictures", ())))

    @property
    def results(self) -> dict[str, str]:
        """An evaluation's results, formatted for a table."""
        results = {}
        for name, estimate in self.evaluation.items():
            if _ESTIMATES.fullmatch(name):
                results[name] = f"{estimate['value']:.3f} ({estimate['low']:.3f} to {estimate['high']:.3f})"

        numbers = {"rows": self.evaluation.get("rows")}
        for name, value in sorted(self.evaluation.get("metrics", {}).items()):
            if _COMPARED_METRICS.fullmatch(name):
                numbers[name] = value
        for name, value in numbers.items():
            if _is_number(value):
                results[name] = f"{value:.4g}" if value % 1 else f"{value:.0f}"
        return results

    def series(self, name: str) -> list[Reading]:
        """Return a metric's finite values, with their steps."""
        return [Reading(line["step"], line[name]) for line in self.metrics if _is_number(line.get(name))]

    def values(self, name: str) -> list[float]:
        return [reading.value for reading in self.series(name)]


class _SampleFile:
    """All that the page takes from one file of samples, which is read once."""

    def __init__(self, reader: TolerantReader, file: Path, is_held_out: bool) -> None:
        self.count = 0
        self.step_count = 0
        self.shown: list[Record] = []  # of as many evenly spaced steps as fit into the page, the last among them
        self.held_out: list[HeldOut] = []  # the first and the latest result
        self.margins: dict[int, float] = {}  # of each step's mean reward
        self._room = 2 * _SAMPLE_BYTES  # in case the shown steps are larger than the others

        stride = stride_to_fit(file, _SAMPLE_BYTES)
        for lines in reader.read_steps(file):
            if self.step_count % stride == 0:
                self._show(lines)
            if is_held_out:
                self._add_result(lines)
            self.count += len(lines.records)
            self.step_count += 1
        self.shown.sort(key=lambda sample: sample["step"])

    def _show(self, lines: StepLines) -> None:
        for index, (record, size) in enumerate(zip(lines.records, lines.sizes, strict=True)):
            self._room -= size
            if self._room >= 0:
                self.shown.append(_for_browser(record) | {"step": lines.step, "index": index})

    def _add_result(self, lines: StepLines) -> None:
        samples = [_as_logged_sample(record) for record in lines.records if isinstance(record.get("row"), int)]
        for result in by_step(samples):
            self.held_out = [result, *self.held_out[-1:]]
            margin = mean_over_rows([row.reward for row in result.rows.values()]).margin
            if margin is not None:
                self.margins[result.step] = margin


def _add_token_values(samples: _SampleFile, file: Path) -> None:
    values = read_token_values(file, {sample["step"] for sample in samples.shown}, samples.step_count)
    for sample in samples.shown:
        key = (sample["step"], sample["index"])
        if key in values:
            sample["by_token"] = values[key]


def _as_logged_sample(record: Record) -> LoggedSample:
    reward = record.get("reward")
    return LoggedSample(
        step=record["step"],
        key=RowKey(str(record.get("source", "")), record["row"]),
        prompt=str(record.get("prompt", "")),
        answer=str(record.get("answer", "")),
        completion=str(record.get("completion", "")),
        reward=reward if _is_number(reward) else None,
        is_correct=record.get("correct"),
    )


def _for_browser(sample: Record) -> Record:
    """Return what browser.js shows of a sample: only numbers and printable text."""
    shown: Record = {name: _number_or_text(sample.get(name)) for name in _SHOWN_FIELDS}

    details = []
    for key in ("rewards", "extra"):
        if isinstance(sample.get(key), dict):
            details += [f"{name} {value}" for name, value in sample[key].items()]
    shown["details"] = printable(", ".join(details))

    if isinstance(sample.get("pictures"), list):
        shown["pictures"] = [printable(str(key)) for key in sample["pictures"]]

    shown["turns"] = []
    for message in sample.get("messages") or ():
        if isinstance(message, dict):
            turn: Record = {key: printable(str(message.get(key))) for key in ("conversation", "role", "content")}
            turn["is_sampled"] = message.get("sampled") is True
            shown["turns"].append(turn)
    return shown


def _number_or_text(value: object) -> float | str | None:
    if isinstance(value, str):
        return printable(value)
    if _is_number(value):
        return value
    return None


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and abs(value) < 1e300  # false for NaN
