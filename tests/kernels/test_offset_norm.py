"""The generator's norm for weights with an offset, against torch's in fp64."""

import torch

from support.kernels import ANYWHERE, NARROW, assert_within_roundings, run_on


def normalize(device, values, stream, weight):
    from spmd_rl.kernels.offset_norm import offset_norm

    values, stream, weight = (each.to(device) for each in (values, stream, weight))
    heads, _ = offset_norm(values[:, 1:], None, weight, 1, 1e-6)  # a view, as the queries are
    return [each.cpu() for each in (heads, *offset_norm(values, stream, weight, 1, 1e-6))]


@ANYWHERE
def test_a_norm_with_an_offset_adds_to_the_stream_and_takes_views(device):
    torch.manual_seed(0)
    values, stream = torch.randn(2, 3, 3, 1152).to(NARROW[device])
    weight = (0.2 * torch.randn(1152)).to(NARROW[device])
    total = (values.double() + stream.double()).to(NARROW[device]).double()
    wanted = [torch.rms_norm(each, [1152], 1 + weight.double(), 1e-6) for each in (values[:, 1:].double(), total)]
    assert_within_roundings(run_on(device, normalize, values, stream, weight), [*wanted, total], NARROW[device])
