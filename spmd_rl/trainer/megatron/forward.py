"""The one forward path: micro-batches through Megatron's schedule and our head, into a function of the scores."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from spmd_rl.batch import Ints, Sampling
from spmd_rl.config import TrainConfig
from spmd_rl.losses.base import LossInput, OwnRows, rows_of, sent
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.layout import has_sequence_parallelism
from spmd_rl.system.distributed import Mesh
from spmd_rl.system.terminal import progress
from spmd_rl.trainer.logprobs import Head, likeliest_ids, token_logprobs
from spmd_rl.trainer.megatron.attention import Layout, Rope
from spmd_rl.trainer.microbatch import MicroBatch

type Terms = dict[str, Tensor]


class Forward:
    """Runs a model over micro-batches. Only a pipeline's shapes and an MoE's routing wait for the device."""

    def __init__(self, model: Pretrained, chunks: list[Any], config: TrainConfig, mesh: Mesh, vocab_size: int) -> None:
        self._chunks, self.config, self._device = chunks, config, mesh.device
        self._vocab_size, self._rope = vocab_size, Rope(model, mesh.device)
        self._sequence_parallel = has_sequence_parallelism(model, mesh.parallel)
        self._token_multiple = mesh.parallel.cp * (mesh.parallel.tp if self._sequence_parallel else 1)
        self._has_score = model.has_score
        self._context = parallel_state.get_context_parallel_group()
        self.differences = torch.zeros(2, dtype=torch.int64, device=mesh.device)  # a running sum of the layouts'

    def __call__(
        self,
        micro_batches: list[MicroBatch],
        sampling: Sampling,
        consume: Callable[[LossInput], Terms],
        ids: Tensor | OwnRows | int | None = None,
        backward: bool = False,
    ) -> list[Terms]:
        """Collective. What `consume` returns for each micro-batch; with `backward`, its `loss` is differentiated.

        Only the last pipeline stage calls it, and there all TP and CP ranks see the same, whole scores.
        `ids` are the further ids to score for each trained token, or how many of the model's own likeliest.
        """

        def finish(scores: LossInput) -> tuple[Tensor, int, Terms]:
            terms = consume(scores)
            logged = {name: value.detach() for name, value in terms.items()}
            # Megatron wants a token count in the middle, for a scaling that we leave to the loss.
            return terms["loss"] if backward else scores.logprobs, 0, logged

        def step(remaining: Iterator[MicroBatch], chunk: Any) -> Any:
            report(next(started) / (len(micro_batches) * len(self._chunks)))
            return self._scores(chunk, next(remaining).padded(self._token_multiple), sampling, ids), finish

        if not micro_batches:
            return []
        started = itertools.count()
        with torch.set_grad_enabled(backward), progress("training" if backward else "scoring") as report:
            return get_forward_backward_func()(
                forward_step_func=step,
                data_iterator=[iter(micro_batches) for _ in self._chunks],
                model=self._chunks,
                num_microbatches=len(micro_batches),
                seq_length=max(len(micro_batch.tokens) for micro_batch in micro_batches),
                micro_batch_size=1,
                forward_only=not backward,
            )

    def _scores(
        self, chunk: Any, micro: MicroBatch, sampling: Sampling, ids: Tensor | OwnRows | int | None
    ) -> LossInput | Tensor:
        """The scores, or on an earlier pipeline stage the hidden states for the next."""
        count = len(micro.tokens) // self._context.size()
        own = slice(self._context.rank() * count, (self._context.rank() + 1) * count)

        def score(hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, **_: Any) -> LossInput:
            weight = output_layer.weight if output_weight is None else output_weight
            group = parallel_state.get_tensor_model_parallel_group()
            config, grads = self.config, getattr(weight, "main_grad", None)
            head = Head(weight, self._vocab_size, config.logprob_chunk_tokens, group, grads, bool(config.keep_logits))
            if self._sequence_parallel:  # the head itself sums the gradient over these ranks
                hidden_states = tensor_parallel.gather_from_sequence_parallel_region(hidden_states, False)
            here = np.flatnonzero((own.start <= micro.predictors) & (micro.predictors < own.stop))
            hidden = hidden_states.squeeze(1).index_select(0, self._send(micro.predictors[here] - own.start))
            wanted = self._send(micro.targets[here])[:, None]
            further = None
            if isinstance(ids, int):
                wanted = torch.cat([wanted, likeliest_ids(hidden, head, ids)], 1)
                further = self._from_all_slices(wanted[:, 1:], here, len(micro.targets))
            elif ids is not None:
                wanted = torch.cat([wanted, rows_of(ids, torch.from_numpy(micro.token_index[here]), self._device)], 1)
            if self._has_score:  # which stands where a policy has its logprob
                scored = hidden.float() @ weight.float().T, hidden.new_zeros(len(hidden), dtype=torch.float32)
            else:
                scored = token_logprobs(hidden, head, wanted, sampling)
            logprobs, entropy = (self._from_all_slices(values, here, len(micro.targets)) for values in scored)
            index, sequences, owner = map(self._send, (micro.token_index, micro.sequences, micro.owner))
            host_index = torch.from_numpy(micro.token_index)
            return LossInput(logprobs[:, 0], entropy, logprobs[:, 1:], index, sequences, owner, further, host_index)

        tokens = self._send(micro.tokens[own])[None]
        result = chunk(
            tokens, None, None, packed_seq_params=(layout := self._layout(micro, own)), output_processor=score
        )
        if layout.differences:
            self.differences.add_(torch.stack(list(layout.differences.values())).sum(0))
        return result

    def _from_all_slices(self, values: Tensor, places: Ints, count: int) -> Tensor:
        """Each context-parallel rank gets all per-token values, and differentiates through its own alone."""
        if self._context.size() == 1:
            return values
        spread = values.new_zeros(count, *values.shape[1:]).index_copy(0, self._send(places), values)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(spread, self._context)

    def _layout(self, micro: MicroBatch, own: slice) -> Layout:
        return Layout(
            qkv_format="thd",
            host=micro,
            rotations=self._rope(self._send(micro.positions[own])),
            routes=None if micro.routes is None else sent(torch.from_numpy(micro.routes[own]), self._device),
        )

    def _send(self, values: Ints) -> Tensor:
        return sent(torch.from_numpy(values), self._device)
