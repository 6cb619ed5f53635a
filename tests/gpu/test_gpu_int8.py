"""The int8 cache's trial, int8 weights and the graphs of prompts, as a run on a GPU has them."""

import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from spmd_rl.batch import Sampling
from spmd_rl.config import OptimConfig
from spmd_rl.plan.fast_paths import FastPath
from spmd_rl.system.distributed import join

from support import runs, tiny
from support.fast_paths import watch_paths
from support.ranks import on_gpu
from support.training import EverythingLoss, new_trainer

pytestmark = pytest.mark.gpu
PROMPTS = [[1, *range(10, 60)], [1, 7, 8]] * 4


def sample_around_an_update(folder, weight_dtype):
    used = watch_paths()
    with join() as mesh:
        trainer = new_trainer(folder, mesh, OptimConfig(lr=0.01))
        options = {"sleep": True, "kv_cache_bytes": 2**24, "kv_dtype": "model", "weight_dtype": weight_dtype}
        generator = runs.new_generator(folder, trainer, mesh, **options)
        with generator.exact_weights():
            _, in_validation, _ = runs.sample(generator, PROMPTS, Sampling(), 40)
        first, in_a_step, _ = runs.sample(generator, PROMPTS, Sampling(), 40)
        generator.sleep()
        trainer.forward_backward(first, EverythingLoss(first, mesh.device))
        trainer.optim_step()
        generator.wake()
        batch, sampled, _ = runs.sample(generator, PROMPTS, Sampling(), 40)
        gap = np.abs(trainer.logprobs(batch).cpu().numpy() - sampled).mean()
        moved = np.abs(trainer.logprobs(first).cpu().numpy() - in_a_step).mean()
        return in_validation, in_a_step, gap, moved, used


def test_int8_weights_follow_an_update_and_serve_no_validation(checkpoint):
    exact, *_ = on_gpu(sample_around_an_update, checkpoint("qwen3-bf16"), "model")
    in_validation, in_a_step, gap, moved, used = on_gpu(sample_around_an_update, checkpoint("qwen3-bf16"), "int8")
    print(gap, moved)
    assert np.array_equal(in_validation, exact)
    assert not np.array_equal(in_a_step, exact)
    assert gap < 0.06 < moved / 4
    assert FastPath.PROMPT_GRAPHS in used


def test_a_run_keeps_the_models_type_for_keys_with_a_large_outlier(tmp_path):
    folder = tiny.write_model("qwen2", tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.0.self_attn.k_proj.bias"][15] = 400
    for part in ("weight", "bias"):
        weights[f"model.layers.0.self_attn.q_proj.{part}"][[7, 15, 23, 31]] = 0
    save_file({name: weight.to(torch.bfloat16) for name, weight in weights.items()}, folder / "model.safetensors")
    on_gpu(
        runs.train, runs.flags(folder, tmp_path, "--steps", 1, "--model.dtype", "bf16", "--rollout.max-new-tokens", 40)
    )
    (line,) = set(re.findall(r"\bcache {5}(.*)", (tmp_path / "run" / "logs" / "rank0.log").read_text()))
    print(line)
    assert line.startswith("in the model's type: ")
    assert tiny.read_lines(tmp_path / "run" / "metrics.jsonl")[-1]["mismatch/mult_prob_error"] < 1.05
