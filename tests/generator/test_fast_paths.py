"""The decode step's own kernels: in Triton's interpreter on a CPU, and compiled on a GPU."""

import numpy as np
import pytest
import torch

from spmd_rl.batch import Sampling
from spmd_rl.config import ModelConfig, ParallelConfig
from spmd_rl.model.families import find_model
from spmd_rl.system.distributed import join

from support import oracle
from support.kernels import ANYWHERE, run_on
from support.ranks import on_ranks
from support.runs import new_generator, sample
from support.training import new_trainer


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
    from spmd_rl.generator import fused_heads, narrow_steps, one_pass_sampler

    def samples():
        samplings = Sampling(0.7), Sampling(1.3, 0.9, 10)
        return [sample(generator, [[1, 7, 8], [20]], each, new_tokens=3)[:2] for each in samplings]

    with join(ParallelConfig(tp)) as mesh:
        generator = new_generator(folder, new_trainer(folder, mesh), mesh)
        stock = samples()
        fused_heads.apply(generator.module, model := find_model(ModelConfig(str(folder))))
        if tp == 1:
            narrow_steps.apply(generator.module, model)
        one_pass_sampler.apply(generator.sampler)
        replaced = ("rotary_emb", "q_norm", *["mlp"] * (tp == 1))
        for module in (each for name, each in generator.module.named_modules() if name.endswith(replaced)):
            module.forward = None  # so that vLLM's own way fails
        return stock, samples()


@pytest.mark.parametrize(("name", "tp"), [("qwen3-yarn", 1), ("qwen2", 1), ("qwen2", 2)])
def test_an_engine_with_these_kernels_samples_as_without_them(checkpoint, name, tp):
    stock, fused = on_ranks(tp, sample_both_ways, checkpoint(name), tp)[0]
    for (before, _), (batch, sampled) in zip(stock, fused, strict=True):
        assert [each.tokens.tolist() for each in batch.sequences] == [each.tokens.tolist() for each in before.sequences]
        np.testing.assert_allclose(sampled, oracle.scores(oracle.load(checkpoint(name)), batch)[0].detach(), atol=1e-4)
