"""Windows, sinks, delta nets and router replay on a GPU, in bf16."""

from importlib.machinery import PathFinder

import numpy as np
import pytest
import torch

from spmd_rl.batch import Sampling
from spmd_rl.system.distributed import join

from support import oracle, runs, tiny
from support.delta_net import rule_errors
from support.ranks import on_gpu
from support.training import actual, expected, mixed_batch, new_trainer, with_routes_of

pytestmark = pytest.mark.gpu
WITH_FLA = pytest.mark.skipif(PathFinder.find_spec("fla") is None, reason="needs fla-core")
SHALLOW = ["gemma3", "glm", "gpt-oss", pytest.param("qwen3.5-wide-heads", marks=WITH_FLA)]
NAMES = ["gemma4-moe", "gemma4-small", *SHALLOW]
WITH_EXPERTS = "gemma4-moe", "glm", "gpt-oss"
ROOMY = {"kv_cache_bytes": 2**28, "dtype": "bf16"}


@WITH_FLA
def test_the_triton_delta_rule_is_the_recurrence():
    assert max(on_gpu(rule_errors, "cuda", "rule_on_gpu")) < 5e-3  # its products are TF32


def train(folder, batch, replays):
    with join() as mesh:
        trainer = new_trainer(folder, mesh, dtype="bf16", replays=replays, micro_batch_tokens=2000)
        return actual(trainer, batch, mesh.device)[2]


def load_rounded(folder, dtype):
    """Hugging Face's model, which computes in `dtype` with weights that are rounded to bf16."""
    model = oracle.load(folder)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().to(dtype)
    return model


def median_error(folder, replays):
    """Against fp32 on the same bf16 weights. With the same experts too, as a rounding error may choose others."""
    model, batch = load_rounded(folder, torch.float32), mixed_batch(stretch=9)
    wanted = expected(model, batch)[2]
    if replays:
        batch = with_routes_of(model, batch)
    errors = list(oracle.relative_errors(on_gpu(train, folder, batch, replays), wanted).values())
    print(f"{folder.name}: median {np.median(errors):.4f}, worst {max(errors):.4f}")
    assert max(errors) < 0.1
    return np.median(errors)


@pytest.mark.parametrize("name", SHALLOW)
def test_gradients_are_about_as_near_to_hugging_faces_as_qwen3s(checkpoint, name):
    assert median_error(checkpoint(name), name in WITH_EXPERTS) < 1.5 * median_error(checkpoint("qwen3"), False)


@pytest.mark.parametrize(("name", "without_experts"), [("gemma4-moe", "gemma4"), ("gemma4-small", "gemma4-small")])
def test_gemma_4s_gradients_are_about_as_near_as_hugging_faces_own_in_bf16(checkpoint, name, without_experts):
    """These models have four and seven layers, and Qwen3 has two. In bf16, Hugging Face would choose other experts."""
    batch = mixed_batch(stretch=9)
    rounded = expected(load_rounded(checkpoint(without_experts), torch.bfloat16), batch)[2]
    exact = expected(load_rounded(checkpoint(without_experts), torch.float32), batch)[2]
    theirs = np.median(list(oracle.relative_errors(rounded, exact).values()))
    print(f"Hugging Face: median {theirs:.4f}")
    assert median_error(checkpoint(name), name in WITH_EXPERTS) < 1.25 * theirs


@pytest.mark.parametrize("name", NAMES)
def test_grpo_keeps_the_two_sides_together_within_graphs(checkpoint, tmp_path, name):
    more = "--optim.lr", 1e-3, "--rollout.prompts-per-step", 16, "--rollout.max-new-tokens", 40, "--memory.sleep", True
    replay = ["--model.router-replay"] * (name in WITH_EXPERTS)
    on_gpu(runs.train, runs.flags(checkpoint(name), tmp_path, *more, *replay))
    lines = tiny.read_lines(tmp_path / "run" / "metrics.jsonl")
    assert max(line["mismatch/mult_prob_error"] for line in lines) < 1.05
    if name in WITH_EXPERTS:
        assert max(line["mismatch/routing"] for line in lines) < 0.05
    assert min(line["weights/shared_fraction"] for line in lines) == 1


def decode(folder):
    with join() as mesh:
        generator, strides = runs.new_generator(folder, new_trainer(folder, mesh, dtype="bf16"), mesh, **ROOMY), []
        schedule = generator.scheduler.schedule
        generator.scheduler.schedule = lambda *args: (schedule(*args), strides.append(generator.scheduler.stride))[0]
        return *runs.sample(generator, [range(5, 5 + n) for n in (1, 15, 33)], Sampling(), 40)[:2], strides


@pytest.mark.parametrize("name", ["hybrid-dense", NAMES[-1]])
def test_a_recurrent_state_follows_strides_of_replayed_graphs(checkpoint, name):
    batch, logprobs, strides = on_gpu(decode, checkpoint(name))
    gaps = np.abs(logprobs - oracle.scores(oracle.load(checkpoint(name)), batch)[0].detach().numpy())
    print(f"median {np.median(gaps):.4f}, mean {gaps.mean():.4f}")
    assert max(strides) == 8
    assert gaps.mean() < 0.05
