"""A clone that was made without Git LFS has a small pointer in the place of each large file."""

from pathlib import Path

from spmd_rl.errors import UsageError

_POINTER = b"version https://git-lfs"


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_POINTER)) == _POINTER


def refuse_lfs_pointer(path: Path) -> None:
    if is_lfs_pointer(path):
        raise UsageError(f"{path} is a Git LFS pointer, and not the file itself; run `git lfs pull`")
