"""Whether anything that a run has started is still there. All of it inherits a mark in its environment."""

import contextlib
import time

import psutil

MARK = "STARTED_BY_TEST"
_OUR_OWN = ("multiprocessing.forkserver", "multiprocessing.resource_tracker")  # which `ranks` keeps for later tests


def assert_none_left(mark, seconds=10):
    deadline = time.monotonic() + seconds
    while (left := dict(_marked(mark))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for process in left:
        with contextlib.suppress(psutil.Error):
            process.kill()
    assert not left, f"still running: {list(left.values())}"


def _marked(mark):
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(MARK) == mark:
                command = " ".join(process.cmdline())
                if not any(name in command for name in _OUR_OWN):
                    yield process, command
