"""A Megatron model that runs over a batch: what the policy, a critic, a reference and a teacher have in common."""

import gc
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.utils import get_model_config
from numpy.typing import NDArray
from torch import Tensor

from spmd_rl.batch import Batch, Metrics
from spmd_rl.compat.megatron import failed_pass
from spmd_rl.config import TrainConfig
from spmd_rl.errors import is_out_of_memory
from spmd_rl.losses import LossInput
from spmd_rl.losses.base import LossFunction, OwnRows
from spmd_rl.losses.mismatch import Measures, Meter, fresh_tokens
from spmd_rl.losses.passes import LossPass
from spmd_rl.losses.token_values import TokenRecorder
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.tower import Tower
from spmd_rl.plan.out_of_memory import next_saving
from spmd_rl.system.distributed import Mesh
from spmd_rl.system.mirror import MirroredMesh
from spmd_rl.system.terminal import say
from spmd_rl.trainer.megatron.build import build_model, recomputing
from spmd_rl.trainer.megatron.convert import named_weights
from spmd_rl.trainer.megatron.forward import Forward, Terms
from spmd_rl.trainer.megatron.one_rank import OneRankForward
from spmd_rl.trainer.megatron.overflow import OverflowWatch
from spmd_rl.trainer.megatron.pictures import TrainedTower
from spmd_rl.trainer.microbatch import MicroBatch, filler, micro_batches
from spmd_rl.trainer.offload import Offload

_VALUES_PER_EXCHANGE = 2**22


class Watcher(Protocol):
    """Hears of a policy's passes, and of any model's updates, which it may prevent by raising."""

    def before_pass(self, batch: Batch) -> NDArray[np.bool_]:
        """Return which of the batch's tokens count in the mismatch."""

    def after_pass(self, measures: Measures) -> None: ...

    def before_update(self) -> None: ...


@dataclass(frozen=True)
class _HostOutputs:
    """What is kept of one micro-batch's outputs, on the host."""

    token_index: Tensor  # [tokens]
    logprobs: Tensor  # [tokens], or [tokens, k] at the `ids`
    ids: Tensor | None = None  # [tokens, k]


