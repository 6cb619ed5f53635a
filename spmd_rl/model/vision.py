"""How a family sees: where its vision tower lies, and what a picture's tokens mean to its text model."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedConfig

from spmd_rl.model.read import StoredWeights, with_prefix

if TYPE_CHECKING:  # importing it takes seconds, which a check of the inputs need not wait for
    from transformers import PreTrainedModel

TRAINED_TOWER = "tower."  # how the names of a trained tower's weights begin in our checkpoints, which hold them flat


@dataclass(frozen=True)
class Vision:
    """The tower is transformers' base model without its text model, and its weights have their names in that."""

    config: PreTrainedConfig  # the complete model's
    prefixes: dict[str, str]  # how the names of the tower's weights begin, and what the files have for that
    patches_per_token: int
    former_names: dict[str, str] = field(default_factory=dict)  # how else they begin in files, and what we call that
    text_module: str = "language_model"
    batch_dim: int = 0  # along which the processor's tensors of several pictures are joined
    deep_layers: int = 0  # after each of so many first layers, a picture's tokens get a further feature added
    rope_axes: tuple[int, ...] = ()  # for each of RoPE's frequencies, the axis that turns it: time, row or column
    attends_both_ways: bool = False  # within a picture
    is_causal_in_full_layers: bool = False  # then it does so only in the layers with a window
    constants: tuple[str, ...] = ()  # the tower's stored buffers, which no training changes

    def attends_both_ways_with(self, window: int | None) -> bool:
        """Tell whether a picture's tokens all see each other in a layer with this window."""
        return self.attends_both_ways and (window is not None or not self.is_causal_in_full_layers)

    def skeleton(self, dtype: torch.dtype = torch.float32) -> "PreTrainedModel":
        """Build the tower on the meta device, where it takes no memory."""
        from transformers import AutoModel  # noqa: PLC0415 - only a run with pictures needs transformers' models

        with torch.device("meta"):
            tower = AutoModel.from_config(copy.deepcopy(self.config), dtype=dtype, attn_implementation="sdpa")
        setattr(tower, self.text_module, None)
        return tower

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        """The shape of each of the tower's weights."""
        return {name: weight.shape for name, weight in self.skeleton().named_parameters()}

    @property
    def stored_constants(self) -> dict[str, str]:
        """The tower's own name of each of the `constants`, by its name in the files."""
        return {with_prefix(name, self.prefixes): name for name in self.constants}

    def is_in_tower(self, stored_name: str) -> bool:
        """Tell whether this is one of the tower's weights. A constant is not, and only passes through to an export."""
        has_prefix = stored_name.startswith((*self.prefixes.values(), *self.former_names))
        return has_prefix and stored_name not in self.stored_constants

    def from_files(self, stored: StoredWeights) -> StoredWeights:
        """Return the tower's tensors among those of the files, under the tower's own names."""
        prefixes = {theirs: ours for ours, theirs in self.prefixes.items()} | self.former_names
        return stored.chosen(self.is_in_tower).renamed(lambda name: with_prefix(name, prefixes))

    def to_files(self, tower: StoredWeights) -> StoredWeights:
        return tower.renamed(lambda name: with_prefix(name, self.prefixes))


def interleaved_axes(sections: Sequence[int], frequencies: int) -> tuple[int, ...]:
    """Time, row and column take turns, until the last two have had as many frequencies as their sections say."""
    axes = []
    for frequency in range(frequencies):
        turn, axis = divmod(frequency, 3)
        axes.append(axis if turn < sections[axis] else 0)
    return tuple(axes)


def sectioned_axes(sections: Sequence[int]) -> tuple[int, ...]:
    """Time, row and column have one run of frequencies each."""
    return tuple(axis for axis, size in enumerate(sections) for _ in range(size))
