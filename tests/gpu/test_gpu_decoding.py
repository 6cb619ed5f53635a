"""The generator against the trainer for every family, with the heads and windows of its published models."""

from importlib.machinery import PathFinder

import numpy as np
import pytest

from spmd_rl.batch import Sampling
from spmd_rl.config import ModelConfig
from spmd_rl.model.families import find_model
from spmd_rl.model.pretrained import FAMILIES
from spmd_rl.system.distributed import join

from support import decoding, runs, tiny
from support.ranks import on_gpu
from support.training import new_trainer

BATCH_SIZES = (1, 2, 4, 7, 24, 65, 256)
USUAL_WINDOW = 1024  # sets the contexts of a family that has none


def heads(size, queries_per_key, **more):
    return {"head_dim": size, "num_key_value_heads": 2, "num_attention_heads": 2 * queries_per_key, **more}


def yarn(original):
    rope = tiny.MODELS["gpt-oss"]["rope_parameters"]
    return {"rope_parameters": rope | {"original_max_position_embeddings": original}}


def latent(head_count, plain, value, query_rank):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "qk_nope_head_dim": plain}
    counts = {"num_attention_heads": head_count, "num_key_value_heads": head_count}
    # At the usual 0.1, the products of such wide latents would make attention choose a single token.
    return sizes | counts | {"v_head_dim": value, "q_lora_rank": query_rank, "up_from_latents": 0.03}


def gemma4(groups, wide_groups):
    """Half of the published large models' heads, and their own soft cap."""
    counts = {"num_attention_heads": groups, "num_key_value_heads": groups // 2}
    sizes = {"head_dim": 256, "global_head_dim": 512, "sliding_window": 1024, "final_logit_softcapping": 30.0}
    return counts | sizes | {"num_global_key_value_heads": wide_groups // 2}


DELTA_NET = {"linear_key_head_dim": 128, "linear_value_head_dim": 128} | {
    "rope_parameters": tiny.MODELS["qwen3.5"]["rope_parameters"] | {"mrope_section": [11, 11, 10]}
}
SHAPES = {  # by the name of the tiny model that they change
    "llama3": heads(128, 4),  # Llama-3.1-8B
    "mistral-window": heads(128, 4, sliding_window=4096),  # Mistral-7B-v0.1
    "qwen2": heads(128, 7),  # Qwen2.5-7B
    "qwen3": heads(128, 2),  # Qwen3-1.7B
    "moe": heads(128, 8),  # Qwen3-30B-A3B
    "qwen3.5-text": heads(256, 4, **DELTA_NET),  # Qwen3.5-2B
    "qwen3.5-moe": heads(256, 8, **DELTA_NET),  # Qwen3.5-35B-A3B
    "gemma3": heads(256, 4, sliding_window=512, query_pre_attn_scalar=256),  # Gemma-3-1B
    "gemma4": gemma4(16, 4),  # Gemma-4-31B
    "gemma4-moe": gemma4(8, 2),  # Gemma-4-26B-A4B
    "gemma4-small": gemma4(8, 2) | {"num_key_value_heads": 1, "sliding_window": 512},  # Gemma-4-E2B
    "glm": heads(128, 12),  # GLM-4.5-Air
    "deepseek": latent(128, 128, 128, 1536)  # DeepSeek-V3
    | {"rope_parameters": tiny.MODELS["deepseek"]["rope_parameters"] | {"original_max_position_embeddings": 4096}},
    "moonlight": latent(16, 128, 128, None),  # Moonlight-16B-A3B
    "glm-flash": latent(20, 192, 256, 768),  # GLM-4.7-Flash
    "gpt-oss": heads(64, 8, sliding_window=128, **yarn(4096)),  # gpt-oss-20b
    "hybrid": heads(128, 16, mamba_head_dim=64, ssm_state_size=128, chunk_size=128),  # Nemotron-3-Nano
}


def test_every_family_has_a_shape(checkpoint):
    covered = {find_model(ModelConfig(str(checkpoint(name)))).architecture for name in SHAPES}
    assert covered == {each.architecture for each in FAMILIES.values() if each.__module__.startswith("spmd_rl.")}


@pytest.mark.gpu
@pytest.mark.usefixtures("untuned_mamba")
@pytest.mark.parametrize("name", SHAPES)
def test_the_generator_agrees_with_the_trainer_at_every_batch_size_and_context(name, tmp_path):
    if name.startswith("qwen3.5") and PathFinder.find_spec("fla") is None:
        pytest.skip("needs fla-core")
    window = SHAPES[name].get("sliding_window", USUAL_WINDOW)
    folder = tiny.write_model(name, tmp_path, max_position_embeddings=16384, **SHAPES[name])
    contexts = (window - 1, window + decoding.NEW_TOKENS // 2, 2 * window)
    found = on_gpu(decoding.compare, folder, "bf16", contexts, BATCH_SIZES)

    samples = [gaps for each in found.gaps.values() for gaps in each]
    by_round = {key: float(np.concatenate(gaps).mean()) for key, gaps in found.gaps.items()}
    worst_sample = max(gaps.mean() for gaps in samples if len(gaps) >= 10)
    worst_token = max(gaps.max() for gaps in samples)
    print(f"{name}: mean {np.concatenate(samples).mean():.4f}, worst round {max(by_round.values()):.4f}", end=", ")
    print(f"worst sample {worst_sample:.4f}, worst token {worst_token:.3f}, {found.preemptions} preemptions", end=", ")
    print(f"{found.ended_while_preempted} ended while preempted, largest batch {found.largest_batch}")
    assert found.contexts >= {1, window - 1, window, window + 1, 2 * window - 1}
    assert found.largest_batch == 256
    assert found.preemptions > 0
    # bf16's rounding gives about 0.01. A wrong key, state or expert gives ten times that or more.
    assert {key: mean for key, mean in by_round.items() if not mean < 0.04} == {}
    assert worst_sample < 0.08
    assert worst_token < 0.5


def sample_within_the_window(folder):
    prompts = [np.random.default_rng(0).integers(5, 60, length) for length in (3, 125, 509, 650)]
    with join() as mesh:
        trainer = new_trainer(folder, mesh, dtype="bf16", micro_batch_tokens=4096)
        options = {"kv_cache_bytes": 2**27, "samples": 4, "dtype": "bf16", "longest": 1000}
        batch, sampled, _ = runs.sample(runs.new_generator(folder, trainer, mesh, **options), prompts, Sampling(), 300)
        return np.abs(sampled - trainer.logprobs(batch).cpu().numpy()).reshape(4, -1)


@pytest.mark.gpu
def test_short_sequences_are_right_while_none_has_reached_the_window(tmp_path):
    gaps = on_gpu(sample_within_the_window, tiny.write_model("mistral-window", tmp_path, sliding_window=700))
    print(gaps.mean(1), gaps.max())
    assert gaps.mean(1).max() < 0.02
    assert gaps.max() < 0.15
