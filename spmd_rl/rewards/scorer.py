"""Scores completions with all reward functions, in the background."""

import contextlib
import functools
import math
import os
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Self

from spmd_rl.config import RewardConfig
from spmd_rl.config.limits import TIMEOUT_SECONDS
from spmd_rl.data.chat import Unusable
from spmd_rl.data.fields import ANSWERS, Fields
from spmd_rl.data.picture_marks import PICTURE_MARK, fields_for_users, messages_for_users
from spmd_rl.data.readers import Row
from spmd_rl.errors import RunError, UsageError
from spmd_rl.rewards import built_in, code, graders
from spmd_rl.rewards.async_worker import AsyncWorker, Stalled
from spmd_rl.rewards.functions import ANY_ANSWER, SUPPLIED, Call, Result, Traits
from spmd_rl.rewards.score import Score
from spmd_rl.rewards.worker import Worker, WorkerError
from spmd_rl.system.forks import own_cores
from spmd_rl.system.terminal import say

_MOST_WORKERS = 4
_TAKEN_NAMES = ("mean", "std", "missing", "timeouts", "no_signal", "env", "overlong")  # by other metrics under reward/
_say_once = functools.cache(say)


@dataclass(frozen=True)
class _Failure:
    """A function has raised, or its process has died."""

    message: str


@dataclass(frozen=True)
class _Timeout:
    """A function has not answered in time."""


type _Outcome = Result | _Failure | _Timeout


@dataclass(frozen=True)
class _Job:
    """One call of one function, for some of a group's completions."""

    name: str  # the function's, in the metrics
    is_built_in: bool  # which is called only where it applies, so that its NaN is a missing reward
    samples: range
    outcome: Future[_Outcome]


@dataclass(frozen=True)
class _AsyncFunction:
    """An async function has a process of its own, and a thread here for each call under way."""

    worker: AsyncWorker
    threads: ThreadPoolExecutor


