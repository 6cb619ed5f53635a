"""Notices a model whose activations exceed fp16. No loss scale helps there."""

import torch
from megatron.core.utils import unwrap_model
from torch import Tensor

from spmd_rl.errors import RunError
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.system.distributed import Mesh
from spmd_rl.trainer.megatron.convert import Chunk


class OverflowWatch:
    """In fp16, it watches the last hidden states, which an overflow in any layer reaches."""

    def __init__(self, model: Pretrained, chunks: list[Chunk], mesh: Mesh) -> None:
        self._model = model
        self._mesh = mesh
        self._has_overflowed = torch.zeros((), dtype=torch.bool, device=mesh.device)
        self._is_fp16 = model.dtype == torch.float16
        for stage in unwrap_model(chunks):
            if self._is_fp16 and stage.post_process:
                stage.decoder.register_forward_hook(self._note)

    def check(self) -> None:
        """Collective. Raise if a pass has overflowed on any rank."""
        if self._is_fp16 and any(self._mesh.gather_objects(bool(self._has_overflowed))):
            raise RunError(self._model.describe_overflow())

    def _note(self, _decoder: torch.nn.Module, _inputs: object, hidden: Tensor) -> None:
        self._has_overflowed |= ~hidden.detach().isfinite().all()
