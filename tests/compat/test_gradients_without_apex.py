"""The patches to Megatron's embedding gradient and clipping."""

import torch

from spmd_rl.compat.megatron.sparse_embedding_gradient import add_rows

from support.kernels import ANYWHERE, run_on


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
    from spmd_rl.system.distributed import join

    with join():
        add_and_clip(device)


@ANYWHERE
def test_repeated_tokens_add_up_in_the_embeddings_buffer_and_gradients_are_clipped_together(device):
    run_on(device, with_megatron)
