"""The options of quantization-aware training."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from spmd_rl.config.section import Section
from spmd_rl.config.values import bounded

FORMATS = ("nvfp4-w4a16", "nvfp4-w4a4", "fp8", "int4-w4a16")
WEIGHT_ONLY_FORMATS = ("nvfp4-w4a16", "int4-w4a16")


@dataclass(frozen=True)
class QuantConfig(Section):
    """Train the policy as it will be served. Routers, convolutions, embeddings and the head are never quantized."""

    section_name = "quant"

    format: str | None = None
    """`nvfp4-w4a16`, `nvfp4-w4a4`, `fp8`, `int4-w4a16`, or the path of a ModelOpt recipe. Unset: no quantization."""
    exclude: tuple[str, ...] = ()
    """The layers to keep unquantized, by parts of their Hugging Face or Megatron names: `layers.0`, `*_proj`."""
    spare_attention: bool = False
    """Keep attention unquantized, and in a hybrid model also the layer before each attention layer."""
    refresh_every: int = bounded(1, ge=1)
    """Recalibrate the weights' ranges every this many updates. In between, weights beyond the range are clipped."""
    calibration_data: str | None = None
    """The rows that calibrate the activations' ranges, in the forms of --data.train. Unset: the training rows."""
    calibration_rows: int = bounded(128, ge=1)
    """How many rows calibrate the activations' ranges."""

    def problems(self) -> Iterator[str]:
        if self.format is None:
            if self.exclude or self.spare_attention or self.calibration_data:
                yield "the other --quant options need a --quant.format"
        elif self.format not in FORMATS and not (self.format and Path(self.format).expanduser().exists()):
            yield f"--quant.format {self.format} is neither one of {', '.join(FORMATS)} nor a recipe's file"
