"""The measures that are left when memory runs out in spite of the plan."""

from dataclasses import replace

from spmd_rl.config import TrainConfig
from spmd_rl.plan.memory import FEWEST_TOKENS
from spmd_rl.plan.residents import RECOMPUTE

_SMALLEST_TOKENS = 256


def next_measure(now: TrainConfig, given: TrainConfig, longest: int, trains: bool) -> tuple[TrainConfig, str] | None:
    """The cheapest that the `given` options leave open, and its words. No budget cuts the `longest` sequence."""
    tokens = now.micro_batch_tokens or 0

    def smaller(floor: int) -> tuple[TrainConfig, str] | None:
        fewer = max(tokens // 2, floor, longest)
        is_open = given.micro_batch_tokens is None and fewer < tokens
        return (replace(now, micro_batch_tokens=fewer), f"micro-batches of {fewer} tokens") if is_open else None

    can_recompute = trains and given.recompute is None and not now.recompute
    recomputed = (replace(now, recompute=True), RECOMPUTE) if can_recompute else None
    if trains and given.keep_logits is None and now.keep_logits:
        return replace(now, keep_logits=False), "no logits kept"
    return smaller(FEWEST_TOKENS) or recomputed or smaller(_SMALLEST_TOKENS)
