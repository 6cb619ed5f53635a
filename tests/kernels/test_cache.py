"""The generator's cache and attention, against torch's attention in fp64 and SciPy's Hadamard matrix."""

import itertools
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from spmd_rl.kernels.cache import as_from_int8

from support.int8_cache import through_int8
from support.kernels import ANYWHERE, NARROW, assert_within_roundings, run_on


@dataclass
class Layer:
    groups: int = 1
    queries: int = 2
    size: int = 16
    block: int = 16
    cache: str = "model"
    window: int | None = None
    has_sinks: bool = False


def expected(query, key, value, layer, sinks):
    """The queries are those of the last tokens. A sink is one more key, of zeros like its value."""
    distances = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    mask = torch.where((distances >= 0) & (distances < (layer.window or len(key))), 0.0, -torch.inf)
    mask = torch.cat([mask.expand(len(sinks), -1, -1), sinks[:, None, None].expand(-1, len(query), 1)], 2)
    key, value = (torch.cat([each, each.new_zeros(1, *each.shape[1:])]) for each in (key, value))
    heads = (each.double().transpose(0, 1) for each in (query, key, value))
    attended = torch.nn.functional.scaled_dot_product_attention(*heads, mask.double(), scale=0.2, enable_gqa=True)
    return attended.transpose(0, 1)


def empty_memory(layer, blocks, device):
    """As vLLM lays it out. What no sequence has written is not a number."""
    width = layer.size + 2 if layer.cache == "int8" else 2 * layer.size
    dtype = torch.uint8 if layer.cache == "fp8" else NARROW[device]
    ones = torch.full((blocks, layer.block, layer.groups, width * dtype.itemsize), 255, dtype=torch.uint8)
    return ones.view(dtype).to(device).transpose(1, 2)


