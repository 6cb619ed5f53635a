"""On a CPU, vLLM's Mamba-2 layer calls two Triton kernels and a compiled one. These are the same three in torch."""

import itertools
from typing import Any

from torch import Tensor

from spmd_rl.model.mamba import scan


def _convolve_one_token(
    x: Tensor, states: Tensor, weight: Tensor, bias: Tensor, activation: str, conv_state_indices: Tensor, **_: Any
) -> Tensor:
    from vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d import causal_conv1d_update_torch

    own = states[slots := conv_state_indices.flatten().long()]
    output = causal_conv1d_update_torch(x[..., None], own, weight, bias, activation)
    states[slots] = own
    return output[..., 0]


def _scan_prompts(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **given: Any) -> None:
    """Writes into `out`, and each sequence's last state into the cache."""
    initial, cache = given["initial_states"], given["final_states_out"]
    for index, bounds in enumerate(itertools.pairwise(given["cu_seqlens"].tolist())):
        at, first = (None, slice(*bounds)), None if initial is None else initial[None, index]
        given["out"][at], last = scan(x[at], dt[at], a, b[at], c[at], given["D"], given["dt_bias"], first)
        cache[given["final_state_indices"][index]] = last[0].to(cache.dtype)


def _scan_one_token(
    states: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, dt_bias: Tensor, **given: Any
) -> None:
    """vLLM has expanded the values of each head over its further dimensions."""
    source, target = (given[name].flatten().long() for name in ("state_batch_indices", "dst_state_batch_indices"))
    given["out"][:, None], last = scan(
        x[:, None], dt[:, None, :, 0], a[:, 0, 0], b[:, None], c[:, None], d[:, 0], dt_bias[:, 0], states[source]
    )
    states[target] = last.to(states.dtype)


def apply() -> None:
    from vllm.model_executor.layers.mamba import mamba_mixer2 as layer

    layer.causal_conv1d_update = _convolve_one_token
    layer.mamba_chunk_scan_combined_varlen, layer.selective_state_update = _scan_prompts, _scan_one_token
    layer.MambaMixer2._warmup_ssd_kernels = lambda *_: None
