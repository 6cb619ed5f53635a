"""Gemma 4: heads of two sizes, keys as values, layer scalars, capped logits, and experts beside the MLP."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from spmd_rl import export_model
from spmd_rl.config import ExportConfig, ModelConfig, ParallelConfig
from spmd_rl.errors import UsageError
from spmd_rl.model.families import find_model
from spmd_rl.plan.layout import check_layout
from spmd_rl.plan.number_types import int8_cache_obstacle

from support import runs, tiny
from support.ranks import on_ranks
from support.training import assert_matches_oracle, mixed_batch


@pytest.mark.parametrize(
    ("name", "ranks", "layout"),
    [
        ("gemma4-moe", 1, {}),
        pytest.param("gemma4", 1, {}, marks=pytest.mark.slow),
        ("gemma4-small", 1, {}),
        pytest.param("gemma4-small", 4, {"cp": 2}, marks=pytest.mark.slow),
        pytest.param("gemma4", 4, {"tp": 2, "pp": 2}, marks=pytest.mark.slow),
        pytest.param("gemma4", 4, {"tp": 2, "cp": 2, "sp": True}, marks=pytest.mark.slow),
        pytest.param("gemma4-moe", 4, {"tp": 2, "pp": 2, "ep": 2}, marks=pytest.mark.slow),
    ],
)
def test_logprobs_and_gradients_are_hugging_faces(checkpoint, name, ranks, layout):
    settings = [{"micro_batch_tokens": 400, "recompute": ranks > 1 or name == "gemma4-moe"}]
    assert_matches_oracle(checkpoint(name), ranks, ParallelConfig(**layout), [mixed_batch(stretch=3)], settings)


def loaded_whole(folder):
    (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model, report = getattr(transformers, architecture).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return model.state_dict()


@pytest.mark.parametrize(
    ("name", "ranks", "more"),
    [
        ("gemma4-moe-vision", 1, "--model.router-replay"),
        pytest.param("gemma4-vision", 2, "--parallel.tp 2", marks=pytest.mark.slow),
        pytest.param("gemma4-moe", 4, "--parallel.tp 2 --parallel.ep 4", marks=pytest.mark.slow),
        pytest.param("gemma4-moe", 2, "--parallel.pp 2", marks=pytest.mark.slow),
        pytest.param("gemma4-small-vision", 2, "--train.recompute True", marks=pytest.mark.slow),
        pytest.param("gemma4-small", 1, "--rollout.weights streamed", marks=pytest.mark.slow),
    ],
)
def test_grpo_keeps_the_two_sides_together_and_exports_the_published_form(checkpoint, tmp_path, name, ranks, more):
    folder = checkpoint(name)
    run = tmp_path / "run"
    on_ranks(ranks, runs.train, runs.flags(folder, tmp_path, "--optim.lr", 3e-3, *more.split()))
    lines = tiny.read_lines(run / "metrics.jsonl")
    assert {line["weights/shared_fraction"] for line in lines} == {
        "--parallel.pp" not in more and "streamed" not in more
    }
    assert max(line["mismatch/mult_prob_error"] for line in lines) < 1.001
    assert max(line.get("mismatch/routing", 0) for line in lines) == 0

    before = loaded_whole(folder)
    after = loaded_whole(run / "hf")
    kept = {key for key in before if "vision" in key or key.endswith("layer_scalar")}
    assert {key for key in before if before[key].equal(after[key])} == kept
    export_model(ExportConfig(str(run), str(tmp_path / "export")))
    source, final, exported = (load_file(x / "model.safetensors") for x in (folder, run / "hf", tmp_path / "export"))
    assert final.keys() == source.keys()
    torch.testing.assert_close(exported, final, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks", "more"),
    [
        ("gemma4-vision", 2, "--parallel.tp 2 --lora.rank 4"),
        ("gemma4-moe", 1, "--rollout.weights streamed --lora.rank 4 --lora.targets all-linear experts"),
        ("gemma4-small", 1, "--lora.rank 4 --train.recompute True"),
        ("gemma4-moe", 1, "--quant.format nvfp4-w4a16"),
    ],
)
def test_so_do_adapters_and_rounded_weights(checkpoint, tmp_path, name, ranks, more):
    on_ranks(ranks, runs.train, runs.flags(checkpoint(name), tmp_path, *more.split(), "--loss.kl-coef", 1e-3))
    lines = tiny.read_lines(tmp_path / "run" / "metrics.jsonl")
    assert max(line["mismatch/mult_prob_error"] for line in lines) < 1.001
    assert lines[-1]["kl"] > 0.001


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_size_per_layer_input": 8}, "vocab_size_per_layer_input 262144"),
        ({"num_kv_shared_layers": 3}, "none has a cache of its own"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention 'all'"),
        ({"enable_moe_block": True}, "enable_moe_block without num_experts"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
    ],
)
def test_what_is_not_built_is_refused_by_name(checkpoint, tmp_path, changes, words):
    folder = shutil.copytree(checkpoint("gemma4"), tmp_path / "model")
    tiny.edit_config(folder, **changes)
    with pytest.raises(UsageError, match=words):
        find_model(ModelConfig(str(folder)))


@pytest.mark.parametrize("kind", ["tp", "pp"])
def test_no_layout_splits_the_layers_of_a_small_model(checkpoint, kind):
    with pytest.raises(UsageError, match=f"--parallel.{kind} 2: .* not supported for the per-layer embeddings"):
        check_layout(find_model(ModelConfig(str(checkpoint("gemma4-small")))), ParallelConfig(**{kind: 2}), 2)


def test_heads_of_two_sizes_have_no_int8_cache(checkpoint):
    assert "they have 16 and 32" in int8_cache_obstacle(find_model(ModelConfig(str(checkpoint("gemma4")))), "cuda")