class MegatronModel:
    """A model that runs forward passes over a batch: a frozen model, or the base class of `Trainer`.

    Every call takes the whole batch, the same on all ranks, and works on this rank's share of it.
    """

    def __init__(
        self,
        model: Pretrained,
        config: TrainConfig,
        mesh: Mesh,
        seed: int,
        vocab_size: int,
        trainable: bool,
        blank: bool = False,
        user_config: TrainConfig | None = None,
        tower: Tower | None = None,
    ) -> None:
        """Collective. A `blank` model loads no weights, since a checkpoint will fill them.

        `user_config` has the options as the user gave them. Those that it leaves unset may change if memory runs out.
        With its vision `tower`, the model reads pictures.
        """
        if config.micro_batch_tokens is None:
            raise ValueError("the trainer needs `micro_batch_tokens`; a run takes it from its memory plan")
        self._model = model
        self._config = config
        self._user_config = user_config or config
        self._mesh = mesh
        self.vocab_size = vocab_size
        self._is_policy = trainable and model.role == "model"  # so the generator's routes and logprobs are its own
        self.watcher: Watcher | None = None
        self.token_recorder: TokenRecorder | None = None  # it is heard only while there is a watcher
        self._tower = tower
        self._trained_tower = None
        if tower is not None and self._is_policy and model.options.train_vision:
            self._trained_tower = TrainedTower(tower, mesh)
        self._chunks, self._converter, self.adapters = build_model(
            model, config, mesh, seed, trainable, blank, self._trained_tower
        )
        self._forward: Forward
        if isinstance(mesh, MirroredMesh):
            self._forward = OneRankForward(model, self._chunks, config, mesh, vocab_size)
        else:
            self._forward = Forward(model, self._chunks, config, mesh, vocab_size)
        if tower is not None:
            self._forward.see_with(tower)
        self._overflow = OverflowWatch(model, self._chunks, mesh)
        self._round_size = mesh.parallel.pp if mesh.parallel.vpp > 1 else 1  # virtual stages work in rounds

    def logprobs(self, batch: Batch) -> Tensor:
        """Collective. Return the fp32 logprobs of the batch's trained tokens, flat, on every rank's device."""
        return self.logprobs_on_host(batch).to(self._mesh.device)

    def logprobs_on_host(self, batch: Batch) -> Tensor:
        """Collective. Return the same as `logprobs`, on every rank's host. The device never holds them all."""

        def keep(outputs: LossInput) -> _HostOutputs:
            return _HostOutputs(_to_host(outputs.token_index), _to_host(outputs.logprobs))

        logprobs = torch.zeros(batch.token_count)
        for part in self._collect_outputs(batch, keep):
            logprobs[part.token_index] = part.logprobs
        self._share_with_all_ranks(logprobs)
        return logprobs

    def values(self, batch: Batch) -> Tensor:
        """Collective. Return a critic's or a reward model's fp32 value at each trained token, flat, on the host."""
        if not self._model.has_score:
            raise TypeError("only a model whose head has one row gives values; a language model gives `logprobs`")
        return self.logprobs_on_host(batch)  # the forward pass puts a value where a policy has its logprob

    def likeliest(self, batch: Batch, count: int) -> tuple[OwnRows, OwnRows]:
        """Collective. Return the logprobs and ids of the `count` likeliest tokens, at this rank's trained tokens."""
        # A rank may have no tokens at all.
        token_indices = [torch.zeros(0, dtype=torch.int64)]
        logprobs = [torch.zeros(0, count)]
        ids = [torch.zeros(0, count, dtype=torch.int64)]
        for part in self._collect_outputs(batch, _keep_likeliest, count):
            assert part.ids is not None
            token_indices.append(part.token_index)
            logprobs.append(part.logprobs)
            ids.append(part.ids)
        token_index = torch.cat(token_indices)
        return OwnRows(token_index, torch.cat(logprobs)), OwnRows(token_index, torch.cat(ids))

    def likeliest_on_host(self, batch: Batch, count: int) -> tuple[Tensor, Tensor]:
        """Collective. Return what `likeliest` does, but as [tokens, count] for all tokens, on every rank's host."""
        logprobs = torch.zeros(batch.token_count, count)
        ids = torch.zeros(batch.token_count, count, dtype=torch.int64)
        for part in self._collect_outputs(batch, _keep_likeliest, count):
            assert part.ids is not None
            logprobs[part.token_index] = part.logprobs
            ids[part.token_index] = part.ids
        self._share_with_all_ranks(logprobs)
        self._share_with_all_ranks(ids)
        return logprobs, ids

    def evaluate(self, batch: Batch, loss: LossFunction) -> Metrics:
        """Collective. Return the loss's summed terms and what is measured beside them, with no gradient."""
        loss_pass = self._begin_pass(batch, loss)

        def run_pass() -> list[Terms]:
            share = self._share_or_fillers(batch, np.flatnonzero(~batch.left_out))
            terms = self._forward(share, batch.sampling, loss_pass, loss_pass.ids)
            return terms + self._measure_left_out(batch, loss_pass)

        return self._end_pass(loss_pass, self._retry_out_of_memory(run_pass, batch))

    def weights(self) -> dict[str, Tensor]:
        """Return this rank's live weight shards, under Megatron's names."""
        return {name: weight.data for name, _, weight in named_weights(self._chunks)}

    def _share_with_all_ranks(self, per_token: Tensor) -> None:
        """Collective, and in place. So far each token's values are on one DP rank's last stage, and 0 elsewhere."""
        for group in (parallel_state.get_data_parallel_group(), parallel_state.get_pipeline_model_parallel_group()):
            if group.size() == 1:
                continue
            for on_host in per_token.view(-1).split(_VALUES_PER_EXCHANGE):
                on_device = on_host.to(self._mesh.device)
                dist.all_reduce(on_device, group=group)
                on_host.copy_(on_device)

    def _begin_pass(self, batch: Batch, loss: LossFunction) -> LossPass:
        """Collective. A policy measures every batch that has sampled logprobs, and every batch while it is watched."""
        meter = None
        if self._is_policy and self.watcher is not None:
            compared = self.watcher.before_pass(batch)
            tap = self.token_recorder.tap(batch, compared) if self.token_recorder else None
            meter = Meter(batch, compared, tap)
        elif self._is_policy and "sampled_logprobs" in batch.per_token:
            meter = Meter(batch, fresh_tokens(batch))
        return LossPass(batch, loss, meter)

    def _measure_left_out(self, batch: Batch, loss_pass: LossPass) -> list[Terms]:
        """Collective. Sequences that the loss does not see still count in the entropy and the mismatch."""
        if loss_pass.meter is None or len(loss_pass.left_out) == 0:
            return []
        return self._forward(self._share(batch, loss_pass.left_out), batch.sampling, loss_pass.meter)

    def _end_pass(self, loss_pass: LossPass, terms: list[Terms]) -> Metrics:
        """Collective. Return the pass's metrics. A term of the loss wins over a measurement of the same name."""
        self._overflow.check()
        totals = self._sum_terms(terms)
        if loss_pass.meter is None:
            return totals
        loss_terms, measured = loss_pass.meter.separate(totals)
        if self.watcher is not None:
            self.watcher.after_pass(measured)
        return measured.means() | loss_terms

    def _share(self, batch: Batch, sequences: Iterable[int]) -> list[MicroBatch]:
        """Return this rank's micro-batches of these sequences."""
        if not self._is_policy:
            batch = replace(batch, per_sequence={})  # without the generator's routes
        mesh = self._mesh
        return micro_batches(batch, sequences, self._config, self._budget, mesh.dp_rank, mesh.dp, self._round_size)

    def _share_or_fillers(self, batch: Batch, sequences: Iterable[int]) -> list[MicroBatch]:
        """Return the share, or fillers if no rank has anything to do: the loss must still give its terms."""
        share = self._share(batch, sequences)
        if not share:
            return [filler()] * self._round_size
        return share

    @property
    def _budget(self) -> int:
        assert self._config.micro_batch_tokens is not None
        return self._config.micro_batch_tokens

    def _collect_outputs(
        self, batch: Batch, keep: Callable[[LossInput], _HostOutputs], likeliest_count: int | None = None
    ) -> list[_HostOutputs]:
        """Collective. Run a forward pass, and return what `keep` makes of each of this rank's micro-batches."""

        def run_pass() -> list[_HostOutputs]:
            parts = []

            def record(outputs: LossInput) -> Terms:
                parts.append(keep(outputs))
                return {}

            self._forward(self._share(batch, range(len(batch))), batch.sampling, record, likeliest_count)
            torch.get_device_module(self._mesh.device).synchronize()  # for the copies to the host
            self._overflow.check()
            return parts

        return self._retry_out_of_memory(run_pass, batch)

    def _retry_out_of_memory[T](
        self, run_pass: Callable[[], T], batch: Batch, clear_gradients: Callable[[], None] | None = None
    ) -> T:
        """Repeat a pass with further memory savings while memory runs out. One that trains gives `clear_gradients`.

        Only a rank that is alone can do so: others would by then be waiting for it within an exchange.
        """
        trains = clear_gradients is not None
        while True:
            try:
                return run_pass()
            except RuntimeError as error:
                if self._mesh.size > 1 or not is_out_of_memory(error):
                    raise
                longest = max((len(sequence.tokens) for sequence in batch.sequences), default=0)
                saving = next_saving(self._config, self._user_config, longest, trains)
                if saving is None:
                    raise

            self._config = saving.config
            self._forward.config = self._config
            doing = "training" if trains else "running a forward pass"
            say(f"warning: out of memory while {doing}; repeating that with {saving.description}")
            if trains:
                for chunk in self._chunks:
                    vars(get_model_config(chunk)).update(recomputing(bool(self._config.recompute)))
            failed_pass.forget(self._chunks)
            gc.collect()  # the failed pass's activations also hang on its traceback
            torch.cuda.empty_cache()
            if clear_gradients is not None:
                clear_gradients()

    def _sum_terms(self, terms: list[Terms]) -> Metrics:
        """Collective. Sum each term over all micro-batches and ranks."""
        parallel = self._mesh.parallel
        speaks_for_stage = self._mesh.rank % (parallel.tp * parallel.cp) == 0  # TP and CP ranks have the same terms
        names = [name for part in terms for name in part]
        local_sums: Metrics = {}
        if names and speaks_for_stage:
            # One tensor, so that the host waits for the device only once.
            values = torch.stack([value.double().reshape(()) for part in terms for value in part.values()])
            for name, value in zip(names, values.tolist(), strict=True):
                local_sums[name] = local_sums.get(name, 0.0) + value

        totals: Metrics = {}
        for sums in self._mesh.gather_objects(local_sums):
            for name, value in sums.items():
                totals[name] = totals.get(name, 0.0) + value
        return totals


