"""A family is one file."""

import shutil

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file

from spmd_rl import export_model
from spmd_rl.config import ExportConfig, ModelConfig, ParallelConfig
from spmd_rl.errors import UsageError
from spmd_rl.model.families import find_model

from support import ROOT, mostly_slow, oracle, runs, tiny
from support.delta_net import rule_errors
from support.ranks import on_ranks
from support.training import assert_matches_oracle, mixed_batch


def assert_trained_on_shared_weights(folder, run):
    lines = tiny.read_lines(run / "metrics.jsonl")
    assert [line["weights/shared_fraction"] for line in lines] == [1, 1, 1]
    assert max(line["mismatch/mult_prob_error"] for line in lines) < 1.001
    before, after = (oracle.load(each).state_dict() for each in (folder, run / "hf"))
    assert not any(before[name].equal(after[name]) for name in before)


def test_a_family_from_a_file_of_ones_own_trains_on_shared_weights(checkpoint, tmp_path):
    with pytest.raises(UsageError, match="its model type is 'seed_oss'"):
        find_model(ModelConfig(str(folder := checkpoint("seed-oss"))))
    on_ranks(1, runs.python, tmp_path, str(ROOT / "examples/seed_oss.py"), *runs.flags(folder, tmp_path))
    assert_trained_on_shared_weights(folder, tmp_path / "run")


@pytest.mark.parametrize(
    ("name", "ranks", "layout"),
    [
        ("qwen3.5", 1, {}),
        ("qwen3.5-text", 4, {"tp": 2, "pp": 2}),
        ("qwen3.5-moe", 1, {}),
        ("qwen3.5-moe", 4, {"tp": 2, "pp": 2, "ep": 2}),
        ("gemma3", 1, {}),
        ("gemma3", 4, {"tp": 2, "pp": 2, "sp": True}),
        ("mistral-window", 2, {"cp": 2}),
        ("gpt-oss", 1, {}),
        ("gpt-oss", 4, {"tp": 2, "cp": 2}),
        ("gpt-oss", 4, {"tp": 2, "pp": 2, "ep": 2}),
        ("glm", 1, {}),
        ("glm", 4, {"tp": 2, "pp": 2, "ep": 2}),
    ],
)
def test_sequences_past_any_window_or_chunk_have_hugging_faces_logprobs_and_gradients(checkpoint, name, ranks, layout):
    settings = [{"micro_batch_tokens": 400, "recompute": ranks > 1}]
    assert_matches_oracle(checkpoint(name), ranks, ParallelConfig(**layout), [mixed_batch(stretch=3)], settings)


