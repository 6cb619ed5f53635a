"""Writes a checkpoint as a Hugging Face folder, whatever layout trained it. It builds no model and needs no GPU.

launch/run export --checkpoint runs/grpo --output-dir my-model
"""

import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from spmd_rl import cli
from spmd_rl.checkpoints import Checkpoint
from spmd_rl.errors import RunError, UsageError
from spmd_rl.terminal import say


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
    checkpoint, target = (
        Checkpoint.at(Path(config.checkpoint).expanduser()),
        Path(config.output_dir).expanduser().absolute(),
    )
    if checkpoint is None:
        raise UsageError(f"--checkpoint {config.checkpoint} is neither a checkpoint nor a run's folder that has one")
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise UsageError(f"--output-dir {config.output_dir} exists and is not an empty folder")
    import torch

    from spmd_rl.hf_folder import write_weights
    from spmd_rl.weights import StoredWeights

    partial = target.with_name(f"{target.name}.partial-{os.getpid()}")
    try:
        shutil.copytree(checkpoint.model_files, partial)
        settings = json.loads((partial / "config.json").read_bytes())
        settings["dtype"] = {"auto": settings["dtype"], "bf16": "bfloat16", "fp32": "float32"}[config.dtype]
        (partial / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
        dtype = getattr(torch, settings["dtype"])
        weights = StoredWeights.of_checkpoint(checkpoint.state)
        write_weights(((name, weight.to(dtype)) for name, weight in weights.items()), partial)
        partial.rename(target)
    except OSError as error:
        raise RunError(f"could not export {checkpoint.path} to {config.output_dir}: {error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    say(f"saved     step {checkpoint.step} as {config.output_dir}")


def options(args: list[str]) -> ExportConfig:
    return cli.parse_flags(ExportConfig, args, "export")


if __name__ == "__main__":
    cli.run(lambda: export(options(sys.argv[1:])))
