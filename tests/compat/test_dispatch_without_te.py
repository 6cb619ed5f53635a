"""Our sorting of the rows that experts receive, against Megatron's own."""

import torch

from support.kernels import ANYWHERE, run_on


def sort_both_ways(device):
    import spmd_rl.trainer.megatron  # noqa: F401

    # isort: split
    from megatron.core.transformer.moe import moe_utils, token_dispatcher

    torch.manual_seed(0)
    for ranks, experts, most_rows in [(8, 16, 9), (2, 3, 2), (4, 2, 0), (1, 4, 5)]:
        sizes = torch.randint(most_rows + 1, (ranks * experts,))
        order = torch.arange(len(sizes)).view(ranks, experts).T.ravel()
        rows = torch.randn(int(sizes.sum()), 8, device=device, requires_grad=True)
        probabilities = torch.rand(len(rows), device=device, requires_grad=True)
        slopes = torch.randn_like(rows), torch.randn_like(probabilities)

        ours = token_dispatcher.sort_chunks_by_idxs(rows, sizes, order, probs=probabilities)
        theirs = moe_utils.sort_chunks_by_idxs(rows, sizes, order, probs=probabilities)
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
        gradients = [torch.autograd.grad(outputs, (rows, probabilities), slopes) for outputs in (ours, theirs)]
        torch.testing.assert_close(*gradients, atol=0, rtol=0)
    assert token_dispatcher.sort_chunks_by_idxs is not moe_utils.sort_chunks_by_idxs


@ANYWHERE
def test_rows_and_their_gradients_are_sorted_as_megatron_sorts_them(device):
    run_on(device, sort_both_ways)
