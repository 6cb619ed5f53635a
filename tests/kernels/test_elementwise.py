"""The kernels between a layer's products, against Hugging Face's RoPE and torch in fp64."""

import functools
import itertools

import pytest
import torch
from transformers.models.qwen3.modeling_qwen3 import apply_rotary_pos_emb

from support.kernels import ANYWHERE, NARROW, assert_within_roundings, run_on, watch_wide_products

HEADS = list(itertools.product([(2, 2, 128), (5, 7, 80), (1, 1, 16)], [True, False]))


def plain_heads(mixed, weights, table):
    query, key, value = (part.flatten(1, 2) for part in mixed.split([mixed.shape[2] - 2, 1, 1], 2))
    if weights is not None:
        query, key = (torch.rms_norm(x, w.shape, w, 0.1) for x, w in zip((query, key), weights, strict=True))
    return *apply_rotary_pos_emb(query, key, *(half.repeat(1, 2) for half in table.chunk(2, 1))), value


def random_table(count, size):
    angles = torch.randn(count, size // 2)
    return torch.cat([angles.cos(), angles.sin()], 1)


def cached_heads(device):
    from spmd_rl.kernels.cache import Cache
    from spmd_rl.kernels.heads import split_heads

    torch.manual_seed(0)
    dtype, slots = NARROW[device], torch.tensor([17, -1, 0, 47])
    for (groups, queries, size), has_norms in HEADS:
        mixed, weights = torch.randn(5, groups, queries + 2, size).to(dtype), torch.randn(2, size).to(dtype)
        positions, table = torch.tensor([3, 0, 8, 8, 1]), random_table(9, size).to(dtype)
        wanted = plain_heads(mixed.float(), weights.float() if has_norms else None, table[positions].float())
        written = torch.zeros(48, groups, 2 * size)
        written[[17, 0, 47]] = torch.cat(wanted[1:], 2)[[0, 2, 3]]

        cache = torch.zeros(3, 16, groups, 2 * size, dtype=dtype, device=device)
        norms = (*weights.to(device), 0.1, 0) if has_norms else None
        into = Cache(cache.transpose(1, 2)), slots.to(device)
        options = groups, table.to(device), norms, positions.to(device)
        query, _, _ = split_heads(mixed.flatten(1).to(device), *options, into)
        by_kind = torch.cat([part.flatten(1) for part in mixed.split([queries, 1, 1], 2)], 1)
        got = split_heads(by_kind.to(device), *options, is_by_group=False)
        for ours, theirs in zip((query, cache, *got), (wanted[0], written, *wanted), strict=True):
            torch.testing.assert_close(ours.cpu().view(theirs.shape), theirs.to(dtype))


@ANYWHERE
def test_heads_are_normalized_rotated_and_cached_where_they_have_a_slot(device):
    run_on(device, cached_heads)


def compare_with_gradients(device, ours, plain, *inputs):
    dtype, results = NARROW[device], []
    for function, wide, place in ((ours, dtype, device), (plain, torch.float64, "cpu")):
        given = [each.to(dtype).to(place, wide).requires_grad_() for each in inputs]
        outputs, noise = function(*given), torch.Generator().manual_seed(1)
        slopes = [torch.randn(each.shape, generator=noise).to(dtype).to(each) for each in outputs]
        results.append([*outputs, *torch.autograd.grad(outputs, given, slopes)])
    assert_within_roundings(*results, dtype)


def trained(device):
    from spmd_rl.kernels.heads import HeadNorms, split_heads_with_gradients

    torch.manual_seed(0)
    for (groups, queries, size), has_norms in HEADS:
        table = random_table(19, size)

        def ours(mixed, *weights, groups=groups, table=table):
            norms = HeadNorms(*weights, 0.1) if weights else None
            return split_heads_with_gradients(mixed.flatten(1), groups, table.to(device), norms)

        def plain(mixed, *weights, table=table):
            return plain_heads(mixed, weights or None, table.double())

        weights = torch.randn(2 * has_norms, size)
        compare_with_gradients(device, ours, plain, torch.randn(19, groups, queries + 2, size), *weights)


@ANYWHERE
def test_trained_heads_have_the_gradients_of_plain_ones(device):
    run_on(device, trained)


def forked(device):
    from spmd_rl.kernels.norm import forked_norm

    def plain(stream, weight):
        return torch.rms_norm(stream, weight.shape, weight, 0.1), stream

    torch.manual_seed(0)
    for count, size in ((1, 64), (35, 576), (16, 5120)):
        inputs = torch.randn(count, 1, size), torch.randn(size)
        compare_with_gradients(device, lambda stream, weight: forked_norm(stream, weight, 0.1), plain, *inputs)


@ANYWHERE
def test_a_forked_norm_adds_the_streams_own_gradient(device):
    run_on(device, forked)


def gated(device, is_gelu):
    from spmd_rl.kernels.gated_units import gated_unit

    def plain(mixed):
        gate, up = mixed.chunk(2, -1)
        if is_gelu:
            return [torch.nn.functional.gelu(gate, approximate="tanh") * up]
        return [torch.nn.functional.silu(gate) * up]

    torch.manual_seed(0)
    for count, width in ((1, 40), (5, 2080)):
        mixed = 3 * torch.randn(count, 1, 2 * width)
        compare_with_gradients(device, lambda mixed: [gated_unit(mixed, is_gelu)], plain, mixed)


@ANYWHERE
@pytest.mark.parametrize("is_gelu", [False, True])
def test_a_gated_unit_has_the_gradients_of_a_plain_one(device, is_gelu):
    run_on(device, gated, is_gelu)


def narrow_layer(device):
    from spmd_rl.kernels import vector_products
    from spmd_rl.kernels.narrow_products import MOST_TOKENS, project, project_in_parts
    from spmd_rl.kernels.norm import add_and_normalize

    torch.manual_seed(0)
    sizes = (1, 64, 40), (1, 72, 2312), (2, 64, 40), (16, 584, 96), (MOST_TOKENS - 1, 96, 1160), (40, 64, 48)
    for count, hidden, width in sizes:
        shapes = (count, width), (hidden, width), (count, hidden), (hidden,), (2 * width, hidden), (2 * width,)
        given = [torch.randn(shape).to(NARROW[device]) for shape in shapes]
        given[1], given[4] = given[1] / 16, given[4] / 16
        inputs, down, stream, norm, up, bias = (each.double() for each in given)
        stream = stream + inputs @ down.T
        normalized = torch.rms_norm(stream, norm.shape, norm, 0.1)
        gate, other = (normalized @ up.T).chunk(2, 1)
        wanted = stream, normalized @ up.T + bias, torch.nn.functional.silu(gate) * other

        inputs, down, stream, norm, up, bias = (each.to(device) for each in given)
        if count == 1:
            vector_products.add_projection(stream, inputs, down)
            product = functools.partial(vector_products.project, stream, norm, 0.1)
        else:
            product = functools.partial(project, add_and_normalize(stream, project_in_parts(inputs, down), norm, 0.1))
        assert_within_roundings((stream, product(up, bias), product(up, is_gated=True)), wanted, NARROW[device], 2)


@ANYWHERE
def test_narrow_products_add_normalize_and_gate(device):
    run_on(device, narrow_layer)


def wide_layer(device):
    from spmd_rl.kernels import chaining
    from spmd_rl.kernels.narrow_products import project, project_in_parts

    called = watch_wide_products(device)
    torch.manual_seed(0)
    for count, width in (64, 200), (128, 200), (256, 208):
        inputs = torch.randn(count, 136).to(NARROW[device])
        plain, gated, ending = ((torch.randn(rows, 136) / 16).to(NARROW[device]) for rows in (width, 800, 56))
        gate, up = (inputs.double() @ gated.double().T).chunk(2, 1)
        wanted = [inputs.double() @ weight.double().T for weight in (plain, ending)]
        inputs, plain, gated, ending = (each.to(device) for each in (inputs, plain, gated, ending))
        found = (
            project(inputs, plain),
            project_in_parts(inputs, ending).float().sum(0),
            project(inputs, gated, None, True),
        )
        assert_within_roundings(found, [*wanted, torch.nn.functional.silu(gate) * up], NARROW[device], 2)
    assert len(called) == 9 * chaining.is_hopper(inputs.device)


@ANYWHERE
def test_wide_products_come_in_parts_and_gate(device):
    run_on(device, wide_layer)


def choose_for_an_h100(_device):
    from spmd_rl.kernels.wide_products import choose_tiling

    def parts(*product):
        tiling = choose_tiling(*product, processors=132)
        return tiling and tiling.parts

    assert parts("plain", 256, 4096, 2048) == parts("gated", 256, 12288, 2048) == 1
    assert parts("in parts", 64, 2048, 2048) == parts("in parts", 256, 2048, 6144) == 4
    assert parts("in parts", 128, 4096, 12288) == 2
    assert parts("plain", 256, 6144, 4096) is parts("gated", 256, 24576, 4096) is None  # a second wave of 60 blocks
    assert parts("gated", 192, 12288, 2048) is parts("in parts", 256, 2048, 2048) is None
    assert parts("in parts", 128, 16384, 4096) is None


def test_wide_products_are_chosen_where_they_fill_the_card():
    run_on("cpu", choose_for_an_h100)


def int8_products(device):
    from spmd_rl.kernels.int8_weights import empty_int8_like, round_weight
    from spmd_rl.kernels.narrow_products import MOST_TOKENS, project, project_in_parts

    torch.manual_seed(0)
    for count, width, depth in (1, 80, 200), (MOST_TOKENS, 136, 384):
        shapes = (count, depth), (width, depth), width
        inputs, weight, bias = (torch.randn(shape).to(NARROW[device]) for shape in shapes)
        weight[3] = 0
        weight[5, 130] = 900
        runs = [run.float() for run in weight.split(128, 1)]
        steps = [run.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127 for run in runs]
        rounded = torch.cat([(run / step + 0.5).floor() * step for run, step in zip(runs, steps, strict=True)], 1)
        product = inputs.double() @ rounded.double().T
        gate, up = product.chunk(2, 1)

        inputs = inputs.to(device)
        copy = empty_int8_like(weight.to(device))
        round_weight(weight.to(device), copy)
        found = project(inputs, copy, bias.to(device)), project(inputs, copy, is_gated=True)
        wanted = product + bias, torch.nn.functional.silu(gate) * up
        assert_within_roundings([*found, project_in_parts(inputs, copy).sum(0)], [*wanted, product], NARROW[device], 2)


def int8_vector_products(device):
    from spmd_rl.kernels import vector_products
    from spmd_rl.kernels.int8_weights import empty_int8_like, round_weight

    def exact_in_int8(rows, depth):
        whole = torch.randint(-127, 128, (rows, depth))
        whole[:, ::128] = 127
        steps = 2.0 ** torch.randint(-13, -9, (rows, depth // 128 + 1)).repeat_interleave(128, 1)[:, :depth]
        weight = (whole * steps).to(device, NARROW[device])
        copy = empty_int8_like(weight)
        round_weight(weight, copy)
        return copy, weight.cpu().double()

    torch.manual_seed(0)
    for hidden, width in (64, 40), (72, 2312), (200, 24):
        given = [torch.randn(shape).to(NARROW[device]) for shape in ((1, width), (1, hidden), hidden, 2 * width)]
        down, exact_down = exact_in_int8(hidden, width)
        up, exact_up = exact_in_int8(2 * width, hidden)
        inputs, stream, norm, bias = (each.double() for each in given)
        product = torch.rms_norm(stream, norm.shape, norm, 0.1) @ exact_up.T
        gate, other = product.chunk(2, 1)
        wanted = product + bias, torch.nn.functional.silu(gate) * other, stream + inputs @ exact_down.T

        inputs, stream, norm, bias = (each.to(device) for each in given)
        project = functools.partial(vector_products.project, stream, norm, 0.1, up)
        found = project(bias), project(is_gated=True)
        vector_products.add_projection(stream, inputs, down)
        assert_within_roundings([*found, stream], wanted, NARROW[device], 2)


@ANYWHERE
def test_one_tokens_products_read_int8_weights(device):
    run_on(device, int8_vector_products)


@ANYWHERE
def test_int8_weights_have_a_scale_for_each_run_of_a_row(device):
    run_on(device, int8_products)


def head_passes(device):
    from spmd_rl.kernels import softmax

    torch.manual_seed(0)
    logits, sampled = 3 * torch.randn(4, 9000) + 40, torch.tensor([0, 8999, -5, 4100])
    floor, slopes = torch.tensor([-1e29, 42, 41, 40]), torch.randn(3, 4)
    logits[1, :4096], logits[1, 8999] = 33, 41.5  # nothing is kept of a whole part, and one logit below the floor
    exact, is_sampled = logits.double().requires_grad_(), torch.arange(9000) == sampled[:, None]
    scaled = (1.25 * exact).where((exact >= floor[:, None]) | is_sampled, -1e9)
    normalizer, entropy = scaled.logsumexp(1), torch.distributions.Categorical(logits=scaled).entropy()
    (slopes * torch.stack([(scaled * is_sampled).sum(1), -normalizer, entropy])).sum().backward()

    logits, floor, sampled = (each.to(device) for each in (logits, floor, sampled))
    stored = softmax.StoredLogits.empty(logits, NARROW[device])
    peak, mass, moment = softmax.statistics(logits, floor, sampled, 1.25, stored)
    assert torch.equal(softmax.statistics(logits, floor, sampled, 1.25)[1], mass)
    found = peak + mass.log(), mass.log() - moment / mass
    assert_within_roundings(found, (normalizer, entropy), torch.float32, 32)
    for source in (logits, stored):
        d_logits = softmax.gradient(source, NARROW[device], 1.25, floor, sampled, *found, *slopes.to(device))
        assert_within_roundings(d_logits, exact.grad, NARROW[device], 2)

    cuts = 40 + 3 * torch.randn(4, 16).to(device)
    is_kept = logits[:, None] >= cuts[:, :, None]
    assert torch.equal(softmax.masses_from(logits, cuts, peak, 0.0), is_kept.sum(2).float())
    masses = (is_kept * ((logits.double() - peak[:, None]) * 0.5).exp()[:, None]).sum(2)
    torch.testing.assert_close(softmax.masses_from(logits, cuts, peak, 0.5), masses.float(), rtol=1e-5, atol=0)


@ANYWHERE
def test_the_heads_passes_give_the_normalizer_the_entropy_and_their_gradient(device):
    run_on(device, head_passes)
