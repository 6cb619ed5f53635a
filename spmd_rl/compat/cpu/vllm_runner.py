"""vLLM's model runner is written in Triton, which a CPU can only interpret, at 45 ms a token or more.

These are the kernels of every request and step in torch, with the same results and the same random numbers. They take
the originals' arguments, strides and all, and know nothing of draft tokens. The rarer kernels stay interpreted.

A request has a `row` in the runner's tables for as long as it runs, and `rows` lists those of the step's batch.
"""

import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def _write_rows(
    table: Tensor, stride: int, rows: Tensor, starts: Tensor, values: Tensor, ends: Tensor, *_: Any, **__: Any
) -> None:
    counts = ends.diff(prepend=ends.new_zeros(1))
    shifts = (rows.long() * stride + starts - (ends - counts)).repeat_interleave(counts)
    table.view(-1)[shifts + torch.arange(len(shifts))] = values[: len(shifts)].to(table.dtype)


def _feed_prompts(ids: Tensor, *more: Any, **_: Any) -> None:
    *_for_drafts, rows, starts, history, _stride, prefill, computed = more
    counts = starts[: len(rows) + 1].diff()
    owners, places = rows.repeat_interleave(counts), torch.arange(int(starts[len(rows)]))
    positions = places + (computed[rows] - starts[: len(rows)]).repeat_interleave(counts)
    is_fed = computed[owners] < prefill[owners]
    ids[places[is_fed]] = history[owners[is_fed], positions[is_fed]].to(ids.dtype)


def _positions_and_lengths(
    positions: Tensor, lengths: Tensor, rows: Tensor, starts: Tensor, computed: Tensor, *_: Any, **__: Any
) -> None:
    counts = starts[: len(rows) + 1].diff()
    lengths[: len(rows)], lengths[len(rows) :] = computed[rows] + counts, 0
    shifts = (computed[rows] - starts[: len(rows)]).repeat_interleave(counts)
    positions[: len(shifts)] = torch.arange(len(shifts)) + shifts


def _feed_last_tokens(
    ids: Tensor, rows: Tensor, last: Tensor, starts: Tensor, lengths: Tensor, prefill: Tensor, *more: Any, **_: Any
) -> None:
    *_others, predictors = more
    predictors.copy_(starts[1 : len(rows) + 1] - 1)
    is_decoding = lengths[: len(rows)] > prefill[rows]
    ids[predictors[is_decoding]] = last.view(-1)[rows[is_decoding]].to(ids.dtype)


def _count_samples(
    sampled: Tensor, rejected: Tensor, lengths: Tensor, _: Tensor, rows: Tensor, prefill: Tensor
) -> None:
    """A request whose prompt is not yet whole gets no token."""
    sampled.masked_fill_(lengths[: len(rows)] < prefill[rows], 0)
    rejected.zero_()


def _record_samples(rows: Tensor, computed: Tensor, last: Tensor, *more: Any, **_: Any) -> None:
    _counts_for_penalties, _stride, tokens, _stride, sampled, rejected, starts, history, _stride, totals = more[:10]
    computed[rows] += starts[: len(rows) + 1].diff() - rejected
    rows, tokens = rows[sampled > 0], tokens[sampled > 0]
    history[rows[:, None], totals[rows, None] + torch.arange(tokens.shape[1])] = tokens.to(history.dtype)
    last.view(-1)[rows] = tokens[:, -1].to(last.dtype)
    totals[rows] += tokens.shape[1]


def _divide_by_temperature(logits: Tensor, _: int, rows: Tensor, temperatures: Tensor, *__: Any, **___: Any) -> None:
    logits /= temperatures[rows].where(temperatures[rows] > 0, 1)[:, None]


def _sample(winners: Tensor, *more: Any, APPLY_TEMPERATURE: bool, **_: Any) -> None:
    """Gumbel-max. The original finds a winner in each block of the vocabulary; here all columns get the row's."""
    logits, _stride, _bias, _stride, rows, seeds, positions, temperatures, size = more[-9:]
    temperature = temperatures[rows, None]
    uniform = _uniform(seeds[rows].numpy(), positions[: len(rows)].numpy(), size)
    noise = uniform.neg_().log1p_().neg_().log_().neg_()
    noised = (logits / temperature if APPLY_TEMPERATURE else logits) + noise
    winners[:] = noised.where(temperature > 0, logits).argmax(1, keepdim=True)


def _pick_winners(winners: Tensor, _: int, __: Tensor, ___: int, sampled: Tensor, *more: Any, **sizes: Any) -> None:
    sampled.copy_(winners[:, 0])


