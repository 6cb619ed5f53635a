"""The trainer's fused head and its norms' gradient buffers, against torch in fp64."""

import itertools

import torch

from spmd_rl.batch import Sampling

from support import oracle
from support.kernels import ANYWHERE, NARROW, assert_within_roundings, run_on


def fused_head(device):
    from spmd_rl.kernels import head_product
    from spmd_rl.trainer.logprobs import Head, token_logprobs

    calls = []
    project = head_product.project
    head_product.project = lambda *args: calls.append(args) or project(*args)
    if device == "cpu":
        head_product.is_usable = lambda *_: True

    torch.manual_seed(0)
    dtype = NARROW[device]
    sampling = Sampling(0.7)
    for (tokens, vocab, rows, chunk), (trains, keeps) in itertools.product(
        [(1, 61, 128, 4), (290, 500, 896, 50)], [(True, True), (True, False), (False, False)]
    ):
        hidden, weight = torch.randn(tokens, 72).to(dtype), torch.randn(rows, 72).mul(0.2).to(dtype)
        hidden[:, 0], weight[:, 0] = 8, 5  # logits near 40, where 16 bits are coarse
        ids = torch.randint(vocab, (tokens, 1))
        ids[0] = vocab - 1
        mix = torch.randn(2, tokens)
        mix[1] *= trains  # a frozen head has its shortcut only without the entropy's gradient

        exact = [each.double().requires_grad_() for each in (hidden, weight)]
        whole = oracle.log_distribution(exact[0] @ exact[1][:vocab].T, ids[:, 0], sampling)
        wanted = torch.stack([whole.gather(1, ids)[:, 0], oracle.entropy(whole)]).double()
        (wanted * mix).sum().backward()

        hidden, weight = hidden.to(device).requires_grad_(), weight.to(device).requires_grad_(trains)
        calls.clear()
        head = Head(weight, vocab, chunk, keeps_logits=keeps)
        logprobs, entropy = token_logprobs(hidden, head, ids.to(device), sampling)
        loss = logprobs[:, 0] @ mix[0].to(device)
        if trains:
            loss = loss + entropy @ mix[1].to(device)
        loss.backward()
        assert calls or torch.cuda.get_device_capability()[0] != 9
        torch.testing.assert_close(torch.stack([logprobs[:, 0], entropy]).cpu().double(), wanted, atol=2e-4, rtol=0)
        for found, reference in list(zip((hidden, weight), exact, strict=True))[: 1 + trains]:
            assert (found.grad.cpu() - reference.grad).norm() < 0.02 * reference.grad.norm()
        with torch.no_grad():
            assert token_logprobs(hidden, head, ids.to(device), sampling)[0].equal(logprobs)


@ANYWHERE
def test_the_fused_head_gives_the_values_and_gradients_of_whole_logits(device):
    run_on(device, fused_head)


def stored_in_parts(device):
    from spmd_rl.kernels import head_product, softmax

    torch.manual_seed(0)
    dtype = NARROW[device]
    hidden, weight = torch.randn(3, 64).to(dtype), torch.randn(4480, 64).mul(0.2).to(dtype)
    sampled = torch.tensor([4400, -7, 5000])  # two lie on other ranks
    logits = hidden.double() @ weight.double().T
    is_sampled = torch.arange(4480) == sampled[:, None]

    hidden, weight, sampled = (each.to(device) for each in (hidden, weight, sampled))
    fused = head_product.project(hidden, weight, 4480, sampled, 1.0, stores=True)
    torch.testing.assert_close(fused.at_ids[:, 0].cpu(), (logits * is_sampled).sum(1).float(), atol=1e-4, rtol=0)
    whole = logits.float().to(device)
    floor, one, zero = (whole.new_full((3,), value) for value in (-1e9, 1, 0))
    stored = softmax.StoredLogits.empty(whole, dtype)
    softmax.statistics(whole, floor, sampled, 1.0, stored)
    normalizer = fused.peak + fused.mass.log()
    for given in (fused.logits, stored, whole):
        found = softmax.gradient(given, dtype, 1.0, floor, sampled, normalizer, zero, one, one, zero)
        assert_within_roundings([found], [is_sampled.double() - logits.softmax(1)], dtype, 2)


@ANYWHERE
def test_the_logits_gradient_is_the_same_however_they_were_stored(device):
    run_on(device, stored_in_parts)


def buffered(device):
    from spmd_rl.kernels.heads import HeadNorms, split_heads_with_gradients
    from spmd_rl.kernels.norm import forked_norm
    from spmd_rl.kernels.partial_sums import weight_gradient

    torch.manual_seed(0)
    dtype = NARROW[device]
    parts = torch.randn(600, 2, 40, device=device)[:, 1]
    weight = torch.zeros(40, device=device, requires_grad=True)
    weight.main_grad = torch.ones(40, device=device)
    assert not weight_gradient(weight, parts).any()
    torch.testing.assert_close(weight.main_grad, 1 + parts.sum(0), atol=1e-4, rtol=0)

    stream, table = torch.randn(35, 64).to(device, dtype), torch.randn(35, 16).to(device)
    values = [torch.randn(size).to(device, dtype) for size in (64, 16, 16)]
    results = []
    for has_buffers in (False, True):
        weights = [each.clone().requires_grad_() for each in values]
        for weight in weights * has_buffers:
            weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
        normalized, _ = forked_norm(stream, weights[0], 0.1)
        heads = split_heads_with_gradients(normalized, 1, table, HeadNorms(*weights[1:], 0.1))
        sum(each.float().square().mean() for each in heads).backward()
        results.append([getattr(weight, "main_grad", weight.grad).cpu().double() for weight in weights])
    assert_within_roundings(*results, dtype)


@ANYWHERE
def test_a_norms_gradient_is_added_to_its_buffer(device):
    run_on(device, buffered)


def summed_rows(device):
    from spmd_rl.kernels.expert_rows import launch_sums

    torch.manual_seed(0)
    owners = torch.tensor([3, 0, 3, 1, 3, 0])  # the tokens 2 and 4 have no row
    for width in (24, 1100):
        rows = torch.randn(6, width).to(NARROW[device])
        wanted = torch.nn.functional.one_hot(owners, 5).T.double() @ rows.double()
        assert_within_roundings([launch_sums(rows.to(device), owners.to(device), 5)], [wanted], NARROW[device])


@ANYWHERE
def test_the_rows_of_a_tokens_experts_are_summed_with_one_rounding(device):
    run_on(device, summed_rows)
