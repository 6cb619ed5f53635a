"""Spreads work of our own over a rank's share of the cores, before the rank has joined the others."""

import collections
import gc
import itertools
import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

from spmd_rl.system.stopping import die_with_parent

_MOST_FORKS = 8  # one process cannot feed more
_function: Callable[[Any], Any]  # in a fork


def own_cores(ranks: int = 1) -> int:
    """The share of this many of the node's ranks."""
    return max(len(os.sched_getaffinity(0)) * ranks // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)


def mapped[T, R](function: Callable[[T], R], items: Iterable[T], alone: int) -> Iterator[R]:
    """As `map`, with its errors in the same order. Only for more than `alone` items are there any forks."""
    items, count = iter(items), min(own_cores(), _MOST_FORKS)
    yield from map(function, itertools.islice(items, alone if count > 1 else None))
    pending = collections.deque[Future[R]]()
    with ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _begin, (function,)) as forks:
        while True:
            try:
                item = next(items)
            except Exception as end:
                yield from (future.result() for future in pending)
                if isinstance(end, StopIteration):
                    return
                raise
            with warnings.catch_warnings(action="ignore"):  # of forking beside threads, whose locks `function` avoids
                pending.append(forks.submit(_call, item))
            if len(pending) > 2 * count:
                yield pending.popleft().result()


def _begin(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads have stayed behind
    gc.freeze()
    gc.set_threshold(100_000)  # by default it would search through each item's objects many times


def _call(item: Any) -> Any:
    return _function(item)
