"""The trainer's interface: `logprobs`, `forward_backward` and `optim_step`."""

import collections
import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from megatron.core.utils import get_model_config
from torch import Tensor

from spmd_rl.batch import Batch, Metrics
from spmd_rl.config import OptimConfig, TrainConfig
from spmd_rl.losses.base import LossFunction
from spmd_rl.model.adapter import by_name
from spmd_rl.model.adapter_files import write_peft, write_record
from spmd_rl.model.merge import merge_adapter
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.read import StoredWeights
from spmd_rl.model.tower import Tower
from spmd_rl.model.write import as_in_files, write_config, write_tensors, write_weights
from spmd_rl.quant.scheme import Quantization
from spmd_rl.storage.checkpoints import QUANTIZERS, UNTRAINED
from spmd_rl.system.distributed import Mesh
from spmd_rl.trainer.dither import dither
from spmd_rl.trainer.loss_scale import LossScale
from spmd_rl.trainer.megatron import state
from spmd_rl.trainer.megatron.forward import Terms
from spmd_rl.trainer.megatron.host_optimizer import HostOptimizer
from spmd_rl.trainer.megatron.model import MegatronModel
from spmd_rl.trainer.megatron.optimizer import DeviceOptimizer, Optimizer
from spmd_rl.trainer.megatron.pictures import tower_weights
from spmd_rl.trainer.megatron.placement import locate_records
from spmd_rl.trainer.megatron.quantized import QuantizedLayers
from spmd_rl.trainer.megatron.replicas import Replicas
from spmd_rl.trainer.megatron.state_writer import StateWriter
from spmd_rl.trainer.microbatch import MicroBatch, micro_batches


