"""A process that runs reward functions, so that one which hangs or crashes can be killed, from any thread."""

import contextlib
import faulthandler
import subprocess
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Any

from spmd_rl.errors import UsageError
from spmd_rl.rewards import functions
from spmd_rl.system.child import SECONDS_TO_LOAD, attempt, leave_signals_to_the_rank, spawn

_SECONDS_TO_OUTLIVE = 10.0  # past its limit, a worker whose parent is gone ends itself


class WorkerError(Exception):
    """A function raised, or its process died. The message is the traceback or the exit status."""


class Worker:
    """One process, started on first use and again after it was killed. Not for several threads at once."""

    def __init__(self, specs: Iterable[str]) -> None:
        self._specs = list(specs)
        self._process: subprocess.Popen[bytes] | None = None
        self.required_columns: dict[str, list[str]] = {}

    def start(self) -> None:
        """Start the process and load the functions in it, unless that is done."""
        if self._process is not None:
            return
        self._process, self._connection = spawn(__name__)
        for spec in self._specs:
            try:
                self.required_columns[spec] = self._run(SECONDS_TO_LOAD, functions.required_columns, spec)
            except (WorkerError, TimeoutError) as error:
                self.stop()
                raise UsageError(f"--reward.fn {spec} does not load: {error}") from None

    def score(self, spec: str, call: functions.Call, seconds: float) -> functions.Result:
        """Raises TimeoutError if the function takes more than `seconds`. Loading it does not count."""
        self.start()
        return self._run(seconds, functions.score, spec, call)

    def stop(self) -> int | None:
        """Kill the process and return its exit status. Any thread may call this."""
        process, self._process = self._process, None
        if process is None:
            return None
        process.kill()
        return process.wait()

    def _run[T](self, seconds: float, function: Callable[..., T], *args: Any) -> T:
        try:
            self._connection.send((seconds, function, args))
            answered = self._connection.poll(seconds)
            failure, value = self._connection.recv() if answered else (None, None)
        except (EOFError, OSError):
            raise WorkerError(f"its process died with status {self.stop()}") from None
        if not answered:
            self.stop()
            raise TimeoutError(f"no answer within {seconds:g} s")
        if failure is not None:
            raise WorkerError(failure)
        return value  # type: ignore[return-value]


def serve(descriptor: int) -> None:
    """The worker's main loop. It ends when the rank closes its end of the pipe, or dies."""
    leave_signals_to_the_rank()
    with Connection(descriptor) as connection, contextlib.suppress(EOFError, ConnectionError):
        while True:
            seconds, function, args = connection.recv()
            faulthandler.dump_traceback_later(seconds + _SECONDS_TO_OUTLIVE, exit=True)
            answer = attempt(function, *args)
            faulthandler.cancel_dump_traceback_later()
            connection.send(answer)
