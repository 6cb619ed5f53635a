"""A family is one file."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from spmd_rl.config import ExportConfig, ModelConfig, ParallelConfig
from spmd_rl.errors import UsageError
from spmd_rl.export import export
from spmd_rl.model.families import find_model

from support import ROOT, oracle, runs, tiny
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
    [("qwen3.5", 2), ("qwen3.5-moe", 1), ("gemma3-vision", 1), ("glm", 2), ("mistral-window", 1), ("mistral", 1)],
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
    export(ExportConfig(str(run), str(tmp_path / "export")))
    source, final, exported = (load_file(x / "model.safetensors") for x in (folder, run / "hf", tmp_path / "export"))
    torch.testing.assert_close(exported, final, atol=0, rtol=0)
    if further := tiny.MODELS[name].get("further"):
        assert final[further].equal(source[further])


@pytest.mark.parametrize(
    ("name", "ranks", "more"),
    [
        ("qwen3.5-moe", 2, "--parallel.pp 2 --lora.rank 4"),
        ("qwen3.5-moe", 2, "--parallel.ep 2 --quant.format nvfp4-w4a16"),
        ("qwen3.5", 2, "--parallel.tp 2 --lora.rank 4"),
        ("gemma3-vision", 1, "--rollout.weights streamed --lora.rank 4"),
        ("glm", 2, "--parallel.ep 2 --lora.rank 4"),
        ("glm", 2, "--parallel.pp 2 --quant.format int4-w4a16"),
    ],
)
def test_so_do_adapters_rounded_weights_and_streamed_ones(checkpoint, tmp_path, name, ranks, more):
    on_ranks(ranks, runs.train, runs.flags(checkpoint(name), tmp_path, *more.split(), "--loss.kl-coef", 1e-3))
    lines = tiny.read_lines(tmp_path / "run" / "metrics.jsonl")
    assert max(line["mismatch/mult_prob_error"] for line in lines) < 1.001
    assert lines[-1]["kl"] > 0.01
