"""Reasons to save and stop before the last step: a signal, or a time limit."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Iterator

import psutil

_PR_SET_PDEATHSIG = 1
_SAFETY_FACTOR = 2
_LEAST_RESERVE = 0.02  # of the time limit, for a first save, whose length is not known


class Stop:
    """What one rank knows. The ranks compare notes after each step. It listens for SIGUSR1 from the start."""

    def __init__(self, time_limit: float | None) -> None:
        self._time_limit, self._born = time_limit, psutil.Process().create_time()
        self._longest = {"step": 0.0, "save": 0.0}
        self._signal: signal.Signals | None = None
        signal.signal(signal.SIGUSR1, self._note)

    @contextlib.contextmanager
    def on_sigterm(self) -> Iterator[None]:
        """For while there is something to lose. After a failure it kills again, as torchrun expects."""
        before = signal.signal(signal.SIGTERM, self._note)
        try:
            yield
        except BaseException:
            signal.signal(signal.SIGTERM, before)
            raise

    @contextlib.contextmanager
    def timing(self, part: str) -> Iterator[None]:
        start = time.time()
        yield
        self._longest[part] = max(self._longest[part], time.time() - start)

    def reason(self) -> str | None:
        if self._signal is not None:
            return self._signal.name
        if self._time_limit is None or not self._longest["step"]:  # a run that took no step would never get on
            return None
        saving = max(self._longest["save"], _LEAST_RESERVE * self._time_limit)
        needed = _SAFETY_FACTOR * (self._longest["step"] + saving)
        return "--checkpoint.time-limit" if time.time() + needed > self._born + self._time_limit else None

    def _note(self, number: int, _: object) -> None:
        self._signal = signal.Signals(number)


def die_with_torchrun() -> None:
    """torchrun starts each rank in a session of its own, where it would outlive a SIGKILL and keep the folder."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
