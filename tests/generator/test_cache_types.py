"""The int8 cache as a CPU rounds it, and the trial that chooses it, against transformers."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from spmd_rl.batch import Sampling
from spmd_rl.system.distributed import join

from support import oracle, tiny
from support.int8_cache import load_with_int8_cache, logprobs_with_int8_cache
from support.ranks import on_ranks
from support.runs import new_generator, sample
from support.training import new_trainer

TEXT = np.random.default_rng(0).integers(5, 60, 100).tolist()


def sample_with_int8(folder):
    with join() as mesh:
        generator = new_generator(folder, new_trainer(folder, mesh), mesh, kv_dtype="int8")
        return sample(generator, [TEXT[:20], TEXT[:20], TEXT[30:33]], Sampling())[:2]


def test_a_cpu_rounds_the_keys_and_values_of_prompts_and_completions(checkpoint):
    folder = checkpoint("qwen3")
    ((batch, sampled),) = on_ranks(1, sample_with_int8, folder)
    unrounded = oracle.scores(oracle.load(folder), batch)[0].detach().numpy()
    # A value on the edge between two integers may fall either way.
    assert np.abs(sampled - logprobs_with_int8_cache(folder, batch)).mean() < np.abs(sampled - unrounded).mean() / 10


def run_trial(folder, dtype):
    from spmd_rl.generator.cache_trial import try_int8

    with join() as mesh:
        generator = new_generator(folder, new_trainer(folder, mesh, dtype=dtype), mesh, dtype=dtype)
        trial = try_int8(generator.runner, TEXT)
        return trial.in_model_type, trial.in_int8, trial.costs_little


@pytest.mark.parametrize("name", ["mistral-window", pytest.param("moe", marks=pytest.mark.slow)])
def test_the_trial_gives_the_expected_mismatch_of_a_sampled_token(checkpoint, name):
    folder = checkpoint(name)
    ((in_fp32, in_int8, costs_little),) = on_ranks(1, run_trial, folder, "fp32")
    with torch.no_grad():
        models = oracle.load(folder), load_with_int8_cache(folder)
        exact, rounded = (model(torch.tensor([TEXT])).logits[0].softmax(1) for model in models)
    expected = (rounded * torch.maximum(rounded / exact, exact / rounded)).sum(1).mean()
    assert in_int8 - 1 == pytest.approx(expected.item() - 1, rel=0.05)
    assert in_fp32 < 1.0001
    assert not costs_little


def test_keys_with_a_large_outlier_make_int8_cost_far_more(tmp_path):
    """As in Qwen2.5, whose first layer's keys have biases in the hundreds, where RoPE turns slowest."""
    folder = tiny.write_model("qwen2", tmp_path)
    ((_, usual, _),) = on_ranks(1, run_trial, folder, "bf16")
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.0.self_attn.k_proj.bias"][15] = 400
    weights["model.layers.0.self_attn.q_proj.bias"][[7, 15, 23, 31]] = 0
    weights["model.layers.0.self_attn.q_proj.weight"][[7, 15, 23, 31]] = 0
    save_file(weights, folder / "model.safetensors")
    ((_, with_outlier, costs_little),) = on_ranks(1, run_trial, folder, "bf16")
    assert with_outlier - 1 > 3 * (usual - 1)
    assert not costs_little
