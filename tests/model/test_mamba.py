"""What is particular to Mamba layers. test_parallel.py and test_checkpoints.py have whole Nemotron-H models."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import NemotronHConfig

from spmd_rl import ExportConfig, export_model
from spmd_rl.batch import Batch, Sampling, Sequence
from spmd_rl.config import ModelConfig, ParallelConfig
from spmd_rl.model.families import find_model
from spmd_rl.model.mamba import scan
from spmd_rl.system.distributed import join

from support import ROOT, oracle, runs, tiny
from support.mamba import scan_arguments, token_by_token
from support.ranks import on_ranks
from support.training import assert_matches_oracle, mixed_batch, new_trainer


@settings(max_examples=20)
@given(st.integers(1, 100), st.integers(0, 100))
def test_the_chunked_scan_is_the_recurrence_also_when_it_goes_on_from_a_state(length, cut):
    x, dt, a, b, c, d, dt_bias = arguments = scan_arguments(length)
    outputs, state = [], None
    for at in (slice(0, cut), slice(cut, length)):
        if len(x[at]):
            output, state = scan(x[None, at], dt[None, at], a, b[None, at], c[None, at], d, dt_bias, state)
            outputs.append(output[0])
    torch.testing.assert_close(torch.cat(outputs), token_by_token(*arguments), atol=1e-4, rtol=1e-4)


@pytest.mark.usefixtures("untuned_mamba")
def test_the_triton_scan_is_the_recurrence_for_each_packed_sequence_in_tritons_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    subprocess.run([sys.executable, "-m", "support.mamba"], cwd=ROOT / "tests", check=True)


def test_sequences_of_several_chunks_match_hugging_face(checkpoint):
    batches = [mixed_batch(stretch=3)]
    assert_matches_oracle(checkpoint("hybrid-dense"), 1, ParallelConfig(), batches, [{"micro_batch_tokens": 400}])


def test_the_embeddings_are_found_under_the_name_that_transformers_5_12_gave_them(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("hybrid-dense"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    older = {name.replace("embeddings.", "embedding."): weight for name, weight in weights.items()}
    assert older.keys() != weights.keys()
    save_file(older, folder / "model.safetensors")
    torch.testing.assert_close(dict(find_model(ModelConfig(str(folder))).weights()), weights, atol=0, rtol=0)


def long_and_crowded(folder):
    """Prompts that are prefilled in pieces, in a cache that holds the states of only a few sequences."""
    from spmd_rl.plan.layout import PREFILL_TOKENS

    PREFILL_TOKENS["cpu"] = 48
    prompts = [np.random.default_rng(size).integers(5, 61, size).tolist() for size in (100, 1, 70, 2, 33) * 2]
    with join() as mesh:
        trainer = new_trainer(folder, mesh)
        alone = trainer.logprobs(Batch((Sequence.of(prompts[2], prompts[4]),)))
        packed = trainer.logprobs(Batch((Sequence.of(prompts[0], [7]), Sequence.of(prompts[2], prompts[4]))))
        generator = runs.new_generator(folder, trainer, mesh, kv_cache_bytes=2**18)
        return alone, packed[1:], *runs.sample(generator, prompts, Sampling())[:2]


def test_no_state_passes_from_one_sequence_to_another_on_either_side(checkpoint):
    ((alone, packed, batch, logprobs),) = on_ranks(1, long_and_crowded, checkpoint("hybrid"))
    torch.testing.assert_close(packed, alone, atol=1e-5, rtol=0)
    wanted = oracle.scores(oracle.load(checkpoint("hybrid")), batch)[0].detach()
    torch.testing.assert_close(torch.from_numpy(logprobs), wanted, atol=1e-4, rtol=0)


def scores_of_both_sides(folder):
    with join() as mesh:
        trainer = new_trainer(folder, mesh)
        batch, sampled, _ = runs.sample(runs.new_generator(folder, trainer, mesh), [[5, 9, 20, 31]] * 4, Sampling())
        return batch, trainer.logprobs(batch), torch.from_numpy(sampled)


def test_neither_side_clamps_a_step_below_time_step_min(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("hybrid-dense"), tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["backbone.layers.0.mixer.dt_bias"].fill_(-7.0)  # steps on both sides of 0.001
    weights["backbone.layers.0.mixer.D"].zero_()  # so that the layer's output is all the scan's
    save_file(weights, folder / "model.safetensors", {"format": "pt"})

    ((batch, trainers, generators),) = on_ranks(1, scores_of_both_sides, folder)
    wanted = oracle.scores(oracle.load(folder), batch)[0].detach()
    torch.testing.assert_close(trainers, wanted, atol=1e-4, rtol=0)
    torch.testing.assert_close(generators, wanted, atol=1e-4, rtol=0)
    tiny.edit_config(folder, time_step_limit=[NemotronHConfig().time_step_min, 1e9])
    assert (oracle.scores(oracle.load(folder), batch)[0] - wanted).abs().max() > 0.01


def test_a_bf16_run_leaves_the_routers_bias_as_it_was_in_fp32_and_its_export_loads(checkpoint, tmp_path):
    more = "--model.dtype", "bf16", "--optim.lr", 3e-3, "--mismatch.stop", None
    on_ranks(1, runs.train, runs.flags(checkpoint("hybrid"), tmp_path, *more))
    lines = tiny.read_lines(tmp_path / "run" / "metrics.jsonl")
    assert max(line["mismatch/kl"] for line in lines) < 0.02
    assert lines[-1]["weights/shared_fraction"] == pytest.approx(0.99, abs=0.01)  # vLLM's routers are fp32 here

    export_model(ExportConfig(str(tmp_path / "run"), str(tmp_path / "out")))
    start, final, exported = (
        load_file(folder / "model.safetensors")
        for folder in (checkpoint("hybrid"), tmp_path / "run" / "hf", tmp_path / "out")
    )
    torch.testing.assert_close(exported, final, atol=0, rtol=0)
    bias, decay = "backbone.layers.1.mixer.gate.e_score_correction_bias", "backbone.layers.0.mixer.A_log"
    torch.testing.assert_close(final[bias], start[bias], atol=0, rtol=0)
    assert not torch.equal(final[decay], start[decay].bfloat16())
    loaded = oracle.as_stored(oracle.load(tmp_path / "out").state_dict())
    torch.testing.assert_close(loaded, final, atol=0, rtol=0, check_dtype=False)
