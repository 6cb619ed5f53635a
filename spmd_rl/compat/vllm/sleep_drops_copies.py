"""vLLM's sleep saves all of a model's tensors on the host but its parameters, which it expects to be written anew.

Our copy in int8 is written anew too. For 8 billion parameters, its way there and back took a third of a second.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker


def apply(worker: Worker, copies: Iterable[Tensor]) -> None:
    """Let this worker's sleep drop these tensors too."""
    addresses = {copy.untyped_storage().data_ptr() for copy in copies}
    find_parameters = worker._discardable_parameters
    worker._discardable_parameters = lambda model: find_parameters(model) | addresses
