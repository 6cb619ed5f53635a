"""vLLM's model runner is written in Triton, which a CPU can only interpret, at 45 ms a token or more.

These are the kernels of every request and step in torch, with the same results and the same random numbers. They take
the originals' arguments, strides and all, and know nothing of draft tokens. The rarer kernels stay interpreted.

A request has a `row` in the runner's tables for as long as it runs, and `rows` lists those of the step's batch.
"""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.block_table import BlockTables


def _write_rows(
    table: Tensor, stride: int, rows: Tensor, starts: Tensor, values: Tensor, ends: Tensor, *_: object, **__: object
) -> None:
    """Write the run of `values` that ends at each of the `ends` into a row, from one of the `starts` on."""
    counts = ends.diff(prepend=ends.new_zeros(1))
    shifts = (rows.long() * stride + starts - (ends - counts)).repeat_interleave(counts)
    table.view(-1)[shifts + torch.arange(len(shifts))] = values[: len(shifts)].to(table.dtype)


def _feed_prompts(ids: Tensor, *arguments: Tensor, **_: object) -> None:
    """Write into `ids` the prompts' tokens that this step computes."""
    *_for_drafts, rows, starts, history, _stride, prefill, computed = arguments
    counts = starts[: len(rows) + 1].diff()
    owners = rows.repeat_interleave(counts)
    places = torch.arange(int(starts[len(rows)]))
    positions = places + (computed[rows] - starts[: len(rows)]).repeat_interleave(counts)
    is_fed = computed[owners] < prefill[owners]
    ids[places[is_fed]] = history[owners[is_fed], positions[is_fed]].to(ids.dtype)


def _write_positions_and_lengths(
    positions: Tensor, lengths: Tensor, rows: Tensor, starts: Tensor, computed: Tensor, *_: object, **__: object
) -> None:
    counts = starts[: len(rows) + 1].diff()
    lengths[: len(rows)] = computed[rows] + counts
    lengths[len(rows) :] = 0
    shifts = (computed[rows] - starts[: len(rows)]).repeat_interleave(counts)
    positions[: len(shifts)] = torch.arange(len(shifts)) + shifts


def _feed_last_tokens(
    ids: Tensor,
    rows: Tensor,
    last: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prefill: Tensor,
    *arguments: Tensor,
    **_: object,
) -> None:
    """Write into `ids` the token that each decoding request has sampled last."""
    predictors = arguments[-1]  # the place of each request's last token in the step
    predictors.copy_(starts[1 : len(rows) + 1] - 1)
    is_decoding = lengths[: len(rows)] > prefill[rows]
    ids[predictors[is_decoding]] = last.view(-1)[rows[is_decoding]].to(ids.dtype)


def _count_samples(
    sampled: Tensor, rejected: Tensor, lengths: Tensor, _: Tensor, rows: Tensor, prefill: Tensor, **__: object
) -> None:
    """A request gets one token, or none if its prompt is not yet complete."""
    sampled.copy_(lengths[: len(rows)] >= prefill[rows])
    rejected.zero_()


def _record_samples(rows: Tensor, computed: Tensor, last: Tensor, *arguments: Tensor, **_: object) -> None:
    """Append the sampled tokens to their requests' histories."""
    _penalty_counts, _stride, tokens, _stride, sampled, rejected, starts, history, _stride, totals = arguments[:10]
    computed[rows] += starts[: len(rows) + 1].diff() - rejected
    rows = rows[sampled > 0]
    tokens = tokens[sampled > 0]
    history[rows[:, None], totals[rows, None] + torch.arange(tokens.shape[1])] = tokens.to(history.dtype)
    last.view(-1)[rows] = tokens[:, -1].to(last.dtype)
    totals[rows] += tokens.shape[1]


def _apply_masks(
    logits: Tensor, _stride: int, requests: Tensor, starts: Tensor, masks: Tensor, *_: object, **__: object
) -> None:
    """Leave each of the `requests` only the logits whose bits are set in its mask."""
    is_allowed = np.unpackbits(masks.numpy().view(np.uint8), axis=1, count=logits.shape[1], bitorder="little")
    places = starts[requests]
    logits[places] = logits[places].masked_fill(torch.from_numpy(is_allowed == 0), -torch.inf)


def _divide_by_temperature(
    logits: Tensor, _stride: int, rows: Tensor, temperatures: Tensor, *_: object, **__: object
) -> None:
    logits /= temperatures[rows].where(temperatures[rows] > 0, 1)[:, None]


def _sample(winners: Tensor, *arguments: Tensor, APPLY_TEMPERATURE: bool, **_: object) -> None:
    """Draw by Gumbel-max. The original has a winner for each block of the vocabulary; here all get the row's."""
    logits, _stride, _bias, _stride, rows, seeds, positions, temperatures, size = arguments[-9:]
    temperature = temperatures[rows, None]
    uniform = _uniform(seeds[rows].numpy(), positions[: len(rows)].numpy(), int(size))
    noise = uniform.neg_().log1p_().neg_().log_().neg_()  # -log(-log(1 - uniform))
    scaled = logits / temperature if APPLY_TEMPERATURE else logits
    winners[:] = (scaled + noise).where(temperature > 0, logits).argmax(1, keepdim=True)


def _pick_winners(
    winners: Tensor, _stride: int, _values: Tensor, _values_stride: int, sampled: Tensor, *_: object, **__: object
) -> None:
    sampled.copy_(winners[:, 0])


