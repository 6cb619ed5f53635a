"""The trainer's interface: `logprobs`, `forward_backward` and `optim_step`."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from megatron.core.utils import get_model_config, unwrap_model
from torch import Tensor

from spmd_rl.batch import Batch, Metrics
from spmd_rl.config import OptimConfig, TrainConfig
from spmd_rl.distributed import Mesh
from spmd_rl.losses import Loss, LossInput
from spmd_rl.microbatch import MicroBatch, filler, micro_batches
from spmd_rl.pretrained import Pretrained
from spmd_rl.trainer import convert
from spmd_rl.trainer.forward import Forward, Terms
from spmd_rl.trainer.model import build_model
from spmd_rl.trainer.offload import Offload
from spmd_rl.trainer.optimizer import Optimizer


class _Model:
    """Every call takes the whole batch, the same on all ranks, and works on this rank's share of it."""

    def __init__(self, model: Pretrained, config: TrainConfig, mesh: Mesh, seed: int, trainable: bool) -> None:
        if config.micro_batch_tokens is None:
            raise ValueError("the trainer needs `micro_batch_tokens`; a run takes it from its memory plan")
        self._model, self._config, self._budget, self._mesh = model, config, config.micro_batch_tokens, mesh
        self._chunks = build_model(model, config, mesh, seed, trainable)
        self._forward = Forward(model, self._chunks, config.logprob_chunk_tokens, mesh.device)

    def logprobs(self, batch: Batch) -> Tensor:
        """Collective. The fp32 logprobs of the batch's trained tokens, flat, on every rank."""
        logprobs = torch.zeros(batch.token_count, device=self._mesh.device)

        def record(scores: LossInput) -> Terms:
            logprobs.index_copy_(0, scores.token_index, scores.logprobs)
            return {}

        self._forward(self._share(batch, range(len(batch))), batch.sampling, record)
        return self._summed_over_ranks(logprobs)

    def weights(self) -> dict[str, Tensor]:
        """This rank's live weight shards, under Megatron's names."""
        return {name: p.data for chunk in unwrap_model(self._chunks) for name, p in chunk.named_parameters()}

    def _share(self, batch: Batch, sequences: Iterable[int]) -> list[MicroBatch]:
        return micro_batches(batch, sequences, self._config, self._budget, self._mesh.dp_rank, self._mesh.dp)

    def _summed_over_ranks(self, values: Tensor) -> Tensor:
        if self._mesh.dp > 1:
            dist.all_reduce(values, group=parallel_state.get_data_parallel_group())
        return values


class FrozenModel(_Model):
    """A model that only scores, such as the reference. Building it is collective."""

    def __init__(
        self, model: Pretrained, config: TrainConfig, mesh: Mesh, seed: int = 0, offload: bool = False
    ) -> None:
        super().__init__(model, config, mesh, seed, trainable=False)
        self._offload = Offload(lambda: self.weights().values(), offload, change=False)

    def logprobs(self, batch: Batch) -> Tensor:
        with self._offload.in_use():
            return super().logprobs(batch)


class Trainer(_Model):
    """The policy and its optimizer. Building it is collective.

    The weights live in one buffer that never moves and is updated in place, so the generator can read it.
    """

    def __init__(
        self,
        model: Pretrained,
        config: TrainConfig,
        optim: OptimConfig,
        mesh: Mesh,
        seed: int = 0,
        offload: bool = False,
    ) -> None:
        super().__init__(model, config, mesh, seed, trainable=True)
        self._optimizer = Optimizer(self._chunks, optim, model.dtype)
        self._offload = Offload(self._optimizer.state, offload, change=True)
        self._has_grads = self._reducing = self._reduced = False

    def forward_backward(self, batch: Batch, loss: Loss, last: bool = False) -> Metrics:
        """Collective. Add the loss's gradient to those since the last `optim_step`, and return its summed terms.

        Mark the call before `optim_step` as `last`, and the reduction across ranks overlaps its backward pass.
        """
        if self._reducing:
            raise RuntimeError("the gradients are already being reduced; call optim_step first")
        inert = np.zeros(len(batch), bool) if (marked := loss.inert()) is None else marked
        live = self._share(batch, np.flatnonzero(~inert)) or [filler()]
        terms = self._forward(self._share(batch, np.flatnonzero(inert)), batch.sampling, loss, loss.ids)
        with self._deferring_reduction(until_final_micro_batch=last):
            terms += self._forward(live, batch.sampling, loss, loss.ids, backward=True)
        self._has_grads, self._reducing = True, last
        totals = torch.stack([part[name].double() for part in terms for name in terms[0]]).view(len(terms), -1).sum(0)
        return dict(zip(terms[0], self._summed_over_ranks(totals).tolist(), strict=True))

    def optim_step(self) -> Metrics:
        """Collective. Sum the gradients over the ranks, clip them, update the weights, and clear the gradients."""
        self._reduce()
        with self._offload.in_use():
            metrics = self._optimizer.step()
        for chunk in self._chunks:
            chunk.zero_grad_buffer()
        self._has_grads = self._reducing = self._reduced = False
        return metrics

    def gradients(self) -> dict[str, Tensor]:
        """Collective. A host copy of the whole gradient that `optim_step` would use, under Hugging Face's names."""
        self._reduce()
        # The reduction leaves each rank with only its own slice of every bucket summed.
        for bucket in (bucket for chunk in self._chunks for buffer in chunk.buffers for bucket in buffer.buckets):
            own = bucket.grad_data.view(self._mesh.dp, -1)[self._mesh.dp_rank].clone()
            dist.all_gather_into_tensor(bucket.grad_data, own, parallel_state.get_data_parallel_group())
        return {name: grad.to("cpu", copy=True) for name, grad in convert.hf_tensors(self._model, self._chunks, True)}

    def save_hf(self, folder: Path) -> None:
        """Collective. The first rank writes the weights and the configuration into `folder`, which must exist."""
        convert.save_hf(self._model, self._chunks, folder if self._mesh.rank == 0 else None)
        self._mesh.barrier()

    @contextlib.contextmanager
    def grads_released(self) -> Iterator[None]:
        """Free the gradient buffer for a while, between two updates."""
        if self._has_grads:
            raise RuntimeError("releasing the gradients now would lose them; call optim_step first")
        for chunk in self._chunks:
            chunk.offload_grad_buffers(synchronize=False, empty_cache=False)
        yield
        for chunk in self._chunks:
            chunk.restore_grad_buffers(synchronize=False)

    def _reduce(self) -> None:
        if not self._has_grads:
            raise RuntimeError("there are no gradients; call forward_backward first")
        if self._reduced:
            return
        for chunk in self._chunks:
            if chunk.ddp_config.overlap_grad_reduce and not self._reducing:
                chunk.start_grad_sync()
        finalize_model_grads(self._chunks)
        self._reducing = self._reduced = True

    @contextlib.contextmanager
    def _deferring_reduction(self, until_final_micro_batch: bool) -> Iterator[None]:
        (chunk,) = self._chunks
        schedule_settings: Any = get_model_config(chunk)
        schedule_settings.no_sync_func = chunk.no_sync if until_final_micro_batch else None
        with contextlib.nullcontext() if until_final_micro_batch else chunk.no_sync():
            yield
