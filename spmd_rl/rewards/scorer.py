"""Scores completions with all reward functions, in the background."""

import math
import queue
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Self

from spmd_rl.config import RewardConfig
from spmd_rl.data.fields import ANSWERS
from spmd_rl.data.readers import Row
from spmd_rl.errors import RunError, UsageError
from spmd_rl.rewards import graders
from spmd_rl.rewards.functions import ANY_ANSWER, SUPPLIED, Call, Result
from spmd_rl.rewards.worker import Worker, WorkerError
from spmd_rl.system.forks import own_cores

_MOST_WORKERS = 4
_TAKEN_NAMES = ("mean", "std", "missing", "timeouts", "no_signal", "env", "overlong")  # by other metrics under reward/


@dataclass
class Score:
    """One completion's rewards."""

    total: float = math.nan  # the weighted sum; NaN if no function applies, or one timed out
    parts: dict[str, float] = field(default_factory=dict)  # by function, unweighted
    timeouts: int = 0
    metrics: list[tuple[str, float]] = field(default_factory=list)  # from `log_metric`
    extras: dict[str, Any] = field(default_factory=dict)  # from `log_extra`


class Scorer:
    """A pool of workers. Use it as a context manager, which starts the first in the background and ends all."""

    def __init__(self, config: RewardConfig, ranks_per_scorer: int = 1) -> None:
        self._config = config
        self.names = _metric_names(config.fn)
        count, self.sources = config.workers or min(own_cores(ranks_per_scorer), _MOST_WORKERS), dict[str, bytes]()
        self._workers = [Worker(config.fn, config.keywords, self.sources) for _ in range(count)]
        self._threads = ThreadPoolExecutor(len(self._workers), "reward")
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def __enter__(self) -> Self:
        self._loading = self._threads.submit(self._with_worker, Worker.start) if self._config.fn else None
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()

    def load(self) -> None:
        """Wait until the functions are loaded, or raise `UsageError`."""
        if self._loading is not None:
            self._loading.result()

    def check_row(self, row: Row) -> None:
        """Refuse a row that lacks the answer for a built-in function."""
        for spec in self._config.fn:
            if spec in graders.BUILT_IN and graders.gold_answer(row.fields) is None:
                wanted = "`, `".join(ANSWERS)
                raise UsageError(f"{row.place}: --reward.fn {spec} needs text or a number in one of `{wanted}`")

    def check_columns(self, columns: list[str], source: str) -> None:
        """Refuse rows that lack what a function's signature asks for."""
        has_answer = any(name in columns for name in ("reward_model", *ANSWERS))
        given = {*columns, *self._config.keywords, *[ANY_ANSWER] * has_answer}
        for spec, required in self._workers[0].required_columns.items():
            if absent := [name for name in required if name not in given]:
                raise UsageError(
                    f"--reward.fn {spec} needs `{'`, `'.join(absent)}`, but for {source} it would be called "
                    f"with the keywords {', '.join([*SUPPLIED, *columns])}; --reward.kwargs adds others"
                )

    def warm_up(self) -> None:
        """Start the other workers, in the background."""
        for _ in self._workers if self._config.fn else ():
            self._threads.submit(self._with_worker, Worker.start)

    def submit(self, call: Call, row: Row) -> Callable[[], list[Score]]:
        """Start scoring, and return a function that waits for the scores."""
        everything = range(len(call.texts))
        jobs = []
        for function, spec in enumerate(self._config.fn if everything else ()):
            # A built-in sees one completion at a time, so that a hopeless one costs only its own reward.
            for samples in [range(i, i + 1) for i in everything] if spec in graders.BUILT_IN else [everything]:
                jobs.append((function, samples, self._threads.submit(self._score, spec, call.part(samples), row)))
        return lambda: self._combined(jobs, len(everything), row)

    def blank(self) -> Score:
        """For a sample to which no function applies."""
        return Score(parts=dict.fromkeys(self.names, math.nan))

    def _with_worker[T](self, action: Callable[[Worker], T]) -> T:
        worker = self._idle.get()
        try:
            return action(worker)
        finally:
            self._idle.put(worker)

    def _score(self, spec: str, call: Call, row: Row) -> Result | None:
        seconds = min(self._config.timeout, graders.SECONDS_PER_COMPLETION if spec in graders.BUILT_IN else math.inf)
        try:
            return self._with_worker(lambda worker: worker.score(spec, call, seconds))
        except TimeoutError:
            return None
        except WorkerError as error:
            raise RunError(f"--reward.fn {spec} failed on {row.place}: {error}") from None

    def _combined(self, jobs: list[tuple[int, range, Future[Result | None]]], count: int, row: Row) -> list[Score]:
        scores = [self.blank() for _ in range(count)]
        for function, samples, future in jobs:
            result = future.result()
            for at, score in enumerate(scores[i] for i in samples):
                if result is None:
                    score.timeouts += 1
                    continue
                score.parts[self.names[function]] = result.rewards[at]
                score.extras |= {name: values[at] for name, values in result.extras.items()}
                score.metrics += result.metrics if at == 0 else []
        weights = self._config.weights or [1.0] * len(self.names)
        for score in scores:
            terms = [w * part for w, part in zip(weights, score.parts.values(), strict=True) if not math.isnan(part)]
            if terms and not score.timeouts:
                if math.isinf(sum(map(abs, terms))):
                    raise RunError(f"the weighted sum of the rewards for {row.place} overflows: {score.parts}")
                score.total = math.fsum(terms)
        return scores


def _metric_names(specs: tuple[str, ...]) -> list[str]:
    names: list[str] = []
    for position, spec in enumerate(specs, 1):
        name = spec.rpartition(":")[2]
        names.append(f"{name}_{position}" if name in (*names, *_TAKEN_NAMES) else name)
    return names
