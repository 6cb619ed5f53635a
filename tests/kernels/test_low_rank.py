"""A decode step's products with an adapter, against those of the merged weight in fp64."""

import pytest
import torch
from torch.nn import functional

from spmd_rl.kernels.plain import LowRank

from support.kernels import ANYWHERE, NARROW, assert_within_roundings, run_on, watch_wide_products
from support.ranks import on_gpu


def adapted_weight(device, rows, depth, width, runs, scale):
    """Return a weight, its adapter, and their sum."""
    shapes = (rows, depth), (width, depth), (rows, width)
    weight, first, second = ((torch.randn(shape) / shape[1] ** 0.5).to(NARROW[device]) for shape in shapes)
    merged = weight.double() + scale * second.double() @ first.double()
    return weight.to(device), LowRank(first.to(device), second.repeat(1, runs).to(device), scale), merged


def multiply_with_adapters(device):
    from spmd_rl.kernels import chaining
    from spmd_rl.kernels.narrow_products import project, project_in_parts

    called = watch_wide_products(device)
    torch.manual_seed(0)
    for count, depth, width in (1, 72, 8), (19, 584, 96), (40, 136, 24), (64, 136, 72), (256, 264, 40):
        inputs = torch.randn(count, depth).to(NARROW[device])
        bias = torch.randn(208).to(NARROW[device])
        plain, plain_adapter, plain_sum = adapted_weight(device, 208, depth, width, 1, 2.0)
        gated, gated_adapter, gated_sum = adapted_weight(device, 800, depth, width, 1, 0.5)
        ending, ending_adapter, ending_sum = adapted_weight(device, 56, depth, width, 4, 1.5)
        product, mixed, ended = (inputs.double() @ merged.T for merged in (plain_sum, gated_sum, ending_sum))
        gate, up = mixed.chunk(2, 1)

        inputs = inputs.to(device)
        found = (
            project(inputs, plain, low_rank=plain_adapter),
            project(inputs, plain, bias.to(device), low_rank=plain_adapter),
            project(inputs, gated, is_gated=True, low_rank=gated_adapter),
            project_in_parts(inputs, ending, low_rank=ending_adapter).float().sum(0),
        )
        assert_within_roundings(found, [product, product + bias, functional.silu(gate) * up, ended], NARROW[device], 2)
    assert len(called) == 6 * chaining.is_hopper(inputs.device)


@ANYWHERE
def test_narrow_and_wide_products_add_an_adapters_share(device):
    run_on(device, multiply_with_adapters)


def run_a_chain_in_a_graph(count):
    """Each product reads the one before it. Kernels overlap only in a graph, where the host is not in their way."""
    from spmd_rl.kernels.narrow_products import project, project_in_parts
    from spmd_rl.kernels.norm import add_and_normalize

    torch.manual_seed(0)
    gated, gated_adapter, _ = adapted_weight("cuda", 12288, 2048, 64, 1, 1.0)
    ending, ending_adapter, _ = adapted_weight("cuda", 2048, 6144, 32, 4, 1.0)
    start = torch.randn(count, 2048, device="cuda").bfloat16()
    norm = torch.ones_like(start[0])

    def chain(pause):
        stream = start.clone()
        inputs = start
        for _ in range(12):
            inner = project(inputs, gated, is_gated=True, low_rank=gated_adapter)
            pause()
            parts = project_in_parts(inner, ending, low_rank=ending_adapter)
            pause()
            inputs = add_and_normalize(stream, parts, norm, 1e-6)
            pause()
        return stream

    one_by_one = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        overlapping = chain(lambda: None)
    for _ in range(50):
        graph.replay()
        assert torch.equal(overlapping, one_by_one)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [4, 256])
def test_a_product_that_runs_beside_its_inner_one_reads_only_what_is_complete(count):
    on_gpu(run_a_chain_in_a_graph, count)
