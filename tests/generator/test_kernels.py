"""The decode step's own kernels: in Triton's interpreter on a CPU, and compiled on a GPU."""

import itertools

import numpy as np
import pytest
import torch
from transformers.models.qwen3.modeling_qwen3 import apply_rotary_pos_emb

from spmd_rl.batch import Sampling
from spmd_rl.config import ModelConfig, ParallelConfig
from spmd_rl.model.families import find_model
from spmd_rl.system.distributed import join

from support import oracle
from support.ranks import on_gpu, on_ranks
from support.runs import new_generator, sample
from support.training import new_trainer

ANYWHERE = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def run_on(device, function, *args):
    return on_gpu(function, device, *args) if device == "cuda" else on_ranks(1, function, device, *args)[0]


def heads_beside_hugging_face(device):
    from spmd_rl.generator.fused_heads import heads

    torch.manual_seed(0)
    dtype, slots = torch.bfloat16 if device == "cuda" else torch.float16, torch.tensor([17, -1, 0, 47])
    for (groups, queries, size), has_norms in itertools.product([(2, 2, 128), (3, 7, 80), (1, 1, 16)], [True, False]):
        mixed, weights = torch.randn(5, groups, queries + 2, size).to(dtype), torch.randn(2, size).to(dtype)
        positions, angles = torch.tensor([3, 0, 8, 8, 1]), torch.randn(9, size // 2)
        table = torch.cat([angles.cos(), angles.sin()], 1).to(dtype)
        query, key, value = (part.flatten(1, 2) for part in mixed.float().split([queries, 1, 1], 2))
        if has_norms:
            query, key = (torch.rms_norm(x, [size], w.float(), 0.1) for x, w in zip((query, key), weights, strict=True))
        cos, sin = (half.repeat(1, 2) for half in table[positions].float().chunk(2, 1))
        query, key = apply_rotary_pos_emb(query, key, cos, sin)
        written = torch.zeros(48, groups, 2 * size)
        written[[17, 0, 47]] = torch.cat([key, value], 2)[[0, 2, 3]]

        cache = torch.zeros(3, 16, groups, 2 * size, dtype=dtype, device=device)
        norms = (*weights.to(device), 0.1) if has_norms else None
        into = cache.transpose(1, 2), slots.to(device)
        got = heads(mixed.flatten(1).to(device), groups, positions.to(device), table.to(device), norms, into)
        for ours, theirs in zip((*got, cache), (query, key, value, written), strict=True):
            torch.testing.assert_close(ours.cpu().view(theirs.shape), theirs.to(dtype))


@ANYWHERE
def test_heads_are_normalized_rotated_and_cached_where_they_have_a_slot(device):
    run_on(device, heads_beside_hugging_face)


def draw_beside_vllm(device):
    from spmd_rl.generator.one_pass_sampler import draw

    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample  # isort: skip

    torch.manual_seed(0)
    logits = (2 * torch.randn(13, 5056, device=device)).bfloat16()[:, :5003]  # three parts, and padding
    logits[4:8, :4500], logits[12, 7] = -torch.inf, torch.nan
    rows, positions = torch.arange(13, device=device).int() % 4, torch.arange(13, device=device) * 1000
    temperatures = torch.tensor([1, 0.7, 0, 3], device=device)
    seeds = torch.tensor([0, 2**40 + 1, 5, -3], device=device)
    ids, logprobs = draw(logits, rows, temperatures, seeds, positions, False)
    stock = gumbel_sample(logits, rows, temperatures, seeds, positions, True, False)
    exact = (logits.double() / temperatures.where(temperatures > 0, 1)[rows, None]).log_softmax(1)
    return [each.cpu() for each in (ids, logprobs, stock, exact)]


@ANYWHERE
def test_one_pass_draws_vllms_tokens_with_exact_logprobs_and_hides_no_nan(device):
    ids, logprobs, stock, exact = run_on(device, draw_beside_vllm)
    assert ids[:12].tolist() == stock[:12].tolist()
    assert set((ids[:12] // 2048).tolist()) == {0, 1, 2}
    torch.testing.assert_close(
        logprobs.double(), exact.gather(1, ids[:, None])[:, 0], atol=1e-5, rtol=0, equal_nan=True
    )


def sample_both_ways(folder, tp):
    from spmd_rl.generator import fused_heads, one_pass_sampler

    def samples():
        samplings = Sampling(0.7), Sampling(1.3, 0.9, 10)
        return [sample(generator, [[1, 7, 8], [20]], each, new_tokens=3)[:2] for each in samplings]

    with join(ParallelConfig(tp)) as mesh:
        generator = new_generator(folder, new_trainer(folder, mesh), mesh)
        stock = samples()
        fused_heads.apply(generator.module, find_model(ModelConfig(str(folder))))
        one_pass_sampler.apply(generator.sampler)
        norms = [each for name, each in generator.module.named_modules() if name.endswith(("rotary_emb", "q_norm"))]
        for module in norms:
            module.forward = None  # so that vLLM's own way fails
        return stock, samples()


@pytest.mark.parametrize(("name", "tp"), [("qwen3-yarn", 1), ("qwen2", 2)])
def test_an_engine_with_these_kernels_samples_as_without_them(checkpoint, name, tp):
    stock, fused = on_ranks(tp, sample_both_ways, checkpoint(name), tp)[0]
    for (before, _), (batch, sampled) in zip(stock, fused, strict=True):
        assert [each.tokens.tolist() for each in batch.sequences] == [each.tokens.tolist() for each in before.sequences]
        np.testing.assert_allclose(sampled, oracle.scores(oracle.load(checkpoint(name)), batch)[0].detach(), atol=1e-4)
