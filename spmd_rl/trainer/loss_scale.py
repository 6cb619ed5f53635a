"""In fp16 the loss is multiplied by a power of two, since a token's share of the gradient would else round to zero."""

from dataclasses import dataclass

_SHRINKING = 4  # a skipped update wastes its samples, so few must do
_UPDATES_BEFORE_DOUBLING = 200
_LARGEST = 2.0**32  # zero gradients never overflow, and would let it grow for ever


@dataclass
class LossScale:
    value: float = 0.0  # 0 until the first batch
    sound_updates: int = 0  # since it last changed

    def begin(self, tokens: int) -> None:
        """Choose the first value. A loss is a mean over its batch's `tokens`, so each gets a gradient near 1."""
        if not self.value:
            self.value = 2.0 ** tokens.bit_length()

    @property
    def can_shrink(self) -> bool:
        return self.value > 1

    def note_update(self, is_finite: bool) -> None:
        """Shrink after a gradient that has overflowed, and grow after many that have not."""
        if not is_finite:
            self.value = max(self.value / _SHRINKING, 1.0)
            self.sound_updates = 0
            return
        self.sound_updates += 1
        if self.sound_updates == _UPDATES_BEFORE_DOUBLING:
            self.value = min(self.value * 2, _LARGEST)
            self.sound_updates = 0
