"""Reads a run's thumbnails, for a page that holds them itself."""

import base64
import re
from collections.abc import Iterable
from pathlib import Path

THUMBNAILS = "thumbnails"  # the folder, within the run's
_KEY = re.compile(r"[0-9a-f]{32}")
_PAGE_BYTES = 8 * 2**20  # of one run's thumbnails


def read_thumbnails(run: Path, keys: Iterable[str]) -> dict[str, str]:
    """Return data URLs by key, for as many of the first keys as fit into a page."""
    urls = {}
    room = _PAGE_BYTES
    for key in dict.fromkeys(keys):
        file = run / THUMBNAILS / f"{key}.jpg"
        if _KEY.fullmatch(key) and file.is_file() and not file.is_symlink():
            room -= file.stat().st_size
            if room < 0:
                break
            urls[key] = f"data:image/jpeg;base64,{base64.b64encode(file.read_bytes()).decode()}"
    return urls
