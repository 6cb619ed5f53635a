"""The FP8 products against the format's definition, and the kernels against the CPU's rounding."""

import pytest
import torch

from support import rounding
from support.kernels import ANYWHERE, NARROW, run_on
from support.ranks import on_gpu


def relative_error(found, wanted):
    return ((found.cpu().double() - wanted).norm() / wanted.norm()).item()


def uneven(rows, columns, spread):
    return torch.randn(rows, columns) * 2.0 ** torch.randint(-spread, spread + 1, (rows, 1))


def three_products(device, tokens):
    from spmd_rl.kernels import fp8

    torch.manual_seed(0)
    inputs, weight, slopes = uneven(tokens, 272, 4), uneven(400, 272, 1), uneven(tokens, 400, 4) * 1e-7
    inputs[0, 3], slopes[0] = 3e4, slopes[0] * 1e-4  # a first token, as many models have it
    slopes[-1] = 0
    factors = [each.bfloat16() for each in (inputs, weight, slopes)]
    exact_inputs, exact_weight, exact_slopes = (rounding.fp8_by_row(each).double() for each in factors)
    inputs, weight, slopes = (each.to(device) for each in factors)

    inputs_rows, weight_rows, slopes_rows = (fp8.round_rows(each) for each in (inputs, weight, slopes))
    assert torch.equal((inputs_rows.values.float() * inputs_rows.scales[:, None]).cpu().double(), exact_inputs)
    outputs = fp8.product(inputs_rows, weight_rows, torch.bfloat16)
    assert relative_error(outputs[1:], exact_inputs[1:] @ exact_weight.T) < 0.005
    d_inputs = fp8.product(slopes_rows, fp8.round_columns(weight, weight_rows.scales), torch.bfloat16)
    assert relative_error(d_inputs, exact_slopes @ exact_weight) < 0.005

    d_weight = exact_slopes.T @ exact_inputs
    total = d_weight.float().to(device)
    fp8.add_outer_products(total, slopes_rows, inputs_rows)
    assert relative_error(total, 2 * d_weight) < 0.005


@pytest.mark.parametrize("tokens", [3, 301])
def test_the_products_are_those_of_the_rounded_factors_whatever_a_tokens_size(tokens):
    three_products("cpu", tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3, 9001])
def test_so_they_are_on_a_gpu(tokens):
    on_gpu(three_products, "cuda", tokens)


def kernels(device):
    """The interpreter rounds to FP8 otherwise than a card does, so there all values lie on FP8's grid."""
    from spmd_rl.kernels import fp8

    torch.manual_seed(0)
    for shape in [(131, 144), (2, 40000)]:
        matrix = uneven(*shape, 3)
        if device == "cpu":
            matrix = rounding.fp8_by_row(matrix + matrix.sign() * matrix.std(1, keepdim=True))
        matrix[1] = 0
        matrix = matrix.to(NARROW[device])
        wanted = fp8.round_rows(matrix)
        found = fp8.launch_round_rows(matrix.to(device))
        assert torch.equal(found.scales.cpu(), wanted.scales)
        assert torch.equal(found.values.cpu().float(), wanted.values.float())

    divisors = 2.0 ** torch.randint(0, 5, (131,))
    values = torch.randint(-8, 9, (131, 144)).float() * 32
    for dtype in (fp8.FP8, NARROW[device]):
        found = fp8.launch_transpose(values.to(device, dtype), divisors.to(device), 256).cpu().float()
        assert torch.equal(found[:, :131], (values / divisors[:, None]).T)
        assert not found[:, 131:].any()

    left, right = 2.0 ** torch.randint(-20, 3, (2, 9000))
    largest, first, second = (each.cpu() for each in fp8.launch_balance(left.to(device), right.to(device)))
    assert largest == (left * right).max()
    assert torch.equal(largest / (first * second), left * right)
    assert set((first / second).tolist()) == {1, 2}

    first, second = (torch.randint(-4, 5, (rows, 256)).float() for rows in (1168, 272))  # a band and a part of one
    total = torch.ones(1168, 272, device=device)
    fp8.launch_add_product(total, first.to(device, fp8.FP8), second.to(device, fp8.FP8), total.new_full((), 0.5))
    assert torch.equal(total.cpu(), 1 + first @ second.T / 2)


def swiglu_passes(device):
    from spmd_rl.kernels import fp8_swiglu

    torch.manual_seed(0)
    mixed, slopes = uneven(5, 2 * 12288, 2).to(NARROW[device]), uneven(5, 12288, 3).to(NARROW[device])
    exact = mixed.double().requires_grad_()
    output = torch.nn.functional.silu(exact[:, :12288]) * exact[:, 12288:]
    output.backward(slopes.double())
    for d_output, wanted in ((None, output.detach()), (slopes.to(device), exact.grad)):
        values, scales = (each.cpu().double() for each in fp8_swiglu.launch(mixed.to(device), d_output))
        assert torch.equal(scales, 2 ** (wanted.abs().amax(1) / 448).log2().ceil())
        is_nearest = values * scales[:, None] == rounding.fp8_by_row(wanted)
        assert is_nearest.float().mean() > {"cpu": 0.9, "cuda": 0.999}[device]  # the interpreter misses some carries


@ANYWHERE
def test_swiglu_and_its_gradient_are_rounded_once(device):
    run_on(device, swiglu_passes)


@ANYWHERE
def test_the_kernels_round_as_the_cpu_does(device):
    run_on(device, kernels)
