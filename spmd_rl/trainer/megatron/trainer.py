"""The trainer's interface: `logprobs`, `forward_backward` and `optim_step`."""

import collections
import contextlib
import copy
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.utils import get_model_config
from torch import Tensor

from spmd_rl.batch import Batch, Metrics
from spmd_rl.config import OptimConfig, TrainConfig
from spmd_rl.losses import Loss, LossInput
from spmd_rl.model.adapter import by_name
from spmd_rl.model.adapter_files import write_peft, write_record
from spmd_rl.model.merge import merged
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.write import write_config, write_weights
from spmd_rl.quant.quantizers import Quantizers
from spmd_rl.quant.scheme import Quantization
from spmd_rl.storage.checkpoints import QUANTIZERS
from spmd_rl.system.distributed import Mesh
from spmd_rl.trainer.dither import dither
from spmd_rl.trainer.megatron import state
from spmd_rl.trainer.megatron.build import build_model
from spmd_rl.trainer.megatron.convert import named_weights
from spmd_rl.trainer.megatron.forward import Forward, Terms
from spmd_rl.trainer.megatron.host_optimizer import HostOptimizer
from spmd_rl.trainer.megatron.optimizer import DeviceOptimizer, Optimizer
from spmd_rl.trainer.megatron.placement import placed
from spmd_rl.trainer.megatron.quantized import QuantizedLayers
from spmd_rl.trainer.megatron.replicas import Replicas
from spmd_rl.trainer.microbatch import MicroBatch, filler, micro_batches
from spmd_rl.trainer.offload import Offload


class ScoringModel:
    """Every call takes the whole batch, the same on all ranks, and works on this rank's share of it."""

    def __init__(
        self,
        model: Pretrained,
        config: TrainConfig,
        mesh: Mesh,
        seed: int,
        vocab_size: int,
        trainable: bool,
        blank: bool = False,
    ) -> None:
        if config.micro_batch_tokens is None:
            raise ValueError("the trainer needs `micro_batch_tokens`; a run takes it from its memory plan")
        self._model, self._config, self._budget, self._mesh = model, config, config.micro_batch_tokens, mesh
        self.vocab_size = vocab_size
        if not model.shares_prompts:
            self._config = replace(config, share_prompts=False)
        self._chunks, self._converter, self.adapters = build_model(model, config, mesh, seed, trainable, blank)
        self._forward = Forward(model, self._chunks, config.logprob_chunk_tokens, mesh, vocab_size)
        self._round = mesh.parallel.pp if mesh.parallel.vpp > 1 else 1  # virtual stages take micro-batches in rounds

    def logprobs(self, batch: Batch) -> Tensor:
        """Collective. The fp32 logprobs of the batch's trained tokens, flat, on every rank."""
        logprobs = torch.zeros(batch.token_count, device=self._mesh.device)

        def record(scores: LossInput) -> Terms:
            logprobs.index_copy_(0, scores.token_index, scores.logprobs)
            return {}

        self._forward(self._share(batch, range(len(batch))), batch.sampling, record)
        return _on_every_rank(logprobs)

    def likeliest(self, batch: Batch, count: int) -> tuple[Tensor, Tensor]:
        """Collective. The logprobs and the ids [trained tokens, count] of each position's likeliest tokens."""
        logprobs = torch.zeros(batch.token_count, count, device=self._mesh.device)
        ids = torch.zeros_like(logprobs, dtype=torch.int64)

        def record(scores: LossInput) -> Terms:
            assert scores.ids is not None
            logprobs.index_copy_(0, scores.token_index, scores.logprobs_at_ids)
            ids.index_copy_(0, scores.token_index, scores.ids)
            return {}

        self._forward(self._share(batch, range(len(batch))), batch.sampling, record, count)
        return _on_every_rank(logprobs), _on_every_rank(ids)

    def evaluate(self, batch: Batch, loss: Loss) -> Metrics:
        """Collective. The loss's summed terms, with no gradient."""
        share = self._share(batch, range(len(batch))) or [filler()] * self._round
        return self._summed(self._forward(share, batch.sampling, loss, loss.ids))

    def weights(self) -> dict[str, Tensor]:
        """This rank's live weight shards, under Megatron's names."""
        return {name: weight.data for name, _, weight in named_weights(self._chunks)}

    def _share(self, batch: Batch, sequences: Iterable[int]) -> list[MicroBatch]:
        mesh = self._mesh
        return micro_batches(batch, sequences, self._config, self._budget, mesh.dp_rank, mesh.dp, self._round)

    def _summed(self, terms: list[Terms]) -> Metrics:
        """Collective. Over micro-batches and ranks."""
        own, parallel = {}, self._mesh.parallel
        if terms and self._mesh.rank % (parallel.tp * parallel.cp) == 0:  # one rank of the last stage speaks for all
            values = torch.stack([part[name].double() for part in terms for name in terms[0]])
            own = dict(zip(terms[0], values.view(len(terms), -1).sum(0).tolist(), strict=True))
        shares = [share for share in self._mesh.gather_objects(own) if share]
        return {name: sum(share[name] for share in shares) for name in shares[0]}


