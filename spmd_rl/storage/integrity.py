"""Whether a checkpoint's files still hold what was written.

Each stored tensor is a zip record with a CRC of its own, which torch never looks at. The checkpoint's manifest has
the CRCs of all other files.
"""

import io
import json
import pickle
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_THREADS = 8


def checksums(folder: Path) -> dict[str, int]:
    files = (file for file in sorted(folder.rglob("*")) if file.is_file() and file.suffix != ".distcp")
    return {str(file.relative_to(folder)): zlib.crc32(file.read_bytes()) for file in files}


def damage(folder: Path, sums: dict[str, int], prefix: str = "", part: int = 0, parts: int = 1) -> str | None:
    """What is wrong, if anything. Of the tensors whose names begin with `prefix`, it reads one of several `parts`."""
    name = "state/.metadata"
    try:
        if lacking := _lacking(folder, sums):
            return f"{lacking} is missing"
        for name, wanted in sums.items():
            if zlib.crc32((folder / name).read_bytes()) != wanted:
                return f"{name} fails its checksum"
        for name in () if sums else (str(file.relative_to(folder)) for file in folder.glob("*/*.json")):
            json.loads((folder / name).read_bytes())
        records = []
        # Only a resume needs a further model, such as a critic.
        for name in ["state/.metadata", *(x for x in sums if fnmatch(x, "state/*/.metadata") and not prefix)]:
            with (folder / name).open("rb") as file:
                places = _Plainly(file).load().state["storage_data"]
            own = (place.state for index, place in places.items() if index.state["fqn"].startswith(prefix))
            records += [(name.removesuffix(".metadata") + record["relative_path"], record) for record in own]
    except Exception as error:  # a damaged pickle may raise anything
        return f"{name} cannot be read: {error}"
    with ThreadPoolExecutor(_THREADS) as threads:
        found = threads.map(lambda record: _damage_of(folder, *record), records[part::parts])
        return next(filter(None, found), None)


def _lacking(folder: Path, sums: dict[str, int]) -> str | None:
    """Release 4aa353e stored no `sums`, and so no list of files."""
    vocabulary = next((name for name in VOCABULARY_FILES if (folder / "model" / name).exists()), VOCABULARY_FILES[0])
    usual = "state/counts.json", "model/config.json", "model/tokenizer_config.json", f"model/{vocabulary}"
    return next((name for name in sums or usual if not (folder / name).is_file()), None)


def _damage_of(folder: Path, name: str, record: dict[str, Any]) -> str | None:
    try:
        with (folder / name).open("rb") as file:
            file.seek(record["offset"])
            content = file.read(record["length"])
        if len(content) < record["length"]:
            return f"{name} is cut short"
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            is_good = archive.testzip() is None and len(archive.namelist()) > 0
    except OSError as error:
        return f"{name} cannot be read: {error}"
    except Exception:  # and so may a damaged zip
        is_good = False
    return None if is_good else f"{name} fails its checksum at byte {record['offset']:,}"


class _Plain:
    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Plainly(pickle.Unpickler):
    """Reads torch's index of the records without importing torch, or running anything that the file names."""

    def find_class(self, module: str, name: str) -> type:
        return _Plain
