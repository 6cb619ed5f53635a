"""The GPUs that a dry run can estimate times for."""

from dataclasses import dataclass

import torch

from spmd_rl.config import PlanConfig


@dataclass(frozen=True)
class Card:
    """The maker's figures for a card's SXM form."""

    name: str
    gib: float  # of memory. An H100's is what CUDA reports, and an A100 is taken to have as much
    flops: float  # of dense products in 16 bits
    bandwidth: float  # of its memory, in bytes a second
    host_link: float  # the bytes a second that it really exchanges with pinned host memory, one way at a time
    has_fp8: bool = True

    @property
    def two_way_host_link(self) -> float:
        """The bytes a second each way, while the link carries both at once. The share is that of an H100."""
        return 0.55 * self.host_link


CARDS = {
    "a100": Card("A100", 79.2, 312e12, 2.04e12, 20e9, has_fp8=False),
    "h100": Card("H100", 79.2, 989e12, 3.35e12, 40e9),
    "h200": Card("H200", 140, 989e12, 4.8e12, 40e9),
    "b200": Card("B200", 179, 2250e12, 7.7e12, 40e9),
}


def choose_card(plan: PlanConfig) -> Card:
    """Return the card of --plan.card, or else this machine's if it is known, or else an H100."""
    if plan.card != "auto":
        return CARDS[plan.card]
    if torch.cuda.is_available():
        for card in CARDS.values():
            if card.name in torch.cuda.get_device_name():
                return card
    return CARDS["h100"]