class Scorer:
    """A pool of workers. Use it as a context manager, which starts the first in the background and ends all."""

    def __init__(self, config: RewardConfig, ranks_per_scorer: int = 1, has_env_rewards: bool = False) -> None:
        self._config = config
        self._has_env_rewards = has_env_rewards
        self.names = _metric_names(config)  # one for each function
        self.sources: dict[str, bytes] = {}  # the user's files that the workers have read, by path
        count = config.workers or min(own_cores(ranks_per_scorer), _MOST_WORKERS)
        self._workers = [Worker(config, self.sources) for _ in range(count)]
        self._threads = ThreadPoolExecutor(len(self._workers), "reward")
        self._async: dict[str, _AsyncFunction] = {}
        self._loading: Future[None] | None = None
        self._ending = threading.Event()
        self._seen_columns: set[str] = set()
        self._row_checkers: dict[int, code.Grader] = {}  # by process id, since forks check rows too
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def __enter__(self) -> Self:
        if self._config.fn:
            self._loading = self._threads.submit(self._with_worker, Worker.start)
        return self

    def __exit__(self, *_: object) -> None:
        self._ending.set()
        self._threads.shutdown(wait=False, cancel_futures=True)
        for function in self._async.values():
            function.threads.shutdown(wait=False, cancel_futures=True)
            function.worker.close()
        for worker in self._workers:
            worker.close()
        self._close_row_checker()

    def load(self) -> None:
        """Wait until the functions are loaded, or raise `UsageError`."""
        if self._loading is not None:
            self._loading.result()

    def names_for(self, row: Row) -> list[str]:
        """List the metric names of the functions that apply to this row. A user's function always may."""
        return [name for spec, name in zip(self._config.fn, self.names, strict=True) if _applies(spec, row.fields)]

    def check_row(self, row: Row, shown: str = "") -> None:
        """Refuse a row that nothing can score. Raise `Unusable` for one that `code` can read but not score rightly.

        `shown` is the prompt that the model sees, if that is all that it is told.
        """
        specs = self._config.fn
        if "code" in specs and _applies("code", row.fields):
            self._check_tests(row, shown)
            return
        if not specs or self._has_env_rewards or self._config.model or self.names_for(row):
            return
        if "code" in specs and code.has_empty_tests(row.fields):
            raise Unusable(code.EMPTY_TESTS)
        needs = "; ".join(built_in.describe_need(spec) for spec in dict.fromkeys(specs))
        if graders.gold_answer(row.fields) is not None and code.has_tests(row.fields):
            needs += ". This row has tests, so its solution is a program: add `code` to --reward.fn"
        raise UsageError(f"{row.place}: {needs}")

    def check_columns(self, columns: list[str], source: str) -> None:
        """Refuse rows that lack what a function's signature asks for, or that no built-in function applies to."""
        self._close_row_checker()
        built_ins = [spec for spec in self._config.fn if spec in built_in.NAMES]
        self._seen_columns.update(columns)
        if built_ins and all(self._seen_columns.isdisjoint(built_in.list_columns(spec)) for spec in built_ins):
            raise UsageError(f"{built_in.describe_need(built_ins[0])}, and no row of {source} has that")

        available = {*columns, *self._config.keywords}
        if any(name in columns for name in ("reward_model", *ANSWERS)):
            available.add(ANY_ANSWER)
        for spec, traits in self._workers[0].traits.items():
            absent = [name for name in traits.columns if name not in available]
            if absent:
                raise UsageError(
                    f"--reward.fn {spec} needs `{'`, `'.join(absent)}`, but for {source} it would be called "
                    f"with the keywords {', '.join([*SUPPLIED, *columns])}; --reward.kwargs adds others"
                )

    def warm_up(self) -> None:
        """Start the other workers, in the background."""
        if not self._config.fn:
            return
        for _ in self._workers:
            self._threads.submit(self._with_worker, Worker.start)
        for spec in self._config.fn:
            self._threads_for(spec)

    def trials(self, call: Call, row: Row) -> Iterator[str]:
        """Try every function on this call, and yield a line that says what it gave."""
        for spec, name, weight in zip(self._config.fn, self.names, self._weights, strict=True):
            adapted = _adapt_call(spec, call, row)
            if adapted is None:
                yield f"reward    {name} does not apply to this row"
                continue
            outcome = self._attempt(spec, adapted, row)
            if isinstance(outcome, Result):
                yield f"reward    {name}, with the weight {weight:g}, gives it {outcome.rewards[0]:g}"
            elif isinstance(outcome, _Failure):
                yield f"warning: {outcome.message}"
            else:
                yield f"warning: --reward.fn {spec} takes longer than --reward.timeout"

    def submit(self, call: Call, row: Row) -> Callable[[], list[Score]]:
        """Start scoring, and return a function that waits for the scores."""
        count = len(call.texts)
        if count == 0:
            return lambda: []
        jobs = []
        for spec, name in zip(self._config.fn, self.names, strict=True):
            adapted = _adapt_call(spec, call, row)
            if adapted is None:
                continue
            parts = [range(count)]
            if self._traits(spec).is_by_sample:  # so that a hopeless completion costs only its own reward
                parts = [range(index, index + 1) for index in range(count)]
            for samples in parts:
                outcome = self._threads_for(spec).submit(self._call_with_retries, spec, adapted.part(samples), row)
                jobs.append(_Job(name, spec in built_in.NAMES, samples, outcome))
        return lambda: self._collect(jobs, count, row)

    def blank(self) -> Score:
        """Make the score of a sample to which no function applies."""
        return Score(parts=dict.fromkeys(self.names, math.nan), errors=[] if self._may_fail else None)

    @property
    def _may_fail(self) -> bool:
        return self._config.on_error == "missing"

    @property
    def _weights(self) -> tuple[float, ...]:
        return self._config.weights or (1.0,) * len(self.names)

    def _check_tests(self, row: Row, shown: str) -> None:
        process = os.getpid()
        if process not in self._row_checkers:
            self._row_checkers[process] = code.Grader(self._config)
        try:
            self._row_checkers[process].check_row(row.fields, row.index, shown)
        except code.Unscorable as error:
            raise Unusable(str(error)) from None
        except code.BadTests as error:
            raise UsageError(f"{row.place}: --reward.fn code cannot score this row: {error}") from None

    def _close_row_checker(self) -> None:
        if os.getpid() in self._row_checkers:
            self._row_checkers[os.getpid()].sandbox.close()

    def _traits(self, spec: str) -> Traits:
        self.load()
        return self._workers[0].traits[spec]

    def _threads_for(self, spec: str) -> ThreadPoolExecutor:
        """Return the threads that wait for this function's calls. This starts an async function's process."""
        config = self._config
        if not self._traits(spec).is_async:
            return self._threads
        if spec not in self._async:
            worker = AsyncWorker(spec, config.keywords, self.sources, config.timeout)
            self._async[spec] = _AsyncFunction(worker, ThreadPoolExecutor(config.concurrency, "async reward"))
        return self._async[spec].threads

    def _with_worker[T](self, action: Callable[[Worker], T]) -> T:
        worker = self._idle.get()
        try:
            return action(worker)
        finally:
            self._idle.put(worker)

    def _call_with_retries(self, spec: str, call: Call, row: Row) -> _Outcome:
        outcome = self._attempt(spec, call, row)
        for retry in range(self._config.retries):
            if not isinstance(outcome, _Failure) or self._ending.wait(2**retry):
                break
            outcome = self._attempt(spec, call, row)
        if isinstance(outcome, _Failure) and not self._may_fail:
            raise RunError(outcome.message)
        return outcome

    def _attempt(self, spec: str, call: Call, row: Row) -> _Outcome:
        try:
            if spec in self._async:
                with contextlib.suppress(Stalled):
                    return self._async[spec].worker.score(call)
                if not self._ending.is_set():
                    _say_once(f"warning: --reward.fn {spec} blocked its event loop or died; now each call has a worker")
            return self._with_worker(lambda worker: worker.score(spec, call, self._seconds_for(spec)))
        except TimeoutError:
            return _Timeout()
        except WorkerError as error:
            return _Failure(f"--reward.fn {spec} failed on {row.place}: {error}")

    def _seconds_for(self, spec: str) -> float:
        if spec == "code":  # which limits the time of each test itself
            return TIMEOUT_SECONDS
        if spec in graders.BUILT_IN:
            return min(self._config.timeout, graders.SECONDS_PER_COMPLETION)
        return self._config.timeout

    def _collect(self, jobs: list[_Job], count: int, row: Row) -> list[Score]:
        """Wait for all jobs, and combine their outcomes into one score for each completion."""
        scores = [self.blank() for _ in range(count)]
        for job in jobs:
            _record_outcome(job, [scores[index] for index in job.samples])
        for score in scores:
            weighted = zip(self._weights, score.parts.values(), strict=True)
            terms = [weight * part for weight, part in weighted if not math.isnan(part)]
            if not terms or score.lacks_a_part:
                continue
            if math.isinf(sum(abs(term) for term in terms)):
                raise RunError(f"the weighted sum of the rewards for {row.place} overflows: {score.parts}")
            score.total = math.fsum(terms)
        return scores


