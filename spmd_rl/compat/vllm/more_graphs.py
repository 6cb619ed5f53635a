"""vLLM has no setting for two kinds of CUDA graph that we need.

Beside graphs of decode steps, it captures passes with prompts only in pieces, which needs torch.compile. And it holds
one graph for each size, while a run with int8 weights has two.
"""

from __future__ import annotations

from typing import TYPE_CHECKING
from unittest import mock

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


def add_prompt_graphs(runner: GPUModelRunner, sizes: list[int]) -> None:
    """Before the capture, add graphs of these numbers of tokens. They serve the passes that no decode graph serves."""
    manager = runner.cudagraph_manager
    graphs = manager._capture_descs[CUDAGraphMode.FULL]
    for size in sorted(sizes, reverse=True):
        graph = BatchExecutionDescriptor(CUDAGraphMode.FULL, size, min(size, manager.max_num_reqs))
        graphs.append(graph)
        manager._candidates |= {(tokens, 0): [graph] for tokens in range(size + 1)}
    graphs.sort(key=lambda graph: graph.num_tokens, reverse=True)  # the smaller ones reuse the larger ones' memory


def capture_again(runner: GPUModelRunner, most_tokens: int) -> dict[object, torch.cuda.CUDAGraph]:
    """Return new graphs for the decode steps of up to `most_tokens`. The runner keeps those that it has."""
    manager = runner.cudagraph_manager
    small = [graph for graph in manager._capture_descs[CUDAGraphMode.FULL] if graph.num_tokens <= most_tokens]
    graphs: dict[object, torch.cuda.CUDAGraph] = {}
    with mock.patch.multiple(manager, graphs=graphs, _capture_descs={CUDAGraphMode.FULL: small}):
        runner.capture_model()
    return graphs
