"""Compiles the attention kernels for a GPU that this machine need not have. It must run outside Triton's interpreter.

    python compiling.py CAPABILITY HEAD_SIZE QUERIES_PER_KEY {model,int8,fp8}

It prints the shared memory that each launch would need, in bytes.
"""

import json
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from spmd_rl.kernels import packed_attention, paged_attention, prompt_attention
from spmd_rl.kernels.cache import arrange_cache

GROUPS, BLOCKS = 2, 64


def compile_in_place_of_launching(capability):
    """Return the list that gets each kernel's name and shared memory."""
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )
    for module in (packed_attention, paged_attention, prompt_attention):
        module.is_hopper = lambda _: capability == 90
    is_chained = capability >= 90
    paged_attention.chaining_options = lambda *_: {"IS_CHAINED": is_chained, "launch_pdl": is_chained}
    run = JITFunction.run
    compiled = []

    def compile_only(kernel, *args, warmup, **options):
        name = f"{kernel.fn.__module__}.{kernel.fn.__name__}"
        needs = run(kernel, *args, warmup=True, **options).metadata
        assert (needs.tmem_size or 0) <= 512, f"{name} needs more columns than a B200's tensor memory has"
        compiled.append((name, needs.shared))

    JITFunction.run = compile_only
    return compiled


def train(size, queries):
    query = torch.empty(64, GROUPS * queries, size, dtype=torch.bfloat16, requires_grad=True)
    key = torch.empty(64, GROUPS, size, dtype=torch.bfloat16)
    segments = packed_attention.Segments(np.array([0, 32, 64]), np.array([-1, 0]), GROUPS, size, query.device)
    options = packed_attention.AttentionOptions(None, 1.0, None)
    packed_attention.packed_attention(query, key, key, segments, options).sum().backward()


def generate(size, queries, cache_type):
    width = size + 2 if cache_type == "int8" else 2 * size
    dtype = torch.uint8 if cache_type == "fp8" else torch.bfloat16
    cache = arrange_cache(torch.empty(BLOCKS, GROUPS, 16, width, dtype=dtype), size)
    for count in (1, 8, 64):  # which have different tilings
        output = torch.empty(count, GROUPS * queries, size, dtype=torch.bfloat16)
        query = output.half() if cache_type == "int8" else output
        table = torch.zeros(count, BLOCKS, dtype=torch.int32)
        lengths = torch.ones(count, dtype=torch.int32)
        spans = paged_attention.find_spans(table, lengths, cache, queries, 64)
        paged_attention.paged_attention(query, cache, table, spans, 1.0, None, output)
    tiles = prompt_attention.find_prompt_tiles(torch.arange(65, dtype=torch.int32), lengths, cache, queries, 64)
    prompt_attention.prompt_attention(query, cache, table, tiles, 1.0, None, None, output)


if __name__ == "__main__":
    capability, size, queries = map(int, sys.argv[1:4])
    compiled = compile_in_place_of_launching(capability)
    if sys.argv[4] == "model":
        train(size, queries)
    generate(size, queries, sys.argv[4])
    print(json.dumps(compiled))