def loaded_whole(folder):
    (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model, report = getattr(transformers, architecture).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model.state_dict()


@pytest.mark.parametrize(
    ("name", "tp"),
    mostly_slow(
        [
            ("qwen3.5", 2),
            ("qwen3.5-moe", 1),
            ("gemma3-vision", 1),
            ("glm", 2),
            ("gpt-oss", 2),
            ("mistral-window", 1),
            ("mistral", 1),
        ]
    ),
)
def test_grpo_trains_the_text_model_on_shared_weights_and_exports_all_else_unchanged(checkpoint, tmp_path, name, tp):
    folder, run = checkpoint(name), tmp_path / "run"
    on_ranks(tp, runs.train, runs.flags(folder, tmp_path, "--parallel.tp", tp, "--optim.lr", 3e-3))
    lines = tiny.read_lines(run / "metrics.jsonl")
    assert [line["weights/shared_fraction"] for line in lines] == [1, 1, 1]
    assert max(line["mismatch/mult_prob_error"] for line in lines) < 1.001

    before, after = loaded_whole(folder), loaded_whole(run / "hf")
    kept = {key for key in before if any(x in key for x in ("visual", "vision", "multi_modal", "e_score"))}
    assert {key for key in before if before[key].equal(after[key])} == kept
    export_model(ExportConfig(str(run), str(tmp_path / "export")))
    source, final, exported = (load_file(x / "model.safetensors") for x in (folder, run / "hf", tmp_path / "export"))
    torch.testing.assert_close(exported, final, atol=0, rtol=0)
    assert {(x / "preprocessor_config.json").exists() for x in (run / "hf", tmp_path / "export")} == {
        "within" in tiny.MODELS[name]
    }
    if further := tiny.MODELS[name].get("further"):
        assert final[further].equal(source[further])


@pytest.mark.parametrize(
    ("name", "ranks", "more"),
    mostly_slow(
        [
            ("qwen3.5-moe", 2, "--parallel.pp 2 --lora.rank 4"),
            ("qwen3.5-moe", 2, "--parallel.ep 2 --quant.format nvfp4-w4a16"),
            ("qwen3.5", 2, "--parallel.tp 2 --lora.rank 4"),
            ("gemma3-vision", 1, "--rollout.weights streamed --lora.rank 4"),
            ("glm", 2, "--parallel.ep 2 --lora.rank 4"),
            ("gpt-oss", 2, "--parallel.pp 2 --lora.rank 4 --lora.targets q_proj o_proj experts"),
            ("gpt-oss", 2, "--parallel.ep 2 --quant.format nvfp4-w4a16"),
            ("glm", 2, "--parallel.pp 2 --quant.format int4-w4a16"),
        ]
    ),
)
def test_so_do_adapters_rounded_weights_and_streamed_ones(checkpoint, tmp_path, name, ranks, more):
    on_ranks(ranks, runs.train, runs.flags(checkpoint(name), tmp_path, *more.split(), "--loss.kl-coef", 1e-3))
    lines = tiny.read_lines(tmp_path / "run" / "metrics.jsonl")
    assert max(line["mismatch/mult_prob_error"] for line in lines) < 1.001
    assert lines[-1]["kl"] > 0.01


def test_an_output_gate_of_swish_is_silu_and_another_is_refused(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3.5-text"), tmp_path / "model")
    tiny.edit_config(folder, output_gate_type="swish")
    on_ranks(1, runs.train, runs.flags(folder, tmp_path, "--steps", 1))
    (line,) = tiny.read_lines(tmp_path / "run" / "metrics.jsonl")
    assert line["mismatch/mult_prob_error"] < 1.001  # vLLM reads the setting by itself
    tiny.edit_config(folder, output_gate_type="sigmoid")
    with pytest.raises(UsageError, match="output_gate_type 'sigmoid'"):
        find_model(ModelConfig(str(folder)))


def test_the_delta_rule_in_chunks_is_the_recurrence_from_any_state():
    assert max(on_ranks(1, rule_errors, "cpu", "rule_by_segment")[0]) < 1e-5


def test_mxfp4_experts_are_unpacked_as_transformers_does_and_exported_plain(checkpoint, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = shutil.copytree(checkpoint("gpt-oss"), tmp_path / "model")
    wanted, packed = load_file(folder / "model.safetensors"), load_file(folder / "model.safetensors")
    for name in (name for name in wanted if name.endswith("_proj")):
        experts, columns, rows = packed.pop(name).shape
        blocks = packed[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = packed[f"{name}_scales"] = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        wanted[name] = convert_moe_packed_tensors(blocks, scales).float()
    save_file(packed, folder / "model.safetensors")
    tiny.edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    on_ranks(1, runs.train, runs.flags(folder, tmp_path, "--optim.lr", 0, "--steps", 1))
    assert tiny.read_lines(tmp_path / "run" / "metrics.jsonl")[0]["mismatch/mult_prob_error"] < 1.001
    torch.testing.assert_close(dict(loaded_whole(tmp_path / "run" / "hf")), wanted, atol=0, rtol=0)


@pytest.mark.parametrize(
    "name", ["qwen3.5", "gemma3-vision", "gpt-oss", pytest.param("gemma4-moe-vision", marks=pytest.mark.slow)]
)
def test_peft_puts_a_runs_adapter_on_the_whole_model_and_gets_the_merged_one(checkpoint, tmp_path, name):
    on_ranks(1, runs.train, runs.flags(checkpoint(name), tmp_path, "--lora.rank", 4, "--steps", 2))
    (architecture,) = transformers.AutoConfig.from_pretrained(checkpoint(name)).architectures
    base, ids = getattr(transformers, architecture).from_pretrained(checkpoint(name)), torch.arange(5, 45)[None]
    before, merged = base(ids).logits, type(base).from_pretrained(tmp_path / "run" / "hf")(ids).logits
    torch.testing.assert_close(
        PeftModel.from_pretrained(base, tmp_path / "run" / "adapter")(ids).logits, merged, atol=1e-4, rtol=0
    )
    assert (merged - before).abs().max() > 0.01
    assert find_model(ModelConfig(str(tmp_path / "run" / "adapter"))).adapter.rank == 4