def _uniform(seeds: NDArray[np.int64], positions: NDArray[np.int64], size: int) -> Tensor:
    """Return [tokens, size] in (0, 1), by MurmurHash3 of the seed's two halves, the position and the id."""

    def rotate(words: NDArray[np.uint32], bits: int) -> NDArray[np.uint32]:
        return words << np.uint32(bits) | words >> np.uint32(32 - bits)

    state = np.zeros(1, np.uint32)
    for word in (seeds[:, None], seeds[:, None] >> 32, positions[:, None], np.arange(size)):
        state = state ^ rotate(word.astype(np.uint32) * 0xCC9E2D51, 15) * 0x1B873593
        state = rotate(state, 13) * 5 + 0xE6546B64
    state ^= 16  # the message's length in bytes
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state ^= state >> shift
        state *= factor
    return torch.from_numpy((state.astype(np.float32) + 0.5) / 2**32).clamp_(max=1 - 2**-24)


def _write_logprobs(output: Tensor, logits: Tensor, _stride: int, ids: Tensor, *_: object, **__: object) -> None:
    output.copy_(logits.float().log_softmax(1).gather(1, ids))


def _write_ranks(output: Tensor, logits: Tensor, _stride: int, ids: Tensor, *_: object, **__: object) -> None:
    output.copy_((logits >= logits.gather(1, ids.view(-1, 1).long())).sum(1))


def _count_accepted(rows: Tensor, sampled: Tensor, accepted: Tensor) -> None:
    accepted[rows] = sampled.clamp(min=1).to(accepted.dtype)


def _leave_blocks(*_: object, **__: object) -> None:
    """The original clears a new block that may have held a mixer's state. Our attention reads only what is written."""


KERNELS = {
    "vllm.v1.worker.utils._zero_kv_blocks_kernel": _leave_blocks,
    "vllm.v1.worker.gpu.model_states.mamba_hybrid._scatter_num_accepted_kernel": _count_accepted,
    "vllm.v1.worker.gpu.buffer_utils._apply_write_kernel": _write_rows,
    "vllm.v1.worker.gpu.input_batch._prepare_prefill_inputs_kernel": _feed_prompts,
    "vllm.v1.worker.gpu.input_batch._prepare_pos_seq_lens_kernel": _write_positions_and_lengths,
    "vllm.v1.worker.gpu.input_batch._combine_sampled_and_draft_tokens_kernel": _feed_last_tokens,
    "vllm.v1.worker.gpu.input_batch._get_num_sampled_and_rejected_kernel": _count_samples,
    "vllm.v1.worker.gpu.input_batch._post_update_kernel": _record_samples,
    "vllm.v1.worker.gpu.structured_outputs._apply_grammar_bitmask_kernel": _apply_masks,
    "vllm.v1.worker.gpu.sample.gumbel._temperature_kernel": _divide_by_temperature,
    "vllm.v1.worker.gpu.sample.gumbel._gumbel_sample_kernel": _sample,
    "vllm.v1.worker.gpu.sample.gumbel._gumbel_combine_kernel": _pick_winners,
    "vllm.v1.worker.gpu.sample.logprob._topk_log_softmax_kernel": _write_logprobs,
    "vllm.v1.worker.gpu.sample.logprob._ranks_kernel": _write_ranks,
}


class _TablesInTorch:
    """Methods of `BlockTables` whose kernels are given raw addresses, and so cannot be replaced by themselves."""

    def apply_staged_writes(self: BlockTables) -> None:
        for table in self.block_tables:
            table.apply_write()
        self.num_blocks.copy_to_uva()

    def gather_block_tables(self: BlockTables, rows: Tensor, num_reqs_padded: int, **_: object) -> tuple[Tensor, ...]:
        for group, gathered in enumerate(self.input_block_tables):
            is_held = torch.arange(gathered.shape[1]) < self.num_blocks.gpu[group, rows, None]
            gathered[: len(rows)] = self.block_tables[group].gpu[rows] * is_held
            gathered[len(rows) :] = 0
        return tuple(table[:num_reqs_padded] for table in self.input_block_tables)

    def compute_slot_mappings(
        self: BlockTables, rows: Tensor, starts: Tensor, positions: Tensor, num_tokens_padded: int
    ) -> Tensor:
        slots = self.slot_mappings.fill_(-1)
        owners = rows.repeat_interleave(starts[: len(rows) + 1].diff())
        positions = positions[: len(owners)]
        for group, size in enumerate(self.block_sizes):
            if self._slot_mapping_enabled[group]:
                blocks = self.block_tables[group].gpu[owners, positions // size]
                slots[group, : len(owners)] = blocks * size + positions % size
        return slots[:, :num_tokens_padded]


def apply() -> None:
    from vllm.platforms import cpu
    from vllm.triton_utils.dispatcher import register_kernels
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.worker.gpu import model_runner

    with warnings.catch_warnings(action="ignore"):  # it looks at every module's members, deprecated ones too
        register_kernels(KERNELS)
    for name in KERNELS:  # ours have no block sizes for the platform to tune
        cpu._TRITON_CPU_KERNEL_HEURISTICS.pop(name, None)
    model_runner.BlockTables = type("BlockTables", (_TablesInTorch, model_runner.BlockTables), {})
    topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch  # not a compiled kernel
