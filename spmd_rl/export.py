"""Writes a checkpoint as a Hugging Face folder, whatever layout trained it. It builds no model and needs no GPU.

launch/run export --checkpoint runs/grpo --output-dir my-model
"""

import json
import os
import shutil
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from spmd_rl import cli
from spmd_rl.checkpoints import Checkpoint
from spmd_rl.errors import RunError, UsageError
from spmd_rl.folder import RunFolder
from spmd_rl.terminal import say

if TYPE_CHECKING:
    import torch

_WEIGHT = "weight/"
_BYTES_AT_ONCE = 2**30


@dataclass(frozen=True)
class ExportConfig:
    """Write a checkpoint as a Hugging Face folder."""

    checkpoint: str
    """A checkpoint's folder, such as RUN/checkpoints/best, or a run's folder for its newest."""
    output_dir: str
    """The folder to create."""
    dtype: Literal["auto", "bf16", "fp32"] = "auto"
    """Type of the weights; auto is the one that they were trained in. fp32 gives the optimizer's own."""


def export(config: ExportConfig) -> None:
    """Not collective: under torchrun, the first rank does it all."""
    if os.environ.get("RANK", "0") != "0":
        return
    checkpoint, target = _find(Path(config.checkpoint).expanduser()), Path(config.output_dir).expanduser().absolute()
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise UsageError(f"--output-dir {config.output_dir} exists and is not an empty folder")
    import torch

    from spmd_rl.hf_folder import write_weights

    partial = target.with_name(f"{target.name}.partial-{os.getpid()}")
    try:
        shutil.copytree(checkpoint.model_files, partial)
        settings = json.loads((partial / "config.json").read_bytes())
        settings["dtype"] = {"auto": settings["dtype"], "bf16": "bfloat16", "fp32": "float32"}[config.dtype]
        (partial / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
        dtype = getattr(torch, settings["dtype"])
        write_weights(((name, weight.to(dtype)) for name, weight in stored_tensors(checkpoint, _WEIGHT)), partial)
        partial.rename(target)
    except OSError as error:
        raise RunError(f"could not export {checkpoint.path} to {config.output_dir}: {error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    say(f"saved     step {checkpoint.step} as {config.output_dir}")


def stored_tensors(checkpoint: Checkpoint, prefix: str) -> Iterator[tuple[str, "torch.Tensor"]]:
    """The checkpoint's whole tensors whose keys have this prefix, a few at a time."""
    import torch
    from torch.distributed import checkpoint as dcp

    reader = dcp.FileSystemReader(checkpoint.state)
    entries: dict[str, Any] = reader.read_metadata().state_dict_metadata
    left = sorted((key for key in entries if key.startswith(prefix)), reverse=True)
    while left:
        tensors, size = {}, 0
        while left and size < _BYTES_AT_ONCE:
            key = left.pop()
            tensors[key] = torch.empty(entries[key].size, dtype=entries[key].properties.dtype)
            size += tensors[key].nbytes
        try:
            with warnings.catch_warnings(action="ignore"):  # that there is no process group
                dcp.load(tensors, storage_reader=reader, no_dist=True)
        except dcp.CheckpointException as error:
            raise OSError(f"it is damaged ({error.failures[0][0]})") from None
        yield from ((key.removeprefix(prefix), tensor) for key, tensor in tensors.items())


def _find(path: Path) -> Checkpoint:
    if (path / "checkpoint.json").exists():
        return Checkpoint.read(path.resolve())
    if (newest := RunFolder(str(path)).checkpoints.newest()) is None:
        raise UsageError(f"--checkpoint {path} is neither a checkpoint nor a run's folder that has one")
    return newest


def options(args: list[str]) -> ExportConfig:
    return cli.parse_flags(ExportConfig, args, "export")


if __name__ == "__main__":
    cli.run(lambda: export(options(sys.argv[1:])))
