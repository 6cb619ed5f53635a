"""What `--train.products fp8` needs of the model, the other options and the GPU."""

import torch

from spmd_rl.config import RunConfig
from spmd_rl.errors import UsageError
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.fp8_products import ALIGNMENT, fp8_sites
from spmd_rl.plan.hardware import device_type, plans_for_other_gpus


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
    if is_gpu and not _card_has_fp8(config):
        raise UsageError(f"{flag} needs a GPU such as the H100, H200 or B200")
    if not fp8_sites(policy, config.parallel.tp):
        raise UsageError(f"{flag} needs projections whose widths on a rank are multiples of {ALIGNMENT}")


def _card_has_fp8(config: RunConfig) -> bool:
    if plans_for_other_gpus(config):
        return config.plan.card != "a100"
    major, _ = torch.cuda.get_device_capability()
    return major in (9, 10)
