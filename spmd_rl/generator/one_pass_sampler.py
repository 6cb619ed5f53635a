"""Draws each token and finds its logprob in one pass over the logits, where vLLM has four or more.

That pass only weighs the parts of the vocabulary. One part is then drawn, and a token within it, so that few tokens
need any noise. As in vLLM, the noise follows from the request's seed and the token's position.
"""

import torch
from torch import Tensor
from vllm.model_executor.layers.vocab_parallel_embedding import pad_vocab_size
from vllm.triton_utils import tl, triton
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import InputBatch, get_num_sampled_and_rejected
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler

_PART = 2048  # of the vocabulary, for one block of threads


class OnePassSampler(Sampler):
    """vLLM's sampler, for requests that ask for the sampled token's logprob and nothing else."""

    # [the most sequences] each one's count of sampled and of rejected tokens, in a decode step
    ones: Tensor
    zeros: Tensor

    def __call__(self, logits: Tensor, input_batch: InputBatch) -> SamplerOutput:
        batch = input_batch
        rows = batch.expanded_idx_mapping
        positions = batch.positions[: batch.num_reqs]
        if batch.has_prefill:
            positions = batch.positions[batch.logits_indices]
        is_filtered = bool(self.may_mask_logits[batch.idx_mapping_np].any())  # by top-k or top-p
        if is_filtered:  # this also divides by the temperature
            logits = self.apply_sampling_params(
                logits,
                rows,
                batch.idx_mapping,
                batch.idx_mapping_np,
                positions,
                batch.input_ids[batch.logits_indices],
                batch.expanded_local_pos,
                batch.seq_lens_cpu_upper_bound.numpy(),
            )
        states = self.sampling_states
        ids, logprobs = draw(logits, rows, states.temperature.gpu, states.seeds.gpu, positions, is_divided=is_filtered)

        sampled = self.ones[: batch.num_reqs]
        rejected = self.zeros[: batch.num_reqs]
        if batch.has_prefill:  # a prompt that is not yet complete gets no token
            sampled, rejected = get_num_sampled_and_rejected(
                sampled.clone(), batch.seq_lens, batch.cu_num_logits, batch.idx_mapping, self.req_states.prefill_len.gpu
            )
        tensors = LogprobsTensors(ids[:, None], logprobs[:, None], selected_token_ranks=ids)  # nothing reads the ranks
        return SamplerOutput(ids[:, None], tensors, num_nans=None, num_sampled=sampled, num_rejected=rejected)


def install(sampler: Sampler) -> None:
    """Turn the runner's sampler into ours, with the state that it has."""
    sampler.__class__ = OnePassSampler
    sampler.ones = torch.ones_like(sampler.req_states.total_len.gpu)
    sampler.zeros = torch.zeros_like(sampler.ones)


def launch_on_blanks(sampler: Sampler, vocab_size: int, device: torch.device) -> None:
    """Draw from logits like the head's, for a caller that leaves out the launches and so only compiles."""
    logits = torch.empty(1, pad_vocab_size(vocab_size), device=device, dtype=torch.float32)[:, :vocab_size]
    zero = logits.new_zeros(1, dtype=torch.int64)
    states = sampler.sampling_states
    draw(logits, zero, states.temperature.gpu, states.seeds.gpu, zero, is_divided=False)


def draw(
    logits: Tensor, rows: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor, is_divided: bool
) -> tuple[Tensor, Tensor]:
    """Return the drawn ids and their logprobs.

    `rows` indexes the `temperatures`, of which 0 is greedy, and the `seeds`.
    `is_divided` says that the logits have been divided by the temperature already.
    """
    count, size = logits.shape
    parts = triton.cdiv(size, _PART)
    statistics = logits.new_empty(count, 2, parts, dtype=torch.float32)  # each part's peak, and then its mass
    ids = logits.new_empty(count, dtype=torch.int64)
    logprobs = logits.new_empty(count, dtype=torch.float32)
    common = statistics, logits, rows, temperatures, is_divided, logits.stride(0), size, _PART
    _weigh[count, parts](*common, num_warps=2)
    _choose[(count,)](*common, seeds, positions, ids, logprobs, parts, triton.next_power_of_2(parts), num_warps=8)
    return ids, logprobs


@triton.jit
def _weigh(
    statistics: tl.tensor,
    logits: tl.tensor,
    rows: tl.tensor,
    temperatures: tl.tensor,
    IS_DIVIDED: tl.constexpr,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    """Find a part's highest logit, and the sum of the exponentials of its logits less that."""
    token = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1)
    parts = tl.num_programs(1)
    ids = part * PART + tl.arange(0, PART)
    temperature = tl.load(temperatures + tl.load(rows + token))
    values = _load_divided(logits + token * STRIDE, ids, temperature, IS_DIVIDED, SIZE)
    peak = tl.maximum(tl.max(values), -1e30)  # a filter may leave nothing of a part
    tl.store(statistics + token * 2 * parts + part, peak)
    tl.store(statistics + (token * 2 + 1) * parts + part, tl.sum(tl.exp(values - peak)))


@triton.jit
def _choose(
    statistics: tl.tensor,
    logits: tl.tensor,
    rows: tl.tensor,
    temperatures: tl.tensor,
    IS_DIVIDED: tl.constexpr,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    PART: tl.constexpr,
    seeds: tl.tensor,
    positions: tl.tensor,
    chosen: tl.tensor,
    logprobs: tl.tensor,
    PARTS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Draw a part, and a token in it. A logit that is NaN gives a NaN logprob, and some id within the vocabulary."""
    token = tl.program_id(0).to(tl.int64)
    part = tl.arange(0, PADDED)
    row = tl.load(rows + token)
    position = tl.load(positions + token)
    temperature = tl.load(temperatures + row)
    seed = tl.load(seeds + row)
    peaks = tl.load(statistics + token * 2 * PARTS + part, part < PARTS, float("-inf"))
    masses = tl.load(statistics + (token * 2 + 1) * PARTS + part, part < PARTS, 0)
    peak = tl.max(peaks)
    weights = peaks - peak + tl.where(temperature == 0, 0.0, tl.log(masses))
    keys = PARTS * PART + part  # for noise that no token has
    _, best = gumbel_noised_argmax(weights, keys, part < PARTS, seed, position, temperature, False, False, False)
    first = tl.minimum(best, PARTS - 1) * PART
    ids = first + tl.arange(0, PART)
    values = _load_divided(logits + token * STRIDE, ids, temperature, IS_DIVIDED, SIZE) - peak
    _, offset = gumbel_noised_argmax(values, ids, ids < SIZE, seed, position, temperature, False, False, False)
    tl.store(chosen + token, tl.minimum(first + offset, SIZE - 1))
    value = tl.sum(tl.where(ids == first + offset, values, 0.0))
    tl.store(logprobs + token, value - tl.log(tl.sum(masses * tl.exp(peaks - peak))))


@triton.jit
def _load_divided(
    logits: tl.tensor, ids: tl.tensor, temperature: tl.tensor, IS_DIVIDED: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    values = tl.load(logits + ids, ids < SIZE, float("-inf")).to(tl.float32)
    return values if IS_DIVIDED else values * (1 / tl.where(temperature == 0, 1.0, temperature))
