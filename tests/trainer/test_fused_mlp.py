"""The fused MLP within the trainer, against Hugging Face. On a CPU its kernels are interpreted, in fp32."""

import pytest
import torch

from spmd_rl.config import LoraConfig, OptimConfig, ParallelConfig
from spmd_rl.kernels import chaining, gated_product
from spmd_rl.system.distributed import join

from support import oracle, tiny
from support.ranks import on_gpu, on_ranks
from support.training import ADAM, actual, assert_matches_oracle, expected, mixed_batch, new_trainer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write_model("qwen3", tmp_path_factory.mktemp("qwen3"), intermediate_size=256)


def with_fused_mlps(function, *args):
    from spmd_rl.plan.fast_paths import FastPath, FastPaths
    from spmd_rl.trainer.megatron import build, fused_mlp

    if not torch.cuda.is_available():
        build.choose_fast_paths = lambda *_: FastPaths(frozenset({FastPath.TRAINER_SWIGLU}), {})
        fused_mlp.is_usable = lambda *_: True
    calls = []
    project = fused_mlp.project_gated
    fused_mlp.project_gated = lambda *tensors: calls.append(1) or project(*tensors)
    result = function(*args)
    assert calls or torch.cuda.get_device_capability()[0] != 9
    return result


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "layout", "recompute"), [(1, {}, False), (2, {"pp": 2}, True)])
def test_its_logprobs_and_gradients_are_hugging_faces(folder, ranks, layout, recompute):
    def run(count, *job):
        return on_ranks(count, with_fused_mlps, *job)

    settings = [{"micro_batch_tokens": 150, "recompute": recompute}]
    assert_matches_oracle(folder, ranks, ParallelConfig(**layout), [mixed_batch()], settings, run)


def logprobs_after_an_update(folder, lora):
    with join() as mesh:
        trainer = new_trainer(folder, mesh, OptimConfig(**ADAM), lora=lora, micro_batch_tokens=400)
        actual(trainer, mixed_batch())
        return trainer.logprobs(mixed_batch())


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, LoraConfig(rank=8, targets=("q_proj", "layers.1.mlp.up_proj"))])
def test_it_follows_an_update_on_two_ranks_and_beside_an_adapter(folder, lora):
    found = on_ranks(2, with_fused_mlps, logprobs_after_an_update, folder, lora)[0]
    torch.testing.assert_close(found, on_ranks(2, logprobs_after_an_update, folder, lora)[0], atol=1e-3, rtol=0)


def test_it_takes_the_stream_in_megatrons_shape(monkeypatch):
    monkeypatch.setattr(chaining, "is_hopper", lambda _: True)
    weight = torch.empty(512, 64, dtype=torch.bfloat16)
    assert gated_product.is_usable(torch.empty(5, 1, 64, dtype=torch.bfloat16), weight)


def in_bf16(folder, batch):
    with join() as mesh:
        return actual(new_trainer(folder, mesh, dtype="bf16", micro_batch_tokens=400), batch, mesh.device)


@pytest.mark.gpu
def test_on_a_gpu_it_is_as_near_to_hugging_face_as_bf16_allows(tmp_path):
    folder = tiny.write_model("qwen3-bf16", tmp_path, intermediate_size=256)
    batch = mixed_batch(stretch=9)
    logprobs, _, gradients = on_gpu(with_fused_mlps, in_bf16, folder, batch)
    wanted_logprobs, _, wanted_gradients = expected(folder, batch)
    assert (logprobs - wanted_logprobs).abs().mean() < 0.05
    oracle.assert_same_gradients(gradients, wanted_gradients, 0.05)
