"""A copy of the projections and the head in int8, for the steps of few sequences, which only read their weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from spmd_rl.compat.triton_compiles_ahead import compiling_only
from spmd_rl.compat.vllm.more_graphs import capture_again
from spmd_rl.kernels.int8_weights import Int8Weight, empty_int8_like, round_weight
from spmd_rl.kernels.narrow_products import MOST_TOKENS, project_in_parts

if TYPE_CHECKING:
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
    from vllm.model_executor.models.llama import LlamaForCausalLM
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

type Layer = LinearBase | VocabParallelEmbedding  # a projection, or the head


class Int8Weights:
    """The decode pass asks it for each weight. The small steps have two graphs each: with the copy, and without."""

    def __init__(self) -> None:
        self._copies: dict[Layer, Int8Weight] = {}
        self._is_used = False
        self._graphs: dict[object, torch.cuda.CUDAGraph] = {}  # the runner's
        self._other_graphs: dict[object, torch.cuda.CUDAGraph] = {}

    def add(self, layer: Layer) -> None:
        self._copies[layer] = empty_int8_like(layer.weight)

    def add_head(self, vllm_model: LlamaForCausalLM) -> None:
        """Let the head's product read a copy too. Its sums stay in fp32."""
        self.add(vllm_model.lm_head)
        vllms_product = vllm_model.logits_processor._apply_head

        def apply_head(head: Layer, hidden: Tensor, bias: Tensor | None) -> Tensor:
            if bias is not None or not self.serves(len(hidden)):
                return vllms_product(head, hidden, bias)
            return self._project_head(head, hidden)

        vllm_model.logits_processor._apply_head = apply_head
        self._compile_head(vllm_model.lm_head)

    def tensors(self) -> list[Tensor]:
        """List all that `refresh` writes."""
        return [tensor for copy in self._copies.values() for tensor in copy]

    def start(self, runner: GPUModelRunner) -> None:
        """Use the copies from now on. The runner has captured any graphs without them."""
        if runner.cudagraph_manager.graphs:
            self._is_used = True
            self._other_graphs = capture_again(runner, MOST_TOKENS)
            self._graphs = runner.cudagraph_manager.graphs
            self._is_used = False
        self._switch()

    def refresh(self) -> None:
        """Derive the copies from the present weights, in place."""
        for layer, copy in self._copies.items():
            round_weight(layer.weight, copy)

    def serves(self, tokens: int) -> bool:
        """Whether a pass of this many tokens reads the copies."""
        return self._is_used and tokens <= MOST_TOKENS

    def weight_of(self, layer: Layer, tokens: int) -> Tensor | Int8Weight:
        if self.serves(tokens):
            return self._copies[layer]
        return layer.weight

    @contextlib.contextmanager
    def left_aside(self) -> Iterator[None]:
        """Inside this block, all passes read the model's own weights."""
        self._switch()
        try:
            yield
        finally:
            self._switch()

    def _project_head(self, head: Layer, hidden: Tensor) -> Tensor:
        return project_in_parts(hidden.contiguous(), self._copies[head], most_parts=1)[0]

    def _compile_head(self, head: Layer) -> None:
        """The head's product is in no CUDA graph, so its three sizes would otherwise compile in the first long tail."""
        with compiling_only():
            for tokens in (MOST_TOKENS // 4, MOST_TOKENS // 2, MOST_TOKENS):
                self._project_head(head, head.weight.new_empty(tokens, head.weight.shape[1]))

    def _switch(self) -> None:
        self._is_used = not self._is_used
        present = {size: self._graphs[size] for size in self._other_graphs}
        self._graphs.update(self._other_graphs)
        self._other_graphs = present
