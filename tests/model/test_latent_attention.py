"""The families with latent attention, against transformers, and the generator against the trainer."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file

from spmd_rl import GRPO
from spmd_rl.batch import Sampling
from spmd_rl.config import ModelConfig, ParallelConfig
from spmd_rl.errors import UsageError
from spmd_rl.model.families import find_model
from spmd_rl.plan.latent_attention import check_latent_attention
from spmd_rl.system.distributed import join

from support import mostly_slow, oracle, runs, tiny
from support.ranks import on_ranks
from support.training import assert_matches_oracle, mixed_batch, new_trainer


@pytest.mark.parametrize(
    ("name", "ranks", "layout"),
    mostly_slow(
        [
            ("deepseek", 1, {}),
            ("glm-flash", 1, {}),
            ("deepseek", 4, {"tp": 2, "pp": 2, "ep": 2}),
            ("glm-flash", 4, {"tp": 2, "pp": 2, "ep": 2}),
            ("moonlight", 4, {"tp": 2, "cp": 2}),
        ]
    ),
)
def test_logprobs_and_gradients_are_those_of_transformers(checkpoint, name, ranks, layout):
    settings = [{"micro_batch_tokens": 400, "recompute": ranks > 1}]
    assert_matches_oracle(checkpoint(name), ranks, ParallelConfig(**layout), [mixed_batch(stretch=3)], settings)


def sample_after_a_common_prefix(folder):
    prompts = [[1, 7, 8], [1, *range(10, 60)], [1, *range(10, 60)], [1, *range(10, 42), 9, 8, 7]]
    with join() as mesh:
        generator = runs.new_generator(folder, new_trainer(folder, mesh), mesh)
        batch, sampled, _ = runs.sample(generator, prompts, Sampling())
        cache = generator.module.model.layers[0].self_attn.mla_attn.mla_attn.kv_cache
        return (
            batch,
            sampled,
            cache[0, 0].nbytes,
            generator.scheduler.kv_cache_manager.enable_caching,
        )


def test_the_generator_samples_as_transformers_from_a_cache_of_the_planned_size(checkpoint):
    folder = checkpoint("deepseek")
    ((batch, sampled, layer_token_bytes, caches_prefixes),) = on_ranks(1, sample_after_a_common_prefix, folder)
    np.testing.assert_allclose(sampled, oracle.scores(oracle.load(folder), batch)[0].detach(), atol=1e-4)
    assert caches_prefixes
    assert layer_token_bytes == (32 + 8) * 4
    model = find_model(ModelConfig(str(folder)))
    assert model.cache_bytes(1, 4).per_token == model.cache_bytes(2, 4).per_token == 2 * layer_token_bytes


def train(folder, tmp_path, ranks, more):
    on_ranks(ranks, runs.train, runs.flags(folder, tmp_path, "--model.router-replay", *more.split()))
    lines = tiny.read_lines(tmp_path / "run" / "metrics.jsonl")
    assert max(line["mismatch/mult_prob_error"] for line in lines) < 1.001
    assert max(line["mismatch/routing"] for line in lines) < 0.01
    return lines


def load_whole(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks", "more", "shared"),
    [
        ("deepseek", 2, "--parallel.tp 2", 1),
        ("glm-flash", 2, "--parallel.ep 2", 1),
        ("deepseek", 2, "--parallel.pp 2", 0),
    ],
)
def test_the_generator_follows_each_update_and_transformers_loads_the_export(
    checkpoint, tmp_path, name, ranks, more, shared
):
    lines = train(checkpoint(name), tmp_path, ranks, f"{more} --optim.lr 3e-3")
    assert [line["weights/shared_fraction"] for line in lines] == [shared] * 3
    before = load_whole(checkpoint(name)).state_dict()
    after = load_whole(tmp_path / "run" / "hf").state_dict()
    assert {key for key in before if before[key].equal(after[key])} == {key for key in before if "e_score" in key}
    source, final = (load_file(folder / "model.safetensors") for folder in (checkpoint(name), tmp_path / "run" / "hf"))
    assert final.keys() == source.keys()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "more"), [("deepseek", "--parallel.tp 2"), ("moonlight", "--parallel.pp 2")])
def test_an_adapter_on_every_projection_is_served_and_peft_loads_it(checkpoint, tmp_path, name, more):
    train(checkpoint(name), tmp_path, 2, f"{more} --lora.rank 4")
    factors = load_file(tmp_path / "run" / "adapter" / "adapter_model.safetensors")
    for module in ("kv_a_proj_with_mqa", "kv_b_proj"):
        assert factors[f"base_model.model.model.layers.0.self_attn.{module}.lora_B.weight"].abs().max() > 0
    ids = torch.arange(5, 45)[None]
    adapted = PeftModel.from_pretrained(load_whole(checkpoint(name)), tmp_path / "run" / "adapter")
    torch.testing.assert_close(adapted(ids).logits, load_whole(tmp_path / "run" / "hf")(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("more", ["--quant.format nvfp4-w4a16", "--train.products fp8 --optim.lr 0 --steps 1"])
def test_rounded_products_leave_the_latents_alone(checkpoint, tmp_path, more):
    on_ranks(1, runs.train, runs.flags(checkpoint("glm-flash"), tmp_path, *more.split()))
    lines = tiny.read_lines(tmp_path / "run" / "metrics.jsonl")
    assert max(line["mismatch/mult_prob_error"] for line in lines) < (1.001 if "quant" in more else 1.2)


@pytest.mark.slow
def test_kimi_trains_and_is_exported_under_the_name_that_transformers_knows(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("deepseek"), tmp_path / "model")
    tiny.edit_config(folder, model_type="kimi_k2", auto_map={"AutoConfig": "configuration_deepseek.DeepseekV3Config"})
    train(folder, tmp_path, 1, "--lora.rank 4 --steps 2")
    assert len(train(folder, tmp_path, 1, "--lora.rank 4 --steps 3")) == 3  # it resumes
    assert type(load_whole(tmp_path / "run" / "hf").config) is transformers.DeepseekV3Config


YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("deepseek", {"model_type": "deepseek_v32", "index_topk": 2048}, "sparse attention"),
        ("glm-flash", {"model_type": "glm_moe_dsa", "index_topk": 2048}, "sparse attention"),
        ("deepseek", {"rope_interleave": False}, "rope_interleave"),
        ("deepseek", {"scoring_func": "softmax"}, "scoring_func 'softmax'"),
        ("deepseek", {"attention_bias": True}, "attention_bias"),
        ("deepseek", {"first_k_dense_replace": 2}, "without a layer of experts"),
        ("deepseek", {"rope_parameters": YARN | {"mscale_all_dim": 1.0}}, "only one of mscale"),
        ("glm-flash", {"mlp_layer_types": ["sparse", "dense"]}, "dense layers among"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(checkpoint, tmp_path, name, changes, words):
    folder = shutil.copytree(checkpoint(name), tmp_path / "model")
    tiny.edit_config(folder, **changes)
    with pytest.raises(UsageError, match=words):
        find_model(ModelConfig(str(folder)))


@pytest.mark.parametrize(
    ("more", "words"),
    [("--rollout.kv-dtype int8", "int8 is impossible, because attention is latent"), ("--model.dtype fp16", "fp16")],
)
def test_number_types_that_it_lacks_are_refused(checkpoint, tmp_path, more, words):
    with pytest.raises(UsageError, match=words):
        GRPO.train(GRPO.options(runs.flags(checkpoint("deepseek"), tmp_path, *more.split(), "--dry-run")))


@pytest.mark.parametrize(("dtype", "words"), [("fp32", "needs bf16"), ("bf16", r"and not \(32, 24, 8, 16\)")])
def test_a_gpu_needs_a_type_and_sizes_that_its_kernels_have(checkpoint, dtype, words):
    with pytest.raises(UsageError, match=words):
        check_latent_attention(find_model(ModelConfig(str(checkpoint("deepseek")), dtype=dtype)), "cuda")
