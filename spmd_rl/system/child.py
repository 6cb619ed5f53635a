"""Processes that run users' code for a rank, and that it can kill."""

import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from spmd_rl.errors import UsageError
from spmd_rl.system import terminal

SECONDS_TO_LOAD = 600.0


def spawn(module: str) -> tuple[subprocess.Popen[bytes], Connection]:
    """Run the module's `serve(descriptor)` in a new process, with the other end of the connection."""
    ours, theirs = Pipe()
    with theirs:  # not multiprocessing: a fork of a rank is unsafe, and a spawn would import its main module again
        process = subprocess.Popen(
            [sys.executable, "-c", f"from {module} import serve; serve({theirs.fileno()})"],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=terminal.stream(),  # what a user's code prints is not a library's noise
            stderr=terminal.stream(),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
    return process, ours


def leave_signals_to_the_rank() -> None:
    """It may finish its step. Not SIG_IGN, which the programs that a user's code starts would inherit."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)


def attempt(function: Callable[..., Any], *args: Any) -> tuple[str | None, Any]:
    """What went wrong, or else None, and the result."""
    try:
        return None, function(*args)
    except UsageError as error:
        return str(error), None
    except Exception:
        return "\n" + traceback.format_exc(), None
    finally:
        sys.stdout.flush()
