"""The memory plan, for real model shapes on an 80 GB card."""

import json
from dataclasses import replace

import pytest

from spmd_rl.config import GRPOConfig, MemoryConfig, ModelConfig, ParallelConfig, RolloutConfig, TrainConfig
from spmd_rl.errors import UsageError
from spmd_rl.model.families import find_model
from spmd_rl.plan.footprint import GIB, Footprint, Frozen, Workload
from spmd_rl.plan.layout import EngineLayout
from spmd_rl.plan.memory import plan_engine, plan_memory
from spmd_rl.plan.residents import OFFLOAD_OPTIMIZER, RECOMPUTE, RELEASE_GRADS, SLEEP, offloading

A = Workload(prompts=32, samples=256, prompt_tokens=256, new_tokens=512)
SHAPES = {"1.7b": (28, 2048, 6144, 16), "4b": (36, 2560, 9728, 32)}


@pytest.fixture
def qwen3(tmp_path):
    def find(size):
        names = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"
        config = {"model_type": "qwen3", "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": True}
        (tmp_path / "config.json").write_text(json.dumps(config | dict(zip(names, SHAPES[size], strict=True))))
        return find_model(ModelConfig(str(tmp_path), dtype="bf16"))

    return find


def plan(model, workload=A, gib=78, dp=1, **options):
    return plan_memory(model, workload, GRPOConfig(**options), dp, "cuda", int(gib * GIB))


def test_the_footprint_has_the_published_parameter_count_and_cache_size(qwen3):
    size = Footprint(qwen3("1.7b"), A, GRPOConfig(), 1, "cuda")
    assert size.parameters == pytest.approx(1_720_574_976, rel=1e-4)
    assert size.kv_per_token == 112 * 1024


def test_nothing_moves_when_everything_fits(qwen3):
    roomy = plan(qwen3("1.7b"))
    assert roomy.measures == set()
    assert roomy.kv_cache_bytes >= (32 * 256 + 256 * 512) * 112 * 1024
    assert roomy.micro_batch_tokens >= 8192


def test_measures_are_taken_cheapest_first(qwen3):
    assert plan(qwen3("1.7b"), gib=55).measures == {SLEEP}
    assert plan(qwen3("4b")).measures == {SLEEP, RELEASE_GRADS, RECOMPUTE}
    assert plan(qwen3("4b"), dp=8).measures == {SLEEP}
    reference = Frozen("reference", qwen3("4b"), ParallelConfig(), None)
    with_reference = plan(qwen3("4b"), replace(A, frozen=(reference,)))
    assert with_reference.measures == {SLEEP, RELEASE_GRADS, RECOMPUTE, offloading("reference")}
    assert OFFLOAD_OPTIMIZER in plan(qwen3("4b"), replace(A, new_tokens=30000)).measures


def test_a_long_limit_neither_fills_the_card_with_cache_nor_offloads_the_optimizer(qwen3):
    long = plan(qwen3("1.7b"), replace(A, new_tokens=8192))
    assert long.measures == {SLEEP, RELEASE_GRADS}
    staying = 1_720_574_976 * (2 + 12)  # weights, masters and moments
    assert 30 * GIB < long.kv_cache_bytes < 78 * GIB - staying - 6 * GIB


def test_options_that_are_set_stand(qwen3):
    chosen = plan(
        qwen3("1.7b"), memory=MemoryConfig(kv_cache_gib=24, sleep=True), train=TrainConfig(100, recompute=True)
    )
    assert (chosen.kv_cache_bytes, chosen.micro_batch_tokens) == (24 * GIB, 100)
    assert chosen.measures == {SLEEP, RECOMPUTE}


def test_what_cannot_fit_is_refused_with_the_arithmetic(qwen3):
    with pytest.raises(UsageError, match=r"needs 67\.4 GiB on each rank .* but 40\.0 GiB are free"):
        plan(qwen3("4b"), gib=40)
    with pytest.raises(UsageError, match=r"--memory\.kv-cache-gib 0\.01 cannot hold one sequence of 768 tokens"):
        plan(qwen3("4b"), memory=MemoryConfig(kv_cache_gib=0.01))
    with pytest.raises(UsageError, match=r"--memory\.kv-cache-gib 1e\+300 is more than the 78\.0 GiB"):
        plan(qwen3("4b"), memory=MemoryConfig(kv_cache_gib=1e300))


@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_expandable_segments_are_refused_only_with_sleep(qwen3, monkeypatch, variable):
    monkeypatch.setenv(variable, "max_split_size_mb:64, expandable_segments:True")
    assert SLEEP not in plan(qwen3("1.7b")).measures
    with pytest.raises(UsageError, match=variable):
        plan(qwen3("1.7b"), memory=MemoryConfig(sleep=True))


@pytest.mark.parametrize("planner", [plan_memory, plan_engine])
def test_expandable_segments_are_refused_with_graphs_that_hold_an_all_reduce(qwen3, monkeypatch, planner):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    model, split, config = qwen3("1.7b"), replace(A, engine=EngineLayout(tp=2)), GRPOConfig(parallel=ParallelConfig(2))
    with pytest.raises(UsageError, match=r"all-reduce .* --rollout\.no-cuda-graphs"):
        planner(model, split, config, 2, "cuda", 78 * GIB)
    eager = replace(config, rollout=RolloutConfig(cuda_graphs=False))
    assert planner(model, split, eager, 2, "cuda", 78 * GIB).kv_cache_bytes > GIB
