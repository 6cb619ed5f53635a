"""Reads a model's files into the system's cache, while the process is busy with something else."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

_PIECE_BYTES = 2**26  # large, since after each the thread has to wait for the interpreter


@contextlib.contextmanager
def reading_ahead(files: list[Path]) -> Iterator[None]:
    """Read the files in a thread, for as long as the block lasts."""
    is_over = threading.Event()

    def read() -> None:
        piece = bytearray(_PIECE_BYTES)
        for file in files:
            with contextlib.suppress(OSError), file.open("rb", buffering=0) as stream:  # loading will name the fault
                while not is_over.is_set() and stream.readinto(piece):
                    pass

    threading.Thread(target=read, name="read-ahead", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
