"""The memory savings that are left when memory runs out in spite of the plan."""

from dataclasses import replace
from typing import NamedTuple

from spmd_rl.config import TrainConfig
from spmd_rl.plan.memory import FEWEST_TOKENS
from spmd_rl.plan.residents import RECOMPUTE

_LAST_RESORT_TOKENS = 256


class Saving(NamedTuple):
    config: TrainConfig  # with the saving applied
    description: str


def next_saving(config: TrainConfig, user_config: TrainConfig, longest: int, trains: bool) -> Saving | None:
    """Return the cheapest saving that the user's options leave open. A micro-batch must hold the `longest` sequence."""

    def halve_micro_batch(floor: int) -> Saving | None:
        tokens = config.micro_batch_tokens or 0
        fewer = max(tokens // 2, floor, longest)
        if user_config.micro_batch_tokens is not None or fewer >= tokens:
            return None
        return Saving(replace(config, micro_batch_tokens=fewer), f"micro-batches of {fewer} tokens")

    if trains and user_config.keep_logits is None and config.keep_logits:
        return Saving(replace(config, keep_logits=False), "no logits kept")
    if user_config.keep_fp8_weights is None and config.keep_fp8_weights:
        return Saving(replace(config, keep_fp8_weights=False), "no FP8 weights kept")
    smaller = halve_micro_batch(FEWEST_TOKENS)
    if smaller is not None:
        return smaller
    if trains and user_config.recompute is None and not config.recompute:
        return Saving(replace(config, recompute=True), RECOMPUTE)
    return halve_micro_batch(_LAST_RESORT_TOKENS)
