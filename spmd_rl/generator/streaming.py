"""Copies the trainer's weights into an engine that is split differently, through vLLM's own loaders."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.reload import layerwise

from spmd_rl.errors import RunError
from spmd_rl.model.architecture import Architecture
from spmd_rl.model.read import Tensors


class StreamedWeights:
    """`source` gives the whole weights under Hugging Face's names, a module's all in a row.

    vLLM collects a module's tensors, arranges them as its kernel wants them, and copies the result to where the
    CUDA graphs read. So the extra memory is a few times one module's weights, whatever the size of the model.
    """

    def __init__(self, model: Architecture, source: Callable[[], Tensors]) -> None:
        self._source = lambda: model.to_vllm(source())

    def building(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    @torch.no_grad()
    def attach(self, model: torch.nn.Module) -> None:
        """The engine warms up on zeros."""
        for parameter in model.parameters():
            parameter.zero_()

    @torch.no_grad()
    def refresh(self, model: Any, model_config: Any) -> None:
        """Collective over all ranks."""
        names = [name for name, _ in model.named_parameters()]
        layerwise.initialize_layerwise_reload(model)
        model.load_weights(self._source())
        if unwritten := [name for name in names if _is_incomplete(model.get_submodule(name.rpartition(".")[0]))]:
            raise RunError(
                f"the trainer's weights left {len(unwritten)} of vLLM's unwritten, wholly or in part: "
                f"{', '.join(unwritten[:5])}"
            )
        layerwise.finalize_layerwise_reload(model, model_config)

    def shared_fraction(self, model: torch.nn.Module) -> float:
        return 0.0


def _is_incomplete(module: torch.nn.Module) -> bool:
    """vLLM counts the values that a module was given. An embedding never gets those of its padding."""
    progress = layerwise.get_layerwise_info(module)
    if isinstance(module, VocabParallelEmbedding) and progress.loaded_weights:
        return False
    return progress.can_load()