def _uniform(seeds: NDArray[np.int64], positions: NDArray[np.int64], size: int) -> Tensor:
    """[tokens, size] in (0, 1): MurmurHash3 of the seed's two halves, the position and the id."""

    def rotated(words: Any, bits: int) -> Any:
        return words << bits | words >> (32 - bits)

    state: Any = np.uint32(0)
    for word in (seeds[:, None], seeds[:, None] >> 32, positions[:, None], np.arange(size)):
        state = state ^ rotated(word.astype(np.uint32) * 0xCC9E2D51, 15) * 0x1B873593
        state = rotated(state, 13) * 5 + 0xE6546B64
    state ^= 16  # the message's length in bytes
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state ^= state >> shift
        state *= factor
    return torch.from_numpy((state.astype(np.float32) + 0.5) / 2**32).clamp_(max=1 - 2**-24)


def _logprobs(output: Tensor, logits: Tensor, _: int, ids: Tensor, *__: Any, **___: Any) -> None:
    output.copy_(logits.float().log_softmax(1).gather(1, ids))


def _ranks(output: Tensor, logits: Tensor, _: int, ids: Tensor, *__: Any, **___: Any) -> None:
    output.copy_((logits >= logits.gather(1, ids.view(-1, 1).long())).sum(1))


def _count_accepted(rows: Tensor, sampled: Tensor, accepted: Tensor) -> None:
    accepted[rows] = sampled.clamp(min=1).to(accepted.dtype)


def _leave_blocks(*_: Any, **__: Any) -> None:
    """The original clears a new block that may have held a mixer's state. Our attention reads only what is written."""


KERNELS = {
    "vllm.v1.worker.utils._zero_kv_blocks_kernel": _leave_blocks,
    "vllm.v1.worker.gpu.model_states.mamba_hybrid._scatter_num_accepted_kernel": _count_accepted,
    "vllm.v1.worker.gpu.buffer_utils._apply_write_kernel": _write_rows,
    "vllm.v1.worker.gpu.input_batch._prepare_prefill_inputs_kernel": _feed_prompts,
    "vllm.v1.worker.gpu.input_batch._prepare_pos_seq_lens_kernel": _positions_and_lengths,
    "vllm.v1.worker.gpu.input_batch._combine_sampled_and_draft_tokens_kernel": _feed_last_tokens,
    "vllm.v1.worker.gpu.input_batch._get_num_sampled_and_rejected_kernel": _count_samples,
    "vllm.v1.worker.gpu.input_batch._post_update_kernel": _record_samples,
    "vllm.v1.worker.gpu.sample.gumbel._temperature_kernel": _divide_by_temperature,
    "vllm.v1.worker.gpu.sample.gumbel._gumbel_sample_kernel": _sample,
    "vllm.v1.worker.gpu.sample.gumbel._gumbel_combine_kernel": _pick_winners,
    "vllm.v1.worker.gpu.sample.logprob._topk_log_softmax_kernel": _logprobs,
    "vllm.v1.worker.gpu.sample.logprob._ranks_kernel": _ranks,
}


class _TablesInTorch:
    """Methods of `BlockTables` whose kernels are given raw addresses, and so cannot be replaced by themselves."""

    def apply_staged_writes(self: Any) -> None:
        for table in self.block_tables:
            table.apply_write()
        self.num_blocks.copy_to_uva()

    def gather_block_tables(self: Any, rows: Tensor, num_reqs_padded: int, **_: Any) -> tuple[Tensor, ...]:
        for group, gathered in enumerate(self.input_block_tables):
            is_held = torch.arange(gathered.shape[1]) < self.num_blocks.gpu[group, rows, None]
            gathered[: len(rows)], gathered[len(rows) :] = self.block_tables[group].gpu[rows] * is_held, 0
        return tuple(table[:num_reqs_padded] for table in self.input_block_tables)

    def compute_slot_mappings(
        self: Any, rows: Tensor, starts: Tensor, positions: Tensor, num_tokens_padded: int
    ) -> Tensor:
        slots, owners = self.slot_mappings.fill_(-1), rows.repeat_interleave(starts[: len(rows) + 1].diff())
        positions = positions[: len(owners)]
        for group, size in enumerate(self.block_sizes):
            if self._slot_mapping_enabled[group]:
                blocks = self.block_tables[group].gpu[owners, positions // size]
                slots[group, : len(owners)] = blocks * size + positions % size
        return slots[:, :num_tokens_padded]


def apply() -> None:
    from vllm.triton_utils.dispatcher import register_kernels
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.worker.gpu import model_runner

    with warnings.catch_warnings(action="ignore"):  # it looks at every module's members, deprecated ones too
        register_kernels(KERNELS)
    model_runner.BlockTables = type("BlockTables", (_TablesInTorch, model_runner.BlockTables), {})
    topk_topp_sampler.HAS_TRITON = False  # it then takes its own torch code
