"""Weights that are copied into the engine, against shared ones and against Hugging Face."""

import weakref

import numpy as np
import pytest
import torch

from spmd_rl.batch import Sampling
from spmd_rl.config import OptimConfig, ParallelConfig
from spmd_rl.errors import RunError
from spmd_rl.system.distributed import join

from support import oracle, runs, tiny
from support.ranks import on_ranks
from support.training import EverythingLoss, mixed_batch, new_trainer

PROMPTS = [[1, 7, 8], [1, *range(10, 60)], [20]]


def sample_after_an_update(folder, layout, rollout, out):
    with join(ParallelConfig(**layout)) as mesh:
        trainer, batch = new_trainer(folder, mesh, OptimConfig(lr=0.02, eps=1e-3)), mixed_batch()
        generator = runs.new_generator(folder, trainer, mesh, **rollout)
        runs.sample(generator, PROMPTS, Sampling())
        trainer.forward_backward(batch, EverythingLoss(batch), last=True)
        trainer.optim_step()
        trainer.save_hf(out)
        generator.wake()
        return *runs.sample(generator, PROMPTS, Sampling())[:2], generator.shared_fraction()


def assert_samples_from(folder, start, batch, logprobs):
    fresh, stale = (oracle.scores(oracle.load(each), batch)[0].detach().numpy() for each in (folder, start))
    np.testing.assert_allclose(logprobs, fresh, atol=1e-4)
    assert np.abs(logprobs - stale).mean() > 0.1


@pytest.mark.parametrize(("name", "layout"), [("qwen2", {"tp": 2}), ("moe", {"ep": 2})])
def test_shared_and_streamed_weights_give_the_same_logprobs_after_an_update(checkpoint, tmp_path, name, layout):
    shared, streamed = (
        on_ranks(2, sample_after_an_update, checkpoint(name), layout, {"weights": mode}, tmp_path)[1]
        for mode in ("shared", "streamed")
    )
    assert (shared[2], streamed[2]) == (1.0, 0.0)
    np.testing.assert_allclose(streamed[1], shared[1], atol=1e-5)
    assert_samples_from(tmp_path, checkpoint(name), *streamed[:2])


@pytest.mark.parametrize(
    ("name", "layout", "rollout"), [("qwen3", {"tp": 2}, {"tp": 1}), ("moe", {"pp": 2}, {"tp": 2})]
)
def test_an_engine_of_another_layout_gets_the_update(checkpoint, tmp_path, name, layout, rollout):
    for batch, logprobs, shared in on_ranks(2, sample_after_an_update, checkpoint(name), layout, rollout, tmp_path):
        assert shared == 0.0
        assert_samples_from(tmp_path, checkpoint(name), batch, logprobs)


def test_a_run_whose_engines_are_larger_than_the_trainers_replicas(checkpoint, tmp_path):
    on_ranks(2, runs.train, runs.flags(checkpoint("llama"), tmp_path, "--rollout.tp", 2))
    assert max(x["mismatch/mult_prob_error"] for x in tiny.read_lines(tmp_path / "run" / "metrics.jsonl")) < 1.001
    assert "because the generator has TP 2" in (tmp_path / "run" / "logs" / "rank0.log").read_text()


def stream_into_a_rearranging_engine(folder):
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    def reverse_rows(_, layer):
        layer.weight.data = layer.weight.data.flip(0)
        layer.cpu_linear = lambda x, weight, bias: torch.nn.functional.linear(x, weight.flip(0), bias)

    UnquantizedLinearMethod.process_weights_after_loading = reverse_rows
    with join() as mesh:
        generator = runs.new_generator(folder, new_trainer(folder, mesh), mesh, weights="streamed")
        once = runs.sample(generator, PROMPTS, Sampling())
        generator.wake()
        return once[0], once[1], runs.sample(generator, PROMPTS, Sampling())[1]


def test_streaming_twice_into_an_engine_that_rearranges_its_weights_changes_nothing(checkpoint):
    ((batch, once, twice),) = on_ranks(1, stream_into_a_rearranging_engine, checkpoint("llama"))
    np.testing.assert_array_equal(once, twice)
    np.testing.assert_allclose(twice, oracle.scores(oracle.load(checkpoint("llama")), batch)[0].detach(), atol=1e-4)


def stream_without(folder, left_out):
    with join() as mesh:
        trainer = new_trainer(folder, mesh)
        everything = trainer.hf_tensors
        trainer.hf_tensors = lambda: (pair for pair in everything() if left_out not in pair[0])
        runs.new_generator(folder, trainer, mesh, weights="streamed")


@pytest.mark.parametrize(
    ("left_out", "named"),
    [
        ("1.self_attn.k_proj", r"1\.self_attn\.qkv_proj"),
        ("0.mlp.experts.5.up", r": model.layers.0.mlp[^,]*w13_weight, [^,]*w2_weight$"),
        ("lm_head", "lm_head"),
    ],
)
def test_a_weight_left_unwritten_even_in_part_is_an_error_that_names_it(checkpoint, left_out, named):
    with pytest.raises(RunError, match=f"unwritten.*{named}"):
        on_ranks(1, stream_without, checkpoint("moe"), left_out)


def most_bytes_in_flight(folder):
    with join(ParallelConfig(pp=2)) as mesh:
        trainer, alive, sizes = new_trainer(folder, mesh), weakref.WeakValueDictionary(), []
        everything = trainer.hf_tensors

        def watched():
            for name, tensor in everything():
                alive[name] = tensor = tensor.clone()
                sizes.append(sum(each.nbytes for each in alive.values()))
                yield name, tensor

        trainer.hf_tensors = watched
        runs.new_generator(folder, trainer, mesh)
        return max(sizes)


def test_a_stream_holds_about_one_module_at_a_time(checkpoint):
    embedding, gate_and_up, whole = 61 * 64 * 4, 2 * 160 * 64 * 4, (checkpoint("deep") / "model.safetensors").stat()
    assert max(on_ranks(2, most_bytes_in_flight, checkpoint("deep"))) <= embedding + 2 * gate_and_up < whole.st_size / 6
