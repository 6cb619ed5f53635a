"""The options of an export."""

from dataclasses import dataclass
from typing import Literal

from spmd_rl.config.section import Section


@dataclass(frozen=True)
class ExportConfig(Section):
    """Write a checkpoint as a Hugging Face folder."""

    checkpoint: str
    """A checkpoint such as RUN/checkpoints/best, a quantized RUN/hf, an adapter, or RUN for its newest checkpoint."""
    output_dir: str
    """The folder to create."""
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """The dtype of the weights. auto is the one that they were trained in; fp32 gives the master weights."""
    weights: Literal["auto", "packed", "rounded", "original", "adapter"] = "auto"
    """Which weights to write. A quantized run has packed (auto), rounded for Q(W) in plain floats, and original for W.
    A LoRA run has the merged model (auto), and adapter."""
    base: str | None = None
    """The model that a LoRA run started from, if it has moved since."""
