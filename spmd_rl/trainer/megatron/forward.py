"""The one forward path: micro-batches through Megatron's schedule and our head, into a function of the logprobs."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from numpy.typing import NDArray
from torch import Tensor

from spmd_rl.batch import FIRST_PICTURE_ID, Ints, Sampling
from spmd_rl.config import TrainConfig
from spmd_rl.losses.base import LossInput, OwnRows, rows_of, send_to_device
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.tower import Tower
from spmd_rl.plan.layout import has_sequence_parallelism
from spmd_rl.system.distributed import Mesh
from spmd_rl.system.terminal import progress
from spmd_rl.trainer.logprobs import Head, likeliest_ids, token_logprobs
from spmd_rl.trainer.masks import MaskTable
from spmd_rl.trainer.megatron.attention import Rope
from spmd_rl.trainer.megatron.convert import Chunk, MegatronModule
from spmd_rl.trainer.megatron.fp8_products import Fp8Products
from spmd_rl.trainer.megatron.pictures import PicturedParams, PictureInputs
from spmd_rl.trainer.microbatch import MicroBatch

type Terms = dict[str, Tensor]
# The further ids at which each trained token also gets a logprob, or how many of the model's own likeliest.
type FurtherIds = Tensor | OwnRows | int | None


class Forward:
    """Runs a model over micro-batches. Only a pipeline's shapes and an MoE's routing wait for the device."""

    def __init__(
        self, model: Pretrained, chunks: list[Chunk], config: TrainConfig, mesh: Mesh, vocab_size: int
    ) -> None:
        self.config = config
        self._chunks = chunks
        self._device = mesh.device
        self._vocab_size = vocab_size
        self._gives_values = model.has_score
        self._soft_cap = model.logit_soft_cap
        self._fp8 = None
        # A frozen copy of the policy has its role, and rounds as it does. Or the two would differ before any update.
        if config.products == "fp8" and model.role == "model":
            self._fp8 = Fp8Products(model, chunks, mesh.parallel.tp)
        self._rope = Rope(model, mesh.device)
        self._cp_group = parallel_state.get_context_parallel_group()
        self._sequence_parallel = has_sequence_parallelism(model, mesh.parallel)
        self._token_multiple = mesh.parallel.cp  # the number of ranks that split a micro-batch's tokens
        if self._sequence_parallel:
            self._token_multiple *= mesh.parallel.tp
        # Running sums: how many of the generator's routes the trainer would not have chosen, and how many it has seen.
        self.differences = torch.zeros(2, dtype=torch.int64, device=mesh.device)
        self._pictures: PictureInputs | None = None

    def see_with(self, tower: Tower) -> None:
        """From now on, take micro-batches with pictures too."""
        self._pictures = PictureInputs(tower, self._chunks, self._device, self._sequence_parallel)

    def __call__(
        self,
        micro_batches: list[MicroBatch],
        sampling: Sampling,
        consume: Callable[[LossInput], Terms],
        ids: FurtherIds = None,
        backward: bool = False,
    ) -> list[Terms]:
        """Collective. Return what `consume` gives for each micro-batch; with `backward`, its `loss` is differentiated.

        Only the last pipeline stage calls `consume`, and there all TP and CP ranks see the same, complete logprobs.
        """
        if not micro_batches:
            return []
        if self._pictures is not None:
            self._pictures.expect(micro_batches)
        elif any(micro.pictures for micro in micro_batches):
            raise ValueError("the batch has pictures, but the model was built without its vision tower")
        started = itertools.count()

        def finish(loss_input: LossInput) -> tuple[Tensor, int, Terms]:
            terms = consume(loss_input)
            logged = {name: value.detach() for name, value in terms.items()}
            loss = terms["loss"] if backward else loss_input.logprobs
            return loss, 0, logged  # Megatron wants a token count in the middle, for a scaling that the loss does here

        def step(remaining: Iterator[MicroBatch], chunk: Chunk) -> tuple[LossInput | Tensor, Callable[..., object]]:
            report(next(started) / (len(micro_batches) * len(self._chunks)))
            micro_batch = next(remaining).padded(self._token_multiple)
            return self._run_chunk(chunk, micro_batch, sampling, ids), finish

        products = self._fp8.in_a_pass(bool(self.config.keep_fp8_weights)) if self._fp8 else contextlib.nullcontext()
        with products, torch.set_grad_enabled(backward), progress("training" if backward else "scoring") as report:
            return get_forward_backward_func()(
                forward_step_func=step,
                data_iterator=[iter(micro_batches) for _ in self._chunks],
                model=self._chunks,
                num_microbatches=len(micro_batches),
                seq_length=max(len(micro_batch.tokens) for micro_batch in micro_batches),
                micro_batch_size=1,
                forward_only=not backward,
            )

    def _run_chunk(self, chunk: Chunk, micro: MicroBatch, sampling: Sampling, ids: FurtherIds) -> LossInput | Tensor:
        """Return the loss's input, or on an earlier pipeline stage the hidden states for the next."""
        count = len(micro.tokens) // self._cp_group.size()
        local = slice(self._cp_group.rank() * count, (self._cp_group.rank() + 1) * count)  # this rank's tokens
        tokens = self._send(np.where(micro.tokens < FIRST_PICTURE_ID, micro.tokens, 0)[local])[None]
        positions = micro.positions if self._pictures is None else self._pictures.positions(micro)
        packed = PicturedParams(qkv_format="thd", host=micro, rotations=self._rope(self._send(positions[local])))
        packed.ids = tokens
        if micro.routes is not None:
            packed.routes = self._send(micro.routes[local])

        embeddings = None
        if self._pictures is not None:
            embeddings = self._pictures.embed(chunk, micro, local, tokens, packed)

        run_head = functools.partial(self._run_head, micro, local, sampling, ids)
        result = chunk(tokens, None, None, embeddings, packed_seq_params=packed, output_processor=run_head)
        if packed.routing_differences:
            self.differences.add_(torch.stack(list(packed.routing_differences.values())).sum(0))
        return result

    def _run_head(
        self,
        micro: MicroBatch,
        local: slice,
        sampling: Sampling,
        ids: FurtherIds,
        hidden_states: Tensor,
        output_layer: MegatronModule,
        output_weight: Tensor | None,
        **_: object,
    ) -> LossInput:
        """Go from the last hidden states to the loss's input. Megatron calls this in place of its own head."""
        head = self._head(output_layer.weight if output_weight is None else output_weight)
        if self._sequence_parallel:  # the head itself sums the gradient over these ranks
            hidden_states = tensor_parallel.gather_from_sequence_parallel_region(hidden_states, False)
        # Of the micro-batch's trained tokens, those that are predicted from this rank's positions.
        places = np.flatnonzero((local.start <= micro.predictors) & (micro.predictors < local.stop))
        hidden = hidden_states.squeeze(1).index_select(0, self._send(micro.predictors[places] - local.start))
        if micro.masks and not self._gives_values:
            masks = tuple(micro.masks[place] for place in places)
            head = replace(head, masks=MaskTable.of(masks, head.first_id, len(head.weight), self._device))

        targets = self._send(micro.targets[places])[:, None]  # [tokens, 1 + further ids]
        likeliest = None
        if isinstance(ids, int):
            targets = torch.cat([targets, likeliest_ids(hidden, head, ids)], 1)
            likeliest = self._gather_over_cp(targets[:, 1:], places, len(micro.targets))
        elif ids is not None:
            further_ids = rows_of(ids, torch.from_numpy(micro.token_index[places]), self._device)
            targets = torch.cat([targets, further_ids], 1)

        if self._gives_values:  # which stand where a policy has its logprobs
            logprobs = hidden.float() @ head.weight.float().T
            entropy = hidden.new_zeros(len(hidden), dtype=torch.float32)
        else:
            logprobs, entropy = token_logprobs(hidden, head, targets, sampling)
        logprobs = self._gather_over_cp(logprobs, places, len(micro.targets))
        entropy = self._gather_over_cp(entropy, places, len(micro.targets))
        return LossInput(
            logprobs[:, 0],
            entropy,
            logprobs[:, 1:],
            self._send(micro.token_index),
            self._send(micro.sequences),
            self._send(micro.owner),
            likeliest,
            torch.from_numpy(micro.token_index),
        )

    def _head(self, weight: Tensor) -> Head:
        config = self.config
        group = parallel_state.get_tensor_model_parallel_group()
        grad_buffer = getattr(weight, "main_grad", None)  # a frozen head has none
        head = Head(weight, self._vocab_size, config.logprob_chunk_tokens, group, grad_buffer, bool(config.keep_logits))
        return replace(head, soft_cap=self._soft_cap)

    def _gather_over_cp(self, values: Tensor, places: Ints, count: int) -> Tensor:
        """Collective. Each CP rank gets all `count` per-token values, and differentiates through its own alone."""
        if self._cp_group.size() == 1:
            return values
        spread = values.new_zeros(count, *values.shape[1:]).index_copy(0, self._send(places), values)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(spread, self._cp_group)

    def _send(self, values: NDArray[np.integer]) -> Tensor:
        return send_to_device(torch.from_numpy(values), self._device)
