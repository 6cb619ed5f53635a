"""Whether a checkpoint's files still hold what was written.

Each stored tensor is a zip record with a CRC of its own, which torch never looks at. The checkpoint's manifest has
the CRCs of all other files, and its own.
"""

import io
import mmap
import os
import pickle
import struct
import threading
import zipfile
import zlib
from collections.abc import Buffer
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from spmd_rl.storage import migration

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json")
_ONLY_FOR_RESUMING = ("state/*.npz", "state/counts.json", "state/patience.json", "state/own_state*", "state/*/*")
_THREADS = 12
_PIECE_BYTES = 2**23
# Of the header before a zip member's name, this reads the flags, and the lengths of that name and of the extra field.
_HEADER = struct.Struct("<6xH18xHH")
_thread = threading.local()


@dataclass(frozen=True)
class _Record:
    """Where one stored tensor lies."""

    file: str  # within the checkpoint
    offset: int
    length: int


def checksums(folder: Path) -> dict[str, int]:
    """Return the CRC of every file but those of the tensors, by its path within the folder."""
    files = [file for file in sorted(folder.rglob("*")) if file.is_file() and file.suffix != ".distcp"]
    return {str(file.relative_to(folder)): zlib.crc32(file.read_bytes()) for file in files}


def find_damage(folder: Path, sums: dict[str, int], prefix: str = "", part: int = 0, parts: int = 1) -> str | None:
    """Say what is wrong with a checkpoint, if anything.

    With a `prefix`, only the tensors whose names begin so are read, and no file that only a resume needs.
    Ranks share the work: each reads its `part` of `parts` of the tensors.
    """
    if prefix:
        sums = {name: crc for name, crc in sums.items() if not _is_only_for_resuming(name)}
    damage = _check_small_files(folder, sums)
    if damage is not None:
        return damage

    indexes = ["state/.metadata"]
    indexes += [name for name in sums if fnmatch(name, "state/*/.metadata")]  # of other models, such as a critic
    records = []
    for index in indexes:
        try:
            records += _read_index(folder, index, prefix)
        except Exception as error:  # a damaged pickle may raise anything
            return f"{index} cannot be read: {error}"

    with ThreadPoolExecutor(_THREADS, initializer=_make_buffer) as threads:
        for damage in threads.map(lambda record: _check_record(folder, record), records[part::parts]):
            if damage is not None:
                return damage
    return None


def _is_only_for_resuming(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in _ONLY_FOR_RESUMING)


def _make_buffer() -> None:
    """Each thread reads into one buffer, since fresh memory costs as much as the reading."""
    _thread.buffer = memoryview(mmap.mmap(-1, _PIECE_BYTES, mmap.MAP_PRIVATE))


def _check_small_files(folder: Path, sums: dict[str, int]) -> str | None:
    name = "the folder"
    try:
        if not sums:
            return migration.find_damage_without_checksums(folder)
        for name in sums:
            if not (folder / name).is_file():
                return f"{name} is missing"
        for name, checksum in sums.items():
            if zlib.crc32((folder / name).read_bytes()) != checksum:
                return f"{name} fails its checksum"
    except (OSError, ValueError) as error:
        return f"{name} cannot be read: {error}"
    return None


def _read_index(folder: Path, index: str, prefix: str) -> list[_Record]:
    """List the tensors in one of torch's `.metadata` files whose names begin with `prefix`."""
    with (folder / index).open("rb") as file:
        metadata = _StubUnpickler(file).load()
    records = []
    for tensor, location in metadata.state["storage_data"].items():
        if tensor.state["fqn"].startswith(prefix):
            name = index.removesuffix(".metadata") + location.state["relative_path"]
            records.append(_Record(name, location.state["offset"], location.state["length"]))
    return records


def _check_record(folder: Path, record: _Record) -> str | None:
    end = record.offset + record.length
    try:
        with (folder / record.file).open("rb", buffering=0) as whole:
            if os.fstat(whole.fileno()).st_size < end:
                return f"{record.file} is cut short"
            is_intact = _is_intact_archive(io.BufferedReader(_RecordFile(whole.fileno(), record)))
    except OSError as error:
        return f"{record.file} cannot be read: {error}"
    except Exception:  # a damaged zip may raise anything
        is_intact = False
    if not is_intact:
        return f"{record.file} fails its checksum at byte {record.offset:,}"
    return None


def _is_intact_archive(file: io.BufferedReader) -> bool:
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        if not members or min(member.header_offset for member in members) != 0:
            return False
        if not all(_has_its_checksum(archive, member, file) for member in members):
            return False
    import torch  # noqa: PLC0415 - the launcher imports this module, and does without torch

    file.seek(0)
    torch._C.PyTorchFileReader(file)  # it refuses more in an archive's directory than zipfile does
    return True


def _has_its_checksum(archive: zipfile.ZipFile, member: zipfile.ZipInfo, file: io.BufferedReader) -> bool:
    archive.open(member).close()  # which checks its header
    if member.compress_type != zipfile.ZIP_STORED or member.compress_size != member.file_size:
        return False
    if member.external_attr:  # with a folder's flag there, torch reads nothing, and returns uninitialized memory
        return False
    file.seek(member.header_offset)
    flags, name_length, extra_length = _HEADER.unpack(file.read(_HEADER.size))
    if flags != member.flag_bits:
        return False
    file.seek(name_length + extra_length, io.SEEK_CUR)
    buffer = _thread.buffer
    checksum = 0
    left = member.file_size
    while left:
        count = file.readinto(buffer[:left])
        if not count:
            return False
        checksum = zlib.crc32(buffer[:count], checksum)
        left -= count
    return checksum == member.CRC


class _RecordFile(io.RawIOBase):
    """One record, as if it were a whole file. An archive's offsets count from its own start.

    Only a read asks the system. Each such call hands Python's lock to and fro, which slows the run's own thread.
    """

    def __init__(self, descriptor: int, record: _Record) -> None:
        self._descriptor = descriptor
        self._record = record
        self._place = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        place = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._place, io.SEEK_END: self._record.length}[whence]
        if not 0 <= place <= self._record.length:
            raise ValueError("a place outside the record")
        self._place = place
        return place

    def readinto(self, buffer: Buffer, /) -> int:
        room = memoryview(buffer)[: self._record.length - self._place]
        count = os.preadv(self._descriptor, [room], self._record.offset + self._place)
        self._place += count
        return count


class _Stub:
    """Stands for any object in a pickle, and only keeps its state."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, state: object) -> None:
        self.state = state


class _StubUnpickler(pickle.Unpickler):
    """Reads torch's index of the records without importing torch, or running anything that the file names."""

    def find_class(self, module: str, name: str) -> type:
        return _Stub