def _on_every_rank(values: Tensor) -> Tensor:
    """Collective. Each token's values are on one DP rank's last stage, and 0 elsewhere."""
    for group in (parallel_state.get_data_parallel_group(), parallel_state.get_pipeline_model_parallel_group()):
        if group.size() > 1:
            dist.all_reduce(values, group=group)
    return values


class FrozenModel(ScoringModel):
    """A model that only scores: a reference or a teacher. Building it is collective."""

    def __init__(
        self,
        model: Pretrained,
        config: TrainConfig,
        mesh: Mesh,
        seed: int = 0,
        offload: bool = False,
        vocab_size: int | None = None,
    ) -> None:
        """With a `vocab_size`, its distribution is over that many of its first ids."""
        super().__init__(model, config, mesh, seed, vocab_size or model.config.vocab_size, trainable=False)
        if offload:
            self._forward = Offload(self.weights().values(), mesh.device).in_use()(self._forward)


class Trainer(ScoringModel):
    """The policy and its optimizer, from the pretrained weights or from what `save` wrote. Building it is collective.

    The weights live in buffers that never move and are updated in place, so the generator can read them.
    """

    def __init__(
        self,
        model: Pretrained,
        config: TrainConfig,
        optim: OptimConfig,
        mesh: Mesh,
        seed: int = 0,
        offload: bool = False,
        saved: Path | None = None,
        quantization: Quantization | None = None,
    ) -> None:
        blank = saved is not None and model.adapter is None
        super().__init__(model, config, mesh, seed, model.config.vocab_size, trainable=True, blank=blank)
        self._trained = (self.adapters or self._converter).shards
        self._optimizer: Optimizer = (
            HostOptimizer(self._chunks, optim, mesh.device)
            if offload
            else DeviceOptimizer(self._chunks, optim, model.dtype, own_masters=quantization is not None)
        )
        self._replicas = Replicas(self._chunks)
        if saved is not None:
            self._optimizer.resume(state.load(model, self._trained, self._optimizer, saved))
        elif optim.dither and model.dtype == torch.bfloat16:
            for box, master in placed(model, self._trained, self._optimizer.slices("weight")):
                dither(master, box, seed, mesh.device)
        self.quantized = self._quantize(quantization, saved) if quantization else None
        self.pending_tokens = 0  # the trained tokens since the last `optim_step`

    def forward_backward(self, batch: Batch, loss: Loss, last: bool = False) -> Metrics:
        """Collective. Add the loss's gradient to those since the last `optim_step`, and return its summed terms.

        Mark the call before `optim_step` as `last`, and the reduction across ranks overlaps its backward pass.
        """
        self.pending_tokens += batch.token_count
        inert = np.zeros(len(batch), bool) if (marked := loss.inert()) is None else marked
        live = self._share(batch, np.flatnonzero(~inert)) or [filler()] * self._round
        terms = self._forward(self._share(batch, np.flatnonzero(inert)), batch.sampling, loss, loss.ids)
        if self._model.options.router_aux_coef:
            self._average_router_loss_over(live)
        with self._replicas.accumulating(last):
            terms += self._forward(live, batch.sampling, loss, loss.ids, backward=True)
        return self._summed(terms)

    def optim_step(self) -> Metrics:
        """Collective. Sum the gradients over the ranks, clip them, update the weights, and clear the gradients.

        The ranks exchange their updated slices during the next forward pass, or in `gather_weights`.
        """
        self.pending_tokens = 0
        self._replicas.reduce_gradients()
        metrics = self._optimizer.step()
        self._replicas.weights_changed()
        if self.quantized and not metrics["skipped_updates"]:
            self.gather_weights()
            if self._optimizer.counts.adam_steps % self._refresh_every == 0:
                self.quantized.measure_weights()
            self.quantized.round_weights()
        return metrics

    @property
    def updates(self) -> int:
        """The calls of `optim_step` in the whole run."""
        return self._optimizer.counts.updates

    def gather_weights(self) -> None:
        """Collective. Bring all of `weights` up to date, for a reader such as the generator."""
        self._replicas.gather_weights()

    def hf_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Collective, to its end. The whole weights beside any adapter, as computed with, by Hugging Face's names."""
        self.gather_weights()
        return self._converter.hf_tensors()

    def gradients(self) -> dict[str, Tensor]:
        """Collective. A host copy of the whole gradient that `optim_step` would use, under Hugging Face's names."""
        self._replicas.gather_gradients()
        grads = by_name(self.adapters.whole(grads=True)) if self.adapters else self._converter.hf_tensors(grads=True)
        return {name: grad.to("cpu", copy=True) for name, grad in grads}

    def starting_model(self) -> ScoringModel:
        """With an adapter: a model that scores as the policy did before any update, on the same weights."""
        assert self.adapters is not None
        start = copy.copy(self)
        start._forward = self.adapters.at_the_start()(self._forward)
        return start

    def save_hf(self, folder: Path) -> None:
        """Collective. The first rank writes one plain model, unrounded or merged, into the existing `folder`."""
        adapter, factors = self._model.adapter, self._adapter_tensors()
        with self.unrounded():
            if self._mesh.rank == 0:
                write_weights(merged(self.hf_tensors(), factors, adapter.scale if adapter else 0), folder)
                write_config(self._model, folder)
            else:
                collections.deque(self.hf_tensors(), maxlen=0)
        self._save_quantizers(folder)
        self._mesh.barrier()

    def save_adapter(self, folder: Path) -> None:
        """Collective. The same for the adapter alone, as PEFT has it."""
        factors = self._adapter_tensors()
        if self._mesh.rank == 0:
            write_peft(self._model, factors, folder)
        self._mesh.barrier()

    def save(self, folder: Path) -> None:
        """Collective. Write all that decides the next update into `folder`, which must exist, between two updates."""
        torch.cuda.empty_cache()  # a first save opens a communicator, which cannot use the memory that torch holds
        state.save(self._model, self._trained, self._optimizer, folder)
        self._save_quantizers(folder)
        if self.adapters and self._mesh.rank == 0:
            write_record(self._model, folder)

    def grads_released(self) -> contextlib.AbstractContextManager[None]:
        """Free the gradient buffers for a while, between two updates."""
        return self._replicas.grads_released()

    @contextlib.contextmanager
    def unrounded(self) -> Iterator[None]:
        """Collective. The model's tensors hold W for a while, between two updates."""
        if self.quantized is None:
            yield
            return
        self._optimizer.write_weights()
        self._replicas.weights_changed()
        self.gather_weights()
        try:
            yield
        finally:
            self.quantized.round_weights()

    def _adapter_tensors(self) -> dict[str, Tensor]:
        """Collective. On the first rank's host, and none elsewhere."""
        self.gather_weights()
        factors = by_name(self.adapters.whole()) if self.adapters else ()
        return {name: values.to("cpu", copy=True) for name, values in factors if self._mesh.rank == 0}

    def _quantize(self, quantization: Quantization, saved: Path | None) -> QuantizedLayers:
        self._refresh_every, device = quantization.refresh_every, self._mesh.device
        stored = saved and Quantizers.load(saved / QUANTIZERS, self._model, device)
        quantizers = stored or Quantizers(quantization.scheme, device)
        layers = QuantizedLayers(quantizers, self._chunks, self._converter.shards, self._mesh)
        self.gather_weights()
        if saved is None:
            layers.measure_weights()
        if saved is None and (batch := quantization.calibration) is not None:
            # A rank with nothing to do repeats a sequence. A filler's tokens would leave their mark on the ranges.
            (spare,) = micro_batches(batch, [0], self._config, self._budget)
            share = [each if len(each.sequences) else spare for each in self._share(batch, range(len(batch)))]
            with layers.calibrating():
                self._forward(share, batch.sampling, lambda _: {})
        layers.round_weights()
        return layers

    def _save_quantizers(self, folder: Path) -> None:
        if self.quantized and self._mesh.rank == 0:
            self.quantized.quantizers.save(folder / QUANTIZERS)

    def _average_router_loss_over(self, micro_batches: list[MicroBatch]) -> None:
        """Collective. Megatron weighs a micro-batch's balancing loss by its tokens, and leaves the division to us."""
        tokens = sum(self._mesh.gather_objects(sum(len(each.tokens) for each in micro_batches)))
        scale = torch.full((1,), self._mesh.size / self._mesh.dp / tokens, device=self._mesh.device)
        get_model_config(self._chunks[0]).moe_grad_scale_func = lambda: scale
