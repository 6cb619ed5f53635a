"""Which fast paths a run has, and why it lacks the others.

The choice is made here alone, before any model is loaded. The trainer and the generator install what it promises, and
raise if they cannot. What every model gets on a GPU in the trainer, such as the head's softmax, is not listed.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from spmd_rl.model.delta_net import DeltaNet
from spmd_rl.model.latent_attention import LatentAttention
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.layout import EngineLayout

_NO_GPU = "there is no GPU"  # and a CPU can only interpret Triton's kernels
_LATENT = "attention is latent"


class FastPath(enum.Enum):
    """Each value is the name that a run prints."""

    # The trainer's, in `trainer/megatron/`
    TRAINER_ATTENTION = "packed attention"  # reads a shared prompt where it lies
    TRAINER_HEADS = "trainer's fused heads"  # one kernel splits, normalizes and rotates the heads
    TRAINER_NORMS = "fused norms"  # a norm's backward pass also adds the residual stream's gradient
    TRAINER_ACTIVATION = "fused activation"  # SwiGLU or GeGLU, in MLPs and shared experts

    # The generator's, in `generator/`
    DECODE_GRAPHS = "decode graphs"  # a CUDA graph for each decode step
    STRIDES = "strides"  # several decode steps for one pass through vLLM's scheduler
    PROMPT_GRAPHS = "prompt graphs"  # CUDA graphs for the short passes that have prompts in them
    PAGED_ATTENTION = "paged attention"  # reads a shared prefix once, from a cache of any type
    GENERATOR_HEADS = "generator's fused heads"  # the trainer's kernel, which here also writes the KV cache
    GENERATOR_NORMS = "generator's fused norms"  # only for weights with an offset; vLLM fuses the others itself
    DELTA_STEP = "delta step"  # one kernel for a delta net's decode step, which seldom writes the state
    DECODE_PASS = "decode pass"  # the complete decode step in our kernels
    ONE_PASS_SAMPLER = "one-pass sampler"  # draws a token and finds its logprob together


@dataclass(frozen=True)
class FastPaths:
    """The fast paths of one model. Those of a side that the run lacks, or of no use to it, are in neither field."""

    active: frozenset[FastPath]
    obstacles: Mapping[FastPath, str]  # for each path that is off, why

    def __contains__(self, path: FastPath) -> bool:
        return path in self.active

    def describe(self) -> str:
        """Return a line with the active paths, and if any is off, a second with the reasons."""
        if set(self.obstacles.values()) == {_NO_GPU}:
            return f"fast      no fast paths, because {_NO_GPU}"
        active = ", ".join(path.value for path in FastPath if path in self.active)
        lines = [f"fast      {active or 'no fast paths'}"]

        names_by_reason: dict[str, list[str]] = {}
        for path, reason in self.obstacles.items():
            names_by_reason.setdefault(reason, []).append(path.value)
        if names_by_reason:
            groups = [f"{', '.join(names)} ({reason})" for reason, names in names_by_reason.items()]
            lines.append(f"without   {'; '.join(groups)}")
        return "\n".join(lines)


def choose_fast_paths(
    model: Pretrained,
    device_type: str,
    engine: EngineLayout | None = None,
    cuda_graphs: bool = True,
    reads_pictures: bool = False,
    has_trainer: bool = True,
) -> FastPaths:
    """Choose the trainer's fast paths, and with the layout of an `engine`, the generator's."""
    candidates: dict[FastPath, str | None] = {}
    if has_trainer:
        candidates |= _trainer_obstacles(model)
    if engine is not None:
        candidates |= _generator_obstacles(model, engine, cuda_graphs, reads_pictures)
        if model.norm_offset:
            candidates[FastPath.GENERATOR_NORMS] = None
        if isinstance(model.mixer, DeltaNet):
            candidates[FastPath.DELTA_STEP] = _delta_step_obstacle(model.mixer)
    if device_type != "cuda":
        candidates = dict.fromkeys(candidates, _NO_GPU)
    obstacles = {path: reason for path, reason in candidates.items() if reason is not None}
    return FastPaths(frozenset(candidates.keys() - obstacles.keys()), obstacles)


# Each function below says what stands in the way of a path on a GPU, or gives None if nothing does.


def _trainer_obstacles(model: Pretrained) -> dict[FastPath, str | None]:
    return {
        FastPath.TRAINER_ATTENTION: _fp32_obstacle(model),
        FastPath.TRAINER_HEADS: _heads_kernel_obstacle(model),
        FastPath.TRAINER_NORMS: None,
        FastPath.TRAINER_ACTIVATION: _activation_obstacle(model),
    }


def _generator_obstacles(
    model: Pretrained, engine: EngineLayout, cuda_graphs: bool, reads_pictures: bool
) -> dict[FastPath, str | None]:
    graphs_obstacle = None if cuda_graphs else "--rollout.no-cuda-graphs"
    return {
        FastPath.DECODE_GRAPHS: graphs_obstacle,
        FastPath.STRIDES: graphs_obstacle,
        FastPath.PROMPT_GRAPHS: graphs_obstacle or _prompt_graphs_obstacle(model, engine, reads_pictures),
        FastPath.PAGED_ATTENTION: _paged_attention_obstacle(model),
        FastPath.GENERATOR_HEADS: _generator_heads_obstacle(model),
        FastPath.DECODE_PASS: _decode_pass_obstacle(model, engine),
        FastPath.ONE_PASS_SAMPLER: None,
    }


def _fp32_obstacle(model: Pretrained) -> str | None:
    if model.dtype == torch.float32:
        return "the model is in fp32"
    return None


def _heads_kernel_obstacle(model: Pretrained) -> str | None:
    if isinstance(model.attention, LatentAttention):
        return _LATENT
    if model.attention.has_gate:
        return "attention has a gate"
    if model.attention.has_value_norm:
        return "the values have a norm"
    if model.attention.has_partial_rope:
        return "RoPE rotates only a part of each head"
    return None


def _activation_obstacle(model: Pretrained) -> str | None:
    if model.activation not in ("swiglu", "geglu"):
        return f"the activation is {model.activation}"
    if not model.mlp_width and not model.shared_width:
        return "the model has only routed experts"
    return None


def _prompt_graphs_obstacle(model: Pretrained, engine: EngineLayout, reads_pictures: bool) -> str | None:
    if model.mixer is not None:
        return "a recurrent layer plans its prompts on the host"
    if engine.engines_in_step > 1:
        return "engines that share experts would all be padded to the longest pass"
    if reads_pictures:
        return "a prompt's pictures come from the host"
    return _paged_attention_obstacle(model)


def _paged_attention_obstacle(model: Pretrained) -> str | None:
    if isinstance(model.attention, LatentAttention):
        return _LATENT
    for size in model.head_sizes:
        if size % 8 or (size > 256 and size != 512):
            return f"the heads have the size {size}"
    return _fp32_obstacle(model)


def _generator_heads_obstacle(model: Pretrained) -> str | None:
    if not model.attention.ropes:
        return "attention has no RoPE"
    if model.attention.has_sinks:
        return "attention has sinks"
    return _heads_kernel_obstacle(model)


def _delta_step_obstacle(mixer: DeltaNet) -> str | None:
    if not mixer.fits_decode_kernel:
        return f"the delta net's heads have the sizes {mixer.key_dim} and {mixer.head_dim}"
    return None


def _decode_pass_obstacle(model: Pretrained, engine: EngineLayout) -> str | None:
    if isinstance(model.mixer, DeltaNet) and model.attention.has_gate:
        if model.experts and engine.tp > 1:  # vLLM's layers may then split the tokens among the ranks
            return "the model has delta nets and experts, under tensor parallelism"
        return _delta_step_obstacle(model.mixer) or _fp32_obstacle(model)
    return _generator_heads_obstacle(model) or _plain_layers_obstacle(model)


def _plain_layers_obstacle(model: Pretrained) -> str | None:
    if not set(model.layers) <= {("attention", "mlp"), ("attention", "moe")}:
        return "not every layer has attention and an MLP or experts"
    if model.activation != "swiglu":
        return f"the activation is {model.activation}"
    return _fp32_obstacle(model)
