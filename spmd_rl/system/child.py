"""Processes that run users' code for a rank. None of them, and nothing that they start, outlives it.

Each is forked by a keeper, which runs no user's code and adopts all orphans. When the process ends, the rank asks for
it, or the rank is gone, the keeper kills all that is left.
"""

import contextlib
import ctypes
import importlib
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import psutil

from spmd_rl.errors import UsageError
from spmd_rl.system import terminal
from spmd_rl.system.stopping import die_with_parent

SECONDS_TO_LOAD = 600.0
_SECONDS_TO_DIE = 5.0
_PR_SET_CHILD_SUBREAPER = 36
_SIGNAL_STATUS = 128  # a shell's status for a process that a signal killed is this plus the signal's number
# The folder does not stay on the path, since it may have all our other packages too.
_IMPORT_OUR_PACKAGE = "import sys; sys.path.insert(0, {folder!r}); import spmd_rl; del sys.path[0]; "


class Child:
    """Runs the module's `serve(connection)`, with the other end of this one's `connection`."""

    def __init__(self, module: str, python: str | None = None, variables: dict[str, str] | None = None) -> None:
        """Another `python` has its own packages, and only this one of ours. `variables` join the environment's."""
        self.connection, child_end = Pipe()
        descriptor = child_end.fileno()
        program = f"from {__name__} import run_keeper; run_keeper({module!r}, {descriptor})"
        environment = os.environ | _select_card() | (variables or {})
        if python is None:
            environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        else:
            program = _IMPORT_OUR_PACKAGE.format(folder=str(Path(__file__).parents[2])) + program
            environment["PATH"] = os.pathsep.join([str(Path(python).parent), *os.get_exec_path()])
        # Not multiprocessing: a fork of a rank is unsafe, and a spawn would import its main module again.
        with child_end:
            self._keeper = subprocess.Popen(
                [python or sys.executable, "-c", program],
                bufsize=0,
                pass_fds=[descriptor],
                stdin=subprocess.PIPE,
                stdout=terminal.stream(),  # what a user's code prints is not a library's noise
                stderr=terminal.stream(),
                env=environment,
                start_new_session=True,  # or a Ctrl-C would fail the step that the run wants to finish
            )

    def stop(self) -> None:
        """Kill the child and all that it has started, and return once they are gone. Any thread may call this."""
        assert self._keeper.stdin is not None
        with contextlib.suppress(BrokenPipeError, ValueError), self._keeper.stdin as lifeline:
            lifeline.write(b".")  # closing is not enough, since a fork of the rank may hold it too
        self._keeper.wait()

    def cause_of_death(self) -> str:
        """Say how the child has died. Call this once its connection has broken."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._keeper.wait(_SECONDS_TO_DIE)
        self.stop()
        status = self._keeper.returncode
        signal_number = status - _SIGNAL_STATUS
        if 0 < signal_number < 32:
            return f"died of {signal.Signals(signal_number).name}"
        return f"died with status {status}"


def _select_card() -> dict[str, str]:
    """Return the environment variables under which a process sees only this rank's GPU, as its device 0."""
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return {"CUDA_VISIBLE_DEVICES": str(local_rank), "LOCAL_RANK": "0"}
    cards = visible.replace(",", " ").split()
    if local_rank >= len(cards):
        return {"CUDA_VISIBLE_DEVICES": ""}
    return {"CUDA_VISIBLE_DEVICES": cards[local_rank], "LOCAL_RANK": "0"}


def run_keeper(module: str, descriptor: int) -> NoReturn:
    """Run the keeper: fork the child, and clean up after it. Exit with its status, as a shell would give it."""
    # The rank may finish its step. Not SIG_IGN, which the programs that a user's code starts would inherit.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    child = os.fork()
    if child == 0:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        serve(importlib.import_module(module).serve, Connection(descriptor))
    os.close(descriptor)

    def kill_when_told() -> None:
        os.read(0, 1)
        with contextlib.suppress(ProcessLookupError):  # it has just ended by itself
            os.kill(child, signal.SIGKILL)

    threading.Thread(target=kill_when_told, daemon=True).start()
    pid, wait_status = os.wait()
    while pid != child:  # an adopted orphan has ended
        pid, wait_status = os.wait()
    _kill_descendants()
    exit_code = os.waitstatus_to_exitcode(wait_status)
    if exit_code < 0:  # the number of the signal that killed it
        exit_code = _SIGNAL_STATUS - exit_code
    os._exit(exit_code)


def _kill_descendants() -> None:
    while True:  # they may start others meanwhile
        descendants = psutil.Process().children(recursive=True)
        if not descendants:
            return
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        os.wait()


def serve(function: Callable[[Connection], object], connection: Connection) -> NoReturn:
    """Run `function` as the whole life of a forked process, and exit without waiting for any thread that it starts."""
    try:
        die_with_parent()
        os.set_inheritable(connection.fileno(), False)  # a further process that held it would hide this one's death
        os.register_at_fork(after_in_child=connection.close)
        with contextlib.suppress(EOFError, ConnectionError):
            function(connection)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def attempt(function: Callable[..., Any], *args: object) -> tuple[str | None, Any]:
    """Call a user's function. Return (None, its result), or (what went wrong, None)."""
    try:
        return None, function(*args)
    except UsageError as error:
        return str(error), None
    except BaseException:  # sys.exit too
        return "\n" + traceback.format_exc(), None
    finally:
        sys.stdout.flush()
