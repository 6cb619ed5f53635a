"""The options of an export."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ExportConfig:
    """Write a checkpoint as a Hugging Face folder."""

    checkpoint: str
    """A checkpoint's folder, such as RUN/checkpoints/best, a run's folder for its newest, or a quantized RUN/hf."""
    output_dir: str
    """The folder to create."""
    dtype: Literal["auto", "bf16", "fp32"] = "auto"
    """Type of the weights; auto is the one that they were trained in. fp32 gives the optimizer's own."""
    weights: Literal["auto", "packed", "rounded", "original"] = "auto"
    """Of a quantized run: packed for serving, Q(W) in plain floats, or W. auto packs whenever the run was quantized."""