def _record_outcome(job: _Job, scores: list[Score]) -> None:
    """Wait for one call, and add its outcome to the scores of its completions."""
    outcome = job.outcome.result()
    for index, score in enumerate(scores):
        if isinstance(outcome, _Timeout):
            score.timeouts += 1
            score.lacks_a_part = True
        elif isinstance(outcome, _Failure):
            score.errors = [*(score.errors or ()), outcome.message]
            score.lacks_a_part = True
        else:
            score.parts[job.name] = outcome.rewards[index]
            if job.is_built_in and math.isnan(outcome.rewards[index]):
                score.lacks_a_part = True
            score.extras |= {column: values[index] for column, values in outcome.extras.items()}
            if index == 0:  # the metrics belong to the call, and count once
                score.metrics += outcome.metrics


def _applies(spec: str, fields: Fields) -> bool:
    return spec not in built_in.NAMES or built_in.applies(spec, fields)


def _adapt_call(spec: str, call: Call, row: Row) -> Call | None:
    """Give a built-in function the whole row, with its prompt. Returns None if it does not apply."""
    if spec not in built_in.NAMES:
        return _with_decoded_pictures(call, row)
    fields = call.columns | row.fields
    if not built_in.applies(spec, fields):
        return None
    return replace(call, columns=fields)


def _with_decoded_pictures(call: Call, row: Row) -> Call:
    """Return the call as a user's function gets it, with PIL images."""
    call = replace(call, columns=fields_for_users(call.columns, row.pictures))
    if call.episodes is not None:
        episodes = [(messages_for_users(first), messages_for_users(rest)) for first, rest in call.episodes]
        call = replace(call, episodes=episodes)
    if isinstance(call.prompt, str):
        return replace(call, prompt=PICTURE_MARK.sub("<image>", call.prompt))
    return replace(call, prompt=messages_for_users(call.prompt))


def _metric_names(config: RewardConfig) -> list[str]:
    """Name each function for its metric `reward/NAME`. A name that is taken gets the function's position added."""
    taken = set(_TAKEN_NAMES)
    if config.model:
        taken.add("model")
    if config.on_error == "missing":
        taken.add("errors")
    names = []
    for position, spec in enumerate(config.fn, 1):
        name = spec.rpartition(":")[2]
        if name in taken:
            name = f"{name}_{position}"
        names.append(name)
        taken.add(name)
    return names
