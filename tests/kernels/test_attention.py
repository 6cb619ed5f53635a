"""The trainer's attention kernel, against torch's with a whole mask in fp64."""

import numpy as np
import torch

from support.kernels import ANYWHERE, NARROW, assert_within_roundings, run_on


def plain(query, key, value, visible=None, scale=None):
    heads = (each.double().transpose(0, 1) for each in (query, key, value))
    attended = torch.nn.functional.scaled_dot_product_attention(*heads, visible, scale=scale, enable_gqa=True)
    return attended.transpose(0, 1)


def with_sinks(query, key, value, sinks, visible):
    """A sink is one more key, of zeros like its value, whose logit is in the mask."""
    mask = torch.zeros(visible.shape).double().masked_fill(~visible, -torch.inf).expand(len(sinks), -1, -1)
    key, value = (torch.cat([each, torch.zeros_like(each[:1])]) for each in (key, value))
    return plain(query, key, value, torch.cat([mask, sinks[:, None, None].expand(-1, len(query), 1)], 2), 0.11)


def packed(device, lengths, prefixes, groups, queries, size, window=None, has_sinks=False):
    from spmd_rl.kernels.packed_attention import AttentionOptions, Segments, packed_attention

    def ours(query, key, value, sinks, _):
        return packed_attention(
            query, key, value, segments, AttentionOptions(window, 0.11, sinks if has_sinks else None)
        )

    torch.manual_seed(0)
    bounds, owner = np.cumsum([0, *lengths]), torch.tensor(np.repeat(range(len(lengths)), lengths))
    visible = ((owner[:, None] == owner) | (torch.tensor(prefixes)[owner, None] == owner)).tril()
    visible &= visible.flip(1).cumsum(1).flip(1) <= (window or len(owner))
    mixed = torch.randn(bounds[-1], groups * (queries + 2), size).to(NARROW[device])
    sinks = (3 * torch.randn(groups * queries) - 1000 * (not has_sinks)).to(NARROW[device])
    slopes, results = torch.randn(bounds[-1], groups * queries, size).to(NARROW[device]), []
    segments = Segments(bounds, np.array(prefixes), groups, size, torch.device(device))
    for function, target in ((ours, device), (with_sinks, torch.float64)):
        whole, logits = (each.detach().to(target).requires_grad_() for each in (mixed, sinks))
        inputs = *whole.split([groups * queries, groups, groups], 1), logits
        output = function(*inputs, visible)
        results.append([output, *torch.autograd.grad(output, inputs[: 3 + has_sinks], slopes.to(output))])
    assert_within_roundings(*(each[:4] for each in results), NARROW[device], 2)
    assert_within_roundings(*(each[4:] for each in results), NARROW[device], 8)  # a sink's terms mostly cancel
    return segments.pieces


def packed_cases(device):
    from spmd_rl.kernels import packed_attention as kernels

    assert packed(device, [1, 70, 150, 3, 1, 40, 33, 64], [-1, -1, 1, 1, 1, -1, -1, 6], 2, 3, 80) > 1
    assert packed(device, [130, 2], [-1, -1], 1, 1, 16)
    packed(device, [170, 90, 3, 200], [-1, 0, 0, -1], 1, 4, 16, window=21, has_sinks=True)
    if device == "cuda":
        packed(device, [700, 500, 300, 900], [-1, 0, 0, -1], 2, 8, 64, window=128, has_sinks=True)
        assert packed(device, [2000, 700, 300, 129], [-1, 0, 0, 0], 8, 2, 128) == 1
        packed(device, [255, 512, 511, 300], [-1, 0, 0, -1], 1, 4, 256)
        kernels.tilings = lambda _, size, of=kernels.tilings: of(torch.device("cpu"), size)  # as on other cards
    kernels._ENOUGH_BLOCKS = 1  # noqa: SLF001
    assert packed(device, [65, 64, 100, 5], [-1, 0, 0, -1], 2, 2, 128) == 0


@ANYWHERE
def test_packed_segments_see_their_prefix_and_themselves_and_give_it_their_gradients(device):
    run_on(device, packed_cases)


@ANYWHERE
def test_heads_of_512_have_tiles_of_their_own(device):
    lengths = {"cpu": [40, 35, 3], "cuda": [255, 512, 511]}[device]
    run_on(device, packed, lengths, [-1, 0, 0], 1, 8 if device == "cuda" else 2, 512)
