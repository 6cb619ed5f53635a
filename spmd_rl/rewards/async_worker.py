"""A process in which an async reward function has many calls under way, on one event loop."""

import asyncio
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

from spmd_rl.rewards import functions
from spmd_rl.rewards.worker import WorkerError
from spmd_rl.system.child import SECONDS_TO_LOAD, Child, attempt
from spmd_rl.system.user_code import Sources, event_loop, hold_versions

_SECONDS_TO_CANCEL = 1.0


class Stalled(Exception):
    """The process has died, or its loop is blocked. Which call did that is unknown, so each must be made alone."""


class AsyncWorker:
    """Any thread may call its methods. Once it has stalled, it stays so."""

    def __init__(self, spec: str, keywords: dict[str, Any], sources: Sources, seconds: float) -> None:
        self._child, self._seconds, self._sending = Child(__name__), seconds, threading.Lock()
        self._numbers, self._is_over = itertools.count(), False
        self._loaded: Future[Any] = Future()
        self._waiting = {-1: self._loaded}
        self._child.connection.send((spec, keywords, dict(sources), seconds))
        threading.Thread(target=self._listen, name="reward answers", daemon=True).start()

    def score(self, call: functions.Call) -> functions.Result:
        """Raises TimeoutError if the call was cancelled for its time."""
        answer: Future[Any] = Future()
        try:
            self._loaded.result(SECONDS_TO_LOAD)
            with self._sending:
                self._waiting[number := next(self._numbers)] = answer
                if self._is_over:
                    raise Stalled
                self._child.connection.send((number, call))
            failure, result = answer.result(self._seconds + _SECONDS_TO_CANCEL)
        except OSError:  # TimeoutError is one
            self.close()
            raise Stalled from None
        if failure is not None:
            raise WorkerError(failure)
        if result is None:
            raise TimeoutError
        return result

    def close(self) -> None:
        self._child.stop()

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                number, answer = self._child.connection.recv()
                self._waiting.pop(number).set_result(answer)
        with self._sending:
            self._is_over = True
            for answer in self._waiting.values():
                answer.set_exception(Stalled())


class _Overdue(Exception):
    pass


def serve(connection: Connection) -> None:
    """Each call has a thread, which waits while the main one runs the loop."""
    spec, keywords, sources, seconds = connection.recv()
    hold_versions(sources)
    functions.prepare(spec, keywords, functools.partial(_on_the_loop, seconds))
    connection.send((-1, None))
    sending = threading.Lock()

    def scored(call: functions.Call) -> functions.Result | None:
        with contextlib.suppress(_Overdue):
            return functions.score(spec, call)
        return None

    def answer(number: int, call: functions.Call) -> None:
        outcome = attempt(scored, call)
        with sending:
            connection.send((number, outcome))

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                threading.Thread(target=answer, args=connection.recv(), daemon=True).start()

    threading.Thread(target=listen, daemon=True).start()
    with contextlib.suppress(SystemExit):  # the function's, which is reported when it is called alone
        event_loop().run_forever()


def _on_the_loop(seconds: float, function: Callable[..., Any]) -> Callable[..., Any]:
    async def timed(keywords: dict[str, Any]) -> Any:
        try:
            async with asyncio.timeout(seconds) as limit:
                result = function(**keywords)
                return await result if hasattr(result, "__await__") else result
        except TimeoutError as error:
            raise _Overdue if limit.expired() else error from None

    @functools.wraps(function)
    def waiting(**keywords: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(timed(keywords), event_loop()).result()

    return waiting