class FrozenModel(MegatronModel):
    """A model that is never trained: a reference, a teacher or a reward model. Building it is collective."""

    def __init__(
        self,
        model: Pretrained,
        config: TrainConfig,
        mesh: Mesh,
        seed: int = 0,
        offload: bool = False,
        vocab_size: int | None = None,
        user_config: TrainConfig | None = None,
        tower: Tower | None = None,
    ) -> None:
        """With a `vocab_size`, its distribution is over that many of its first ids.

        With `offload`, its weights are on the device only during a pass.
        """
        vocab_size = vocab_size or model.config.vocab_size
        super().__init__(model, config, mesh, seed, vocab_size, trainable=False, user_config=user_config, tower=tower)
        if offload:
            tensors = list(self.weights().values())
            if self.adapters:
                tensors += [shard.parameter.data for shard in self.adapters.shards]
            with_weights_on_device = Offload(tensors, mesh.device).on_device()  # as a decorator, it serves every call
            self._forward = with_weights_on_device(self._forward)


def _keep_likeliest(outputs: LossInput) -> _HostOutputs:
    assert outputs.ids is not None
    return _HostOutputs(_to_host(outputs.token_index), _to_host(outputs.logprobs_at_ids), _to_host(outputs.ids))


def _to_host(values: Tensor) -> Tensor:
    """Start a copy to the host. It may be read only once the device has been waited for."""
    return values.to("cpu", non_blocking=True)
