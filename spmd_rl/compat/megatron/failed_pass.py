"""Megatron's layers keep tensors between the halves of their forward pass, and drop them at its end.

After a failure in between, such a tensor holds the activations of all earlier layers, and so the room to try again.
"""

from collections.abc import Iterable
from typing import Any


def forget(chunks: Iterable[Any]) -> None:
    for module in (module for chunk in chunks for module in chunk.modules()):
        if hasattr(module, "mlp_norm_manager"):
            module.attn_norm_manager = module.mlp_norm_manager = None
        if hasattr(module, "token_dispatcher"):
            module.token_dispatcher.probs = None
