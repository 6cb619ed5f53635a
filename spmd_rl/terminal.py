"""The user's terminal: our own lines reach it, and the libraries' output goes to a file."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_terminal: TextIO | None = None  # set while the standard streams lead to a file


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that it cannot command a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(text: str) -> None:
    """Show a line to the user. Every rank may call this; the first one speaks."""
    if os.environ.get("RANK", "0") == "0":
        print(printable(text), flush=True)
        if _terminal is not None:
            print(printable(text), file=_terminal, flush=True)


def stream() -> TextIO | None:
    """The terminal, if the standard streams lead elsewhere at present."""
    return _terminal


@contextlib.contextmanager
def noise_to(log: Path) -> Iterator[None]:
    """Send standard output and error to `log`, those of C libraries and child processes too."""
    global _terminal
    originals = os.dup(1), os.dup(2)
    debugger = sys.breakpointhook

    def lead_to(stdout: int, stderr: int) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)

    def debug_on_terminal(*args: Any, **kwargs: Any) -> Any:
        lead_to(*originals)
        return debugger(*args, **kwargs)

    with log.open("ab") as file, os.fdopen(originals[0], "w", errors="backslashreplace") as _terminal:
        lead_to(file.fileno(), file.fileno())
        sys.breakpointhook = debug_on_terminal
        try:
            yield
        finally:
            sys.breakpointhook, _terminal = debugger, None
            lead_to(*originals)
            os.close(originals[1])
