"""The vision towers of a run's models on one rank."""

from collections.abc import Hashable

import torch

from spmd_rl.compat import fused_tower_rope
from spmd_rl.data.picture_processor import PictureProcessor
from spmd_rl.inputs.common import ModelInputs
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.tower import Tower
from spmd_rl.plan.towers import count_parameters, kept_tokens, tower_key


class Towers:
    """Models that start from the same files share a frozen tower, and so each picture's embeddings."""

    def __init__(self, inputs: ModelInputs, device: torch.device) -> None:
        self._inputs = inputs
        self._device = device
        self._towers: dict[Hashable, Tower] = {}

    def of_policy(self) -> Tower | None:
        """Return the tower that the policy's trainer and the generator have in common."""
        return self.of(self._inputs.model, self._inputs.model.options.train_vision)

    def of(self, model: Pretrained, trains: bool = False) -> Tower | None:
        """Return None if the run cannot meet pictures, or the model cannot see them."""
        workload = self._inputs.workload
        if not workload.picture_tokens or not model.sees_pictures:
            return None
        key = tower_key(model, trains)
        if key not in self._towers:
            fused_tower_rope.apply(model.model_type)
            self._towers[key] = Tower(model, self._device, PictureProcessor(model).pixels, kept_tokens(model, workload))
        return self._towers[key]

    def clear(self) -> None:
        self._towers.clear()


def describe_tower(policy: Pretrained) -> str:
    """Say whether the tower trains, since other frameworks train it by default."""
    tower = f"the tower ({count_parameters(policy) / 1e6:.3g}M parameters)"
    if policy.options.train_vision:
        return f"{tower} trains too"
    return f"{tower} is frozen; --model.train-vision trains it too"