class Trainer(MegatronModel):
    """A `MegatronModel` with an Adam optimizer, such as the policy or a critic. Building it is collective.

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
        user_config: TrainConfig | None = None,
        tower: Tower | None = None,
    ) -> None:
        """With `offload`, the optimizer's state stays on the host. `saved` is a folder that `save` has written."""
        blank = saved is not None and model.adapter is None  # an adapter's checkpoint lacks the base's weights
        vocab_size = model.config.vocab_size
        super().__init__(
            model, config, mesh, seed, vocab_size, trainable=True, blank=blank, user_config=user_config, tower=tower
        )
        self._trained_shards = self._converter.shards
        if self.adapters:
            score_head = [shard for shard in self._converter.shards if shard.parameter.requires_grad]
            self._trained_shards = self.adapters.shards + score_head
        if self._trained_tower is not None:
            self._trained_shards = self._trained_shards + self._trained_tower.shards

        self._optimizer: Optimizer
        if offload:
            self._optimizer = HostOptimizer(self._chunks, optim, mesh.device)
        else:
            is_quantized = quantization is not None
            self._optimizer = DeviceOptimizer(self._chunks, optim, model.dtype, separate_masters=is_quantized)
        self._replicas = Replicas(self._chunks)

        if saved is not None:
            counts = state.load(model, self._trained_shards, self._optimizer, saved)
            if model.dtype != torch.float16:  # the run may have begun in it
                counts.loss_scale = LossScale()
            self._optimizer.resume(counts)
            self._refresh_tower()
        elif optim.dither and model.dtype != torch.float32:
            for part in locate_records(model, self._trained_shards, self._optimizer.slices("weight"), "weight"):
                for record in part.records:
                    dither(record.runs_in(part.span_of(record)), record.box, seed, mesh.device, model.dtype)

        self.quantized: QuantizedLayers | None = None
        if quantization is not None:
            self._refresh_every = quantization.refresh_every
            self.quantized = self._quantize(quantization, saved)
        self.pending_tokens = 0  # the trained tokens since the last `optim_step`
        self._wait_for_writer: Callable[[], None] | None = None  # if a checkpoint was begun since then

    def forward_backward(self, batch: Batch, loss: LossFunction, last: bool = False) -> Metrics:
        """Collective. Add the loss's gradient to those since the last `optim_step`, and return its summed terms.

        For a batch with `sampled_logprobs`, they come with the entropy and the mismatch.
        Mark the call before `optim_step` as `last`, and the reduction across ranks overlaps its backward pass.
        """
        loss_pass = self._begin_pass(batch, loss)
        self.pending_tokens += batch.token_count
        if self._model.dtype == torch.float16:
            self._optimizer.counts.loss_scale.begin(batch.token_count)

        def train() -> list[Terms]:
            live = self._share_or_fillers(batch, loss_pass.live)
            terms = self._measure_left_out(batch, loss_pass)
            terms += self._forward(self._share(batch, loss_pass.inert), batch.sampling, loss_pass, loss_pass.ids)
            if self._model.options.router_aux_coef:
                self._average_router_loss_over(live)
            with self._replicas.accumulating(last, self._loss_scale):
                return terms + self._forward(live, batch.sampling, loss_pass, loss_pass.ids, backward=True)

        if self._replicas.has_grads:  # no retry: a failed pass's gradients could not be told from the earlier ones
            terms = train()
        else:
            terms = self._retry_out_of_memory(train, batch, self._replicas.clear_gradients)
        return self._end_pass(loss_pass, terms)

    def optim_step(self) -> Metrics:
        """Collective. Sum the gradients over the ranks, clip them, update the weights, and clear the gradients.

        The ranks exchange their updated slices during the next forward pass, or in `gather_weights`.
        """
        if self.watcher is not None:
            self.watcher.before_update()
        self.pending_tokens = 0
        self._replicas.reduce_gradients()
        if self._wait_for_writer is not None:
            self._wait_for_writer()
            self._wait_for_writer = None
        metrics = self._optimizer.step()
        self._replicas.weights_changed()
        self._refresh_tower()
        if self.quantized and not metrics["skipped_updates"]:
            self.gather_weights()
            if self._optimizer.counts.adam_steps % self._refresh_every == 0:
                self.quantized.measure_weights()
            self.quantized.round_weights()
        return metrics

    @property
    def updates(self) -> int:
        """The number of calls of `optim_step` in the whole run."""
        return self._optimizer.counts.updates

    def routing(self) -> Metrics:
        """Collective. Return the share of the generator's experts that the routers would not have chosen themselves.

        It covers the passes since the last call.
        """
        if not self._model.experts:
            return {}
        counts_by_rank = self._mesh.gather_objects(self._forward.differences.tolist())
        self._forward.differences.zero_()
        differing = sum(count for count, _ in counts_by_rank)
        compared = sum(count for _, count in counts_by_rank)
        if compared == 0:
            return {}
        return {"mismatch/routing": differing / compared}

    def gather_weights(self) -> None:
        """Collective. Bring all of `weights` up to date, for a reader such as the generator."""
        self._replicas.gather_weights()

    def hf_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Collective, and every rank must exhaust the result. Yield the full weights under Hugging Face's names.

        They are those that the model computes with: rounded if it is quantized, and without any adapter.
        """
        self.gather_weights()
        return self._converter.hf_tensors()

    def gradients(self) -> dict[str, Tensor]:
        """Collective. Return a host copy of the full gradient that `optim_step` would use, by Hugging Face's names."""
        self._replicas.gather_gradients()
        grads = self._trained_beside_base(grads=True) if self.adapters else self._converter.hf_tensors(grads=True)
        if self._trained_tower is not None:  # which only the first pipeline stage has
            grads = itertools.chain(grads, self._trained_tower.gradients().items())
        return {name: grad.to("cpu", copy=True) for name, grad in grads}

    def starting_model(self) -> MegatronModel:
        """Return the policy as it was before any update. It needs an adapter, and shares the policy's base weights."""
        assert self.adapters is not None
        with_starting_adapter = self.adapters.at_the_start()  # as a decorator, it serves every call
        start = copy.copy(self)
        start._forward = with_starting_adapter(self._forward)
        start._is_policy = False
        return start

    def save_hf(self, folder: Path) -> None:
        """Collective. The first rank writes one plain model, unrounded or merged, into the existing `folder`."""
        adapter = self._model.adapter
        factors = self._adapter_tensors()
        with self.unrounded():
            tensors = self.hf_tensors()
            if self._mesh.rank == 0:
                if adapter is not None:
                    tensors = merge_adapter(tensors, factors, adapter.scale)
                write_weights(as_in_files(self._model, tensors, self._tower_unlike_files()), folder)
                write_config(self._model, folder)
            else:
                collections.deque(tensors, maxlen=0)  # take part in each gather, and keep nothing
        self._save_quantizers(folder)
        self._mesh.barrier()

    def save_adapter(self, folder: Path) -> None:
        """Collective. The first rank writes the adapter alone, in PEFT's format, into the existing `folder`."""
        factors = self._adapter_tensors()
        if self._mesh.rank == 0:
            write_peft(self._model, factors, folder)
        self._mesh.barrier()

    def save(self, folder: Path) -> None:
        """Collective. Write all that decides the next update into `folder`, which must exist, between two updates."""
        with contextlib.closing(self.begin_save(folder)) as writer:
            writer.write(self._mesh.host_group)

    def begin_save(
        self, folder: Path, waiting: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    ) -> StateWriter:
        """Do as `save` does, but leave the optimizer's tensors to the writer that this returns.

        The next `optim_step` waits until the writer has read them, inside the context `waiting`.
        """
        self._save_quantizers(folder)
        self._save_beside_state(folder)
        writer = state.begin_save(self._model, self._trained_shards, self._optimizer, folder)

        def wait_for_writer() -> None:
            with waiting():
                writer.wait_until_read()

        self._wait_for_writer = wait_for_writer
        return writer

    def grads_released(self) -> contextlib.AbstractContextManager[None]:
        """Free the gradient buffers for a while, between two updates."""
        return self._replicas.grads_released()

    @contextlib.contextmanager
    def unrounded(self) -> Iterator[None]:
        """Collective. Have a quantized model's tensors hold W in place of Q(W) for a while, between two updates."""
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

    @property
    def _loss_scale(self) -> float:
        return self._optimizer.counts.loss_scale.value or 1.0

    def _trained_beside_base(self, grads: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Collective, to its end. Yield the adapter's full factors and any score head, or their gradient buffers."""
        assert self.adapters is not None
        yield from by_name(self.adapters.whole(grads))
        yield from self._converter.score_head(grads)

    def _adapter_tensors(self) -> dict[str, Tensor]:
        """Collective. Return what an adapter's folder holds, on the first rank's host. Other ranks get nothing."""
        self.gather_weights()
        tensors = {}
        if self.adapters:
            for name, values in self._trained_beside_base():
                if self._mesh.rank == 0:
                    tensors[name] = values.to("cpu", copy=True)
        return tensors

    def _quantize(self, quantization: Quantization, saved: Path | None) -> QuantizedLayers:
        """Collective. Measure the quantizers' ranges, or read them from a checkpoint, and round the weights."""
        from spmd_rl.quant.quantizers import Quantizers  # noqa: PLC0415 - it imports ModelOpt

        if saved is None:
            quantizers = Quantizers(quantization.scheme, self._mesh.device)
        else:
            quantizers = Quantizers.load(saved / QUANTIZERS, self._model, self._mesh.device)
        layers = QuantizedLayers(quantizers, self._chunks, self._converter.shards, self._mesh)
        self.gather_weights()
        if saved is None:
            layers.measure_weights()
            if quantization.calibration is not None:
                self._calibrate(layers, quantization.calibration)
        layers.round_weights()
        return layers

    def _calibrate(self, layers: QuantizedLayers, batch: Batch) -> None:
        """Collective. Run the batch through the model, so that the input quantizers learn their ranges."""
        # A rank with nothing to do repeats a sequence. A filler's tokens would leave their mark on the ranges.
        (first_sequence,) = micro_batches(batch, [0], self._config, self._budget)
        share = self._share(batch, range(len(batch)))
        share = [micro if len(micro.sequences) else first_sequence for micro in share]
        with layers.calibrating():
            self._forward(share, batch.sampling, lambda _: {})

    def _save_beside_state(self, folder: Path) -> None:
        """Write what an export needs besides the trained tensors: an adapter's record, or the tensors never trained."""
        if self._mesh.rank > 0 or self._model.role == "critic":
            return
        if self.adapters:
            write_record(self._model, folder)
            return
        if self._trained_tower is None:
            untrained = self._model.beside_text_model(self._tower_unlike_files())
        else:
            is_in_tower = self._trained_tower.vision.is_in_tower
            untrained = self._model.untrained().chosen(lambda name: not is_in_tower(name))
        if untrained:
            write_tensors(dict(untrained), folder / UNTRAINED)

    def _tower_unlike_files(self) -> StoredWeights | None:
        """Return the vision tower's weights if they are trained or random, and so not those of the model's files."""
        if self._tower is None or not (self._trained_tower or self._model.options.random_init):
            return None
        return tower_weights(self._tower)

    def _refresh_tower(self) -> None:
        """Collective. A tower is no part of Megatron's pass, which would wait for its updated weights."""
        if self._trained_tower is not None:
            self.gather_weights()
            self._trained_tower.weights_changed()

    def _save_quantizers(self, folder: Path) -> None:
        if self.quantized and self._mesh.rank == 0:
            self.quantized.quantizers.save(folder / QUANTIZERS)

    def _average_router_loss_over(self, share: list[MicroBatch]) -> None:
        """Collective. Megatron weighs a micro-batch's balancing loss by its tokens, and leaves the division to us."""
        local_tokens = sum(len(micro.tokens) for micro in share)
        tokens = sum(self._mesh.gather_objects(local_tokens))
        factor = self._loss_scale * self._mesh.size / self._mesh.dp / tokens
        scale = torch.full((1,), factor, device=self._mesh.device)
        get_model_config(self._chunks[0]).moe_grad_scale_func = lambda: scale
