"""The chunked head against whole logits. Its vocabulary-parallel form is tested through the trainer."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from spmd_rl.batch import Sampling
from spmd_rl.trainer.logprobs import Head, token_logprobs

from support import oracle
from support.kernels import ANYWHERE, run_on


def logprobs_given(logits, sampling, dtype=torch.float32):
    """Each token's logprob if it were the sampled one."""
    head = Head(torch.tensor(logits, dtype=dtype)[:, None], len(logits), 2)
    ids = torch.arange(len(logits))[:, None]
    logprobs, entropy = token_logprobs(torch.ones(len(logits), 1, dtype=dtype), head, ids, sampling)
    assert logprobs.dtype == entropy.dtype == torch.float32
    return logprobs[:, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_temperature_divides_the_logits(dtype):
    assert logprobs_given([2.0, 0.0], Sampling(0.5), dtype)[0].item() == pytest.approx(-0.01815, rel=1e-3)


@pytest.mark.parametrize("sampling", [Sampling(top_k=2), Sampling(top_p=0.75)])
@pytest.mark.parametrize("shift", [-3, 1, 3])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_filters_renormalize_and_a_sampled_token_just_outside_stays_finite(sampling, shift, dtype, tolerance):
    probabilities = logprobs_given([math.log(p) + shift for p in (0.5, 0.3, 0.2)], sampling, dtype).exp()
    assert probabilities.tolist() == pytest.approx([0.5 / 0.8, 0.3 / 0.8, 0.2], rel=tolerance)


@given(
    seed=st.integers(0, 1000),
    tokens=st.integers(1, 9),
    chunk=st.integers(1, 10),
    padding=st.integers(0, 3),
    trains=st.booleans(),
    keeps=st.booleans(),
    used=st.sampled_from([[0], [1], [0, 1]]),  # of the logprobs and the entropy, by the loss
    sampling=st.builds(
        Sampling, st.sampled_from([0.7, 1.0, 2.0]), st.sampled_from([0.9, 1.0]), st.sampled_from([0, 5, 99])
    ),
)
def test_values_and_gradients_equal_those_of_whole_logits_for_any_chunk_size(
    seed, tokens, chunk, padding, trains, keeps, used, sampling
):
    torch.manual_seed(seed)
    hidden = torch.randn(tokens, 6).requires_grad_()
    weight = torch.randn(23 + padding, 6).mul(0.5).requires_grad_(trains)
    ids = torch.randint(23, (tokens, 1))
    mix = torch.randn(2, tokens)
    logprobs, entropy = token_logprobs(hidden, Head(weight, 23, chunk, keeps_logits=keeps), ids, sampling)
    whole = oracle.log_distribution(hidden @ weight[:23].T, ids[:, 0], sampling)
    actual = (logprobs[:, 0], entropy)
    wanted = (whole.gather(1, ids)[:, 0], oracle.entropy(whole))
    torch.testing.assert_close(actual, wanted, atol=1e-5, rtol=0)
    losses = (sum(x[each] @ mix[each] for each in used) for x in (actual, wanted))
    trained = (hidden, weight)[: 1 + trains]
    oracle.assert_same_gradients(*(dict(enumerate(torch.autograd.grad(loss, trained))) for loss in losses))


def large_logits(device, keeps, sampling):
    torch.manual_seed(0)
    hidden, weight = torch.randn(40, 32).bfloat16(), torch.randn(5000, 32).mul(0.4).bfloat16()
    hidden[:, 0], weight[:, 0] = 8, 5  # logits near 40, where bf16 has steps of 0.25
    ids = (hidden.float() @ weight.float().T).topk(2).indices[:, 1:]
    exact = [each.double().requires_grad_() for each in (hidden, weight)]
    wanted = oracle.log_distribution(exact[0] @ exact[1].T, ids[:, 0], sampling).gather(1, ids)
    wanted.sum().backward()

    hidden, weight = (each.to(device).requires_grad_() for each in (hidden, weight))
    logprobs, _ = token_logprobs(hidden, Head(weight, 5000, 16, keeps_logits=keeps), ids.to(device), sampling)
    logprobs.sum().backward()
    torch.testing.assert_close(logprobs.cpu().double(), wanted.double(), atol=1e-4, rtol=0)
    for found, reference in zip((hidden, weight), exact, strict=True):
        assert (found.grad.cpu() - reference.grad).norm() < 0.01 * reference.grad.norm()


@ANYWHERE
@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.7, 0.9, 20)])
def test_large_logits_of_bf16_factors_are_not_rounded(device, keeps, sampling):
    run_on(device, large_logits, keeps, sampling)


def test_a_frozen_head_takes_one_product_for_the_logits_and_one_for_their_gradient():
    hidden = torch.randn(30, 4, requires_grad=True)
    weight = torch.randn(500, 4)
    with FlopCounterMode(display=False) as counter:
        token_logprobs(hidden, Head(weight, 500, 10), torch.zeros(30, 1).long(), Sampling())[0].sum().backward()
    assert counter.get_total_flops() == 2 * (2 * 30 * 4 * 500)


@pytest.mark.parametrize(("chunk_tokens", "keeps", "again"), [(12, False, 18), (30, False, 0), (12, True, 0)])
def test_a_head_that_trains_projects_again_what_it_has_not_kept(chunk_tokens, keeps, again):
    hidden = torch.randn(30, 4, requires_grad=True)
    weight = torch.randn(500, 4, requires_grad=True)
    head = Head(weight, 500, chunk_tokens, keeps_logits=keeps)
    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: lambda *_, **__: 0}) as counter:
        token_logprobs(hidden, head, torch.zeros(30, 1).long(), Sampling())[0].sum().backward()
    assert counter.get_total_flops() == (2 * 30 + again) * (2 * 4 * 500)  # beside the weight's gradient


def test_no_tensor_is_larger_than_one_chunk_of_logits():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    hidden = torch.randn(200, 4, requires_grad=True)
    weight = torch.randn(500, 4, requires_grad=True)
    with Largest() as largest:
        logprobs, entropy = token_logprobs(
            hidden, Head(weight, 500, 10), torch.zeros(200, 1).long(), Sampling(top_p=0.9)
        )
        (logprobs.sum() + entropy.sum()).backward()
    assert largest.size == 10 * 500
