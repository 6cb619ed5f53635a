"""Draws each token and finds its logprob in one pass over the logits, with vLLM's own noise and so its samples.

vLLM reads them four times, and more with a temperature. Three of its passes give a whole row to one block of threads,
which leaves most of a GPU idle when few sequences are left.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.triton_utils import tl, triton
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import get_num_sampled_and_rejected
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler

_PART = 2048  # of the vocabulary, for one block of threads


class OnePassSampler(Sampler):
    """Its requests must ask for the sampled token's logprob and nothing else."""

    def __call__(self, logits: Tensor, input_batch: Any) -> SamplerOutput:
        batch, states = input_batch, self.sampling_states
        rows, positions = batch.expanded_idx_mapping, batch.positions[batch.logits_indices]
        if is_cut := bool(self.may_mask_logits[batch.idx_mapping_np].any()):  # by top-k or top-p, after the temperature
            known = batch.input_ids[batch.logits_indices], batch.expanded_local_pos
            lengths = batch.seq_lens_cpu_upper_bound.numpy()
            logits = self.apply_sampling_params(
                logits, rows, batch.idx_mapping, batch.idx_mapping_np, positions, *known, lengths
            )
        ids, logprobs = draw(logits, rows, states.temperature.gpu, states.seeds.gpu, positions, is_cut)
        ones, prompts = batch.seq_lens.new_ones(batch.num_reqs), self.req_states.prefill_len.gpu
        counts = get_num_sampled_and_rejected(ones, batch.seq_lens, batch.cu_num_logits, batch.idx_mapping, prompts)
        scores = LogprobsTensors(ids[:, None], logprobs[:, None], selected_token_ranks=ids)  # nothing reads the ranks
        return SamplerOutput(ids[:, None], scores, num_nans=None, num_sampled=counts[0], num_rejected=counts[1])


def apply(sampler: Sampler) -> None:
    sampler.__class__ = OnePassSampler


def draw(
    logits: Tensor, rows: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor, is_divided: bool
) -> tuple[Tensor, Tensor]:
    """The ids and their logprobs. `rows` indexes the `temperatures`, of which 0 is greedy, and the `seeds`."""
    count, size = logits.shape
    parts = triton.cdiv(size, _PART)
    found = logits.new_empty(count, 5, parts, dtype=torch.float32)
    ids, logprobs = logits.new_empty(count, dtype=torch.int64), logits.new_empty(count, dtype=torch.float32)
    _search[count, parts](
        found, logits, rows, temperatures, seeds, positions, is_divided, logits.stride(0), size, _PART
    )
    _merge[(count,)](found, ids, logprobs, size, parts, triton.next_power_of_2(parts))
    return ids, logprobs


@triton.jit
def _search(
    found: tl.tensor,
    logits: tl.tensor,
    rows: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    IS_DIVIDED: tl.constexpr,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    """Finds a part's best score with noise, that token's id and logit, the highest logit, and the mass below it."""
    token, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    row, ids = tl.load(rows + token), part * PART + tl.arange(0, PART)
    temperature, seed, position = tl.load(temperatures + row), tl.load(seeds + row), tl.load(positions + token)
    values = tl.load(logits + token * STRIDE + ids, ids < SIZE, float("-inf")).to(tl.float32)
    if not IS_DIVIDED:
        values /= tl.where(temperature == 0, 1.0, temperature)
    score, at = gumbel_noised_argmax(values, ids, ids < SIZE, seed, position, temperature, False, False, False)
    peak = tl.maximum(tl.max(values), -1e30)  # a cut may leave nothing of a part
    own = found + token * 5 * parts + part
    tl.store(own, score)
    tl.store(own + parts, part * PART + at)  # exact in fp32 below 2**24
    tl.store(own + 2 * parts, tl.sum(tl.where(tl.arange(0, PART) == at, values, 0.0)))
    tl.store(own + 3 * parts, peak)
    tl.store(own + 4 * parts, tl.sum(tl.exp(values - peak)))


@triton.jit
def _merge(
    found: tl.tensor, ids: tl.tensor, logprobs: tl.tensor, SIZE: tl.constexpr, PARTS: tl.constexpr, PADDED: tl.constexpr
) -> None:
    """Logits that are not numbers give such a logprob, and some id within the vocabulary."""
    token, part = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    own = found + token * 5 * PARTS
    best = tl.minimum(tl.argmax(tl.load(own + part, part < PARTS, float("-inf")), 0), PARTS - 1)
    peaks = tl.load(own + 3 * PARTS + part, part < PARTS, float("-inf"))
    peak = tl.max(peaks)
    mass = tl.sum(tl.load(own + 4 * PARTS + part, part < PARTS, 0) * tl.exp(peaks - peak))
    tl.store(ids + token, tl.minimum(tl.load(own + PARTS + best).to(tl.int64), SIZE - 1))
    tl.store(logprobs + token, tl.load(own + 2 * PARTS + best) - peak - tl.log(mass))