def attend(device, layer, table, lengths, new=None):
    """Write all tokens, and check the attention of each sequence's `new` last ones, or else of one."""
    from spmd_rl.kernels.cache import arrange_cache
    from spmd_rl.kernels.heads import CacheSlots, cache_heads
    from spmd_rl.kernels.paged_attention import find_spans, paged_attention
    from spmd_rl.kernels.prompt_attention import find_prompt_tiles, prompt_attention

    torch.manual_seed(0)
    dtype = NARROW[device]
    table = torch.tensor(table, dtype=torch.int32)
    all_slots = (table[:, :, None] * layer.block + torch.arange(layer.block)).flatten(1)
    slots = [own[:length] for own, length in zip(all_slots, lengths, strict=True)]
    written = torch.cat(slots).unique()
    key, value = torch.randn(2, (table.max() + 1) * layer.block, layer.groups, layer.size).to(dtype)
    cache = arrange_cache(empty_memory(layer, table.max() + 1, device), layer.size)
    if layer.cache == "int8" or device == "cuda":
        heads = key[written].to(device), key[written].to(device), value[written].to(device)
        cache_heads(*heads, CacheSlots(cache, written.to(device)))
    else:  # the interpreter would take long, and `test_elementwise.py` has this case
        cache.entries[written // layer.block, :, written % layer.block] = torch.cat([key, value], 2)[written]
    rounding = {"model": torch.clone, "int8": through_int8, "fp8": lambda each: each.to(torch.float8_e4m3fn).float()}
    key, value = (rounding[layer.cache](each) for each in (key, value))

    counts = new or [1] * len(lengths)
    query = torch.randn(sum(counts), layer.groups * layer.queries, layer.size).to(dtype)
    sinks = 3 * torch.randn(query.shape[1]) - 1000 * (not layer.has_sinks)
    parts = zip(query.split(counts), slots, strict=True)
    wanted = torch.cat([expected(part, key[own], value[own], layer, sinks) for part, own in parts if len(part)])

    blank = query[:, : layer.groups].to(device)
    query = cache_heads(query.to(device), blank, blank, CacheSlots(cache, torch.tensor([-1], device=device)))
    table = table.to(device)
    lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
    sinks = sinks.to(device) if layer.has_sinks else None
    if new:
        starts = torch.tensor([0, *itertools.accumulate(new)], dtype=torch.int32, device=device)
        tiles = find_prompt_tiles(starts, lengths, cache, layer.queries, 60)
        lengths = tiles.decoded_lengths
    spans = find_spans(table, lengths, cache, layer.queries, 60, layer.window)
    for are_new in (True, False)[: 1 + (device == "cuda")]:
        output = query.new_empty(query.shape, dtype=dtype)
        paged_attention(query, cache, table, spans, 0.2, sinks, output, are_new)
        if new:
            prompt_attention(query, cache, table, tiles, 0.2, layer.window, sinks, output)
        assert_within_roundings(output, wanted, dtype, 3 if layer.cache == "int8" else 2)
    return spans.leaders.tolist(), spans.prefixes.tolist()


def any_tables(device):
    rows = st.tuples(st.lists(st.integers(0, 1), min_size=4, max_size=4), st.integers(1, 4 * 48))

    @settings(derandomize=True, deadline=None, database=None, max_examples=15)
    @given(st.lists(rows, min_size=1, max_size=10), st.sampled_from([1, 7]), st.sampled_from([None, 100]))
    def check(sequences, queries, window):
        attend(device, Layer(queries=queries, block=48, window=window), *zip(*sequences, strict=True))

    check()


@ANYWHERE
def test_each_sequence_attends_to_exactly_its_own_cache_whatever_it_shares(device):
    run_on(device, any_tables)


@ANYWHERE
def test_groups_behind_one_system_prompt_each_share_their_whole_prompt(device):
    table = [[1, 2, 3, 10], [1, 2, 3, 11], [1, 2, 3, 12], [1, 4, 13, 0], [1, 4, 14, 0], [0, 0, 0, 0]]
    leaders, prefixes = run_on(device, attend, Layer(groups=2, size=80), table, [50, 60, 64, 40, 33, 0])
    assert leaders == [0, 0, 0, 3, 3, 5]
    assert prefixes == [48, 48, 48, 32, 32, 0]


@ANYWHERE
@pytest.mark.parametrize(
    "layer",
    [
        Layer(queries=3, window=21, has_sinks=True),
        Layer(groups=2, size=32, cache="int8", has_sinks=True),
        Layer(queries=8, size=512),
    ],
    ids=["window", "int8", "wide heads"],
)
def test_a_pass_may_have_prompts_among_its_decoding_sequences_and_padding(device, layer):
    table = [[1, 2, 0, 0, 0], [1, 3, 0, 0, 0], [4, 5, 6, 7, 8], [1, 9, 0, 0, 0], [10, 0, 0, 0, 0], [0] * 5]
    _, prefixes = run_on(device, attend, layer, table, [20, 18, 75, 19, 2, 0], [1, 1, 45, 1, 2, 0])
    assert prefixes == [16, 16, 0, 0, 0, 0]


def long_groups(device, layer):
    new = itertools.count(1)
    prompts = [[next(new) for _ in range(blocks)] for blocks in (300, 7)]
    table = [[*prompts[row >= 40], *itertools.islice(new, 600)][:600] for row in range(43)]
    lengths = [4801 + 110 * row for row in range(40)] + [113, 9600, 500]
    attend(device, layer, table, lengths, [1] * 40 + [113, 700, 2])
    attend(device, layer, table[-2:-1], lengths[-2:-1])


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["model", "fp8", "int8"])
@pytest.mark.parametrize(
    ("groups", "queries", "size", "window"), [(2, 2, 128, None), (1, 12, 64, 5000), (1, 4, 256, 512)]
)
def test_long_sequences_and_large_groups_in_every_type_of_cache(groups, queries, size, window, cache):
    run_on("cuda", long_groups, Layer(groups, queries, size, 16, cache, window))


@settings(derandomize=True, deadline=None, database=None, max_examples=20)
@given(st.sampled_from([16, 64, 256]), st.floats(-20, 20), st.floats(1, 1000))
def test_the_rounding_in_torch_is_the_caches_and_spreads_an_outlier(size, exponent, outlier):
    heads = torch.randn(50, size, generator=torch.Generator().manual_seed(0)) * 2**exponent
    heads[:, 3] *= outlier
    errors = (as_from_int8(heads) - heads).norm(dim=1) / heads.norm(dim=1)
    assert (as_from_int8(heads) - through_int8(heads)).norm() < 1e-3 * heads.norm()
    assert errors.max() < 0.012  # half a step is 4 / 127 / 2 of the spread values' size, and its rms 0.58 of that
