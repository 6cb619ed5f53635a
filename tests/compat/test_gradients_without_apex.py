"""The patches to Megatron's embedding gradient and clipping."""

import torch

from spmd_rl.compat.megatron.sparse_embedding_gradient import add_rows
from spmd_rl.config import ModelConfig
from spmd_rl.model.families import find_model
from spmd_rl.system.distributed import join

from support.kernels import ANYWHERE, run_on
from support.ranks import on_ranks
from support.training import EverythingLoss, mixed_batch, new_trainer


def add_and_clip(device):
    from megatron.core.optimizer import clip_grads

    torch.manual_seed(0)
    for count in (1, 40, 4000):  # a GPU has another kernel from 3,073 tokens on
        ids = torch.randint(5, 30, (1, count), device=device)
        d_output = torch.randn(count, 1, 8, device=device).transpose(0, 1)
        total = torch.ones(50, 8, device=device)
        add_rows(ids, d_output, total)
        wanted = 1 + torch.nn.functional.one_hot(ids[0], 50).T.double() @ d_output[0].double()
        torch.testing.assert_close(total, wanted.float(), atol=1e-4, rtol=0)

    weights = [torch.zeros(size, device=device) for size in (1, 4)]
    for weight, grad in zip(weights, (3.0, 2.0), strict=True):
        weight.grad = torch.full_like(weight, grad)
    norm = clip_grads.get_grad_norm_fp32([weight.grad for weight in weights])
    assert norm == 5
    clip_grads.clip_grad_by_total_norm_fp32(weights, 1.0, norm)
    torch.testing.assert_close(torch.cat([weight.grad for weight in weights]).cpu(), torch.tensor([0.6] + 4 * [0.4]))


def with_megatron(device):
    import spmd_rl.trainer.megatron  # noqa: F401

    with join():
        add_and_clip(device)


@ANYWHERE
def test_repeated_tokens_add_up_in_the_embeddings_buffer_and_gradients_are_clipped_together(device):
    run_on(device, with_megatron)


def count_sparse_gradients(folder):
    from megatron.core.fusions import fused_embedding_wgrad

    calls = []
    with join() as mesh:
        trainer = new_trainer(folder, mesh, micro_batch_tokens=4096)
        fused_embedding_wgrad.accumulate_embedding_wgrad = lambda *args: calls.append(args)
        trainer.forward_backward(mixed_batch(), EverythingLoss(mixed_batch(), mesh.device))
    return len(calls)


def test_a_tied_embedding_adds_only_its_rows_too(checkpoint):
    assert find_model(ModelConfig(str(checkpoint("qwen3")))).is_tied
    assert on_ranks(1, count_sparse_gradients, checkpoint("qwen3")) == [1]
