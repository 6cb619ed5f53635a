"""What the cache keeps for the layers with a sliding window."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from spmd_rl.model.architecture import KV_BLOCK_TOKENS, Architecture, pad_into_groups

# A window may begin within a block, and a block is given back only with the next that is taken, up to two strides late.
_SLACK_TOKENS = 2 * KV_BLOCK_TOKENS


@dataclass(frozen=True)
class CachedWindows:
    """The shares are of a token's values in all layers. With vLLM's padding, they may add up to more than 1."""

    tokens: int  # the most that a decoding sequence holds in a layer with a window
    window_share: float  # the layers that give back what has left their window
    complete_share: float  # the layers that keep all tokens

    def count(self, tokens: ArrayLike, within_windows: ArrayLike) -> NDArray[np.float64]:
        """Return the room for so many tokens, in tokens of all layers, if the windows hold only some of them."""
        kept = np.minimum(tokens, within_windows)
        return np.multiply(self.complete_share, tokens) + self.window_share * kept


def cached_windows(model: Architecture, longest: int) -> CachedWindows:
    """Say what an engine for sequences of up to `longest` tokens keeps. Without a gain, every layer keeps all."""
    keeping_all = CachedWindows(longest, window_share=0, complete_share=1)
    windows = [block.windows[layer] for layer, block in model.attentions_with_cache.items()]
    sizes = [window for window in windows if window]
    complete = len(windows) - len(sizes)
    if not sizes or (model.experts and not complete):  # routes are recorded under the slots of a complete layer
        return keeping_all

    window_layers, complete_layers = pad_into_groups(len(sizes), complete)
    values = [block.cached_values for block in model.attentions_with_cache.values()]
    has_window = [bool(window) for window in windows]
    values_by_kind = dict(zip(has_window, values, strict=True))
    keeping_windows = CachedWindows(
        tokens=max(sizes) + _SLACK_TOKENS * max(values) // values_by_kind[True],  # narrower layers have longer blocks
        window_share=window_layers * values_by_kind[True] / sum(values),
        complete_share=complete_layers * values_by_kind.get(False, 0) / sum(values),
    )
    if keeping_windows.count(longest, keeping_windows.tokens) >= longest:
        return keeping_all
    return keeping_windows
