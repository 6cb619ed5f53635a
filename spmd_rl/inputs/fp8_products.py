"""What `--train.products fp8` needs of the model, the other options and the GPU."""

import torch

from spmd_rl.config import RunConfig
from spmd_rl.errors import UsageError
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.fp8_products import ALIGNMENT, fp8_sites
from spmd_rl.plan.hardware import device_type
from spmd_rl.plan.number_types import FP8_CARDS, has_fp8


def check_fp8_products(config: RunConfig, policy: Pretrained) -> None:
    """Refuse the option where it cannot work."""
    if config.train.products != "fp8":
        if config.train.keep_fp8_weights:
            raise UsageError("--train.keep-fp8-weights needs --train.products fp8")
        return
    flag = "--train.products fp8"
    if policy.adapter is not None:
        raise UsageError(
            f"{flag} cannot go with an adapter (--lora.rank, --lora.adapter), which has a product of its own"
        )
    if config.quant.format:
        raise UsageError(f"{flag} cannot go with --quant.format: it would round the quantized values once more")
    is_gpu = device_type(config) == "cuda"
    if policy.dtype == torch.float16 or (is_gpu and policy.dtype != torch.bfloat16):
        raise UsageError(f"{flag} needs --model.dtype bf16")
    if is_gpu and not has_fp8(config):
        raise UsageError(f"{flag} needs {FP8_CARDS}")
    if not fp8_sites(policy, config.parallel.tp):
        raise UsageError(f"{flag} needs projections whose widths on a rank are multiples of {ALIGNMENT}")
