"""Attention with sinks, every other layer of it in a window, and experts with biases, which come in MXFP4."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from spmd_rl.model.names import Names, Paths, module
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.read import StoredWeights, Tensors

_STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(_bias|_blocks|_scales|)")
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate_up_proj|down_proj)\.(weight|bias)")
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_PARTS = {
    "self_attention.sinks": Names("rows", "sinks", ("sinks",)),
    "self_attention.linear_proj.bias": module("none", "o_proj", leaf="bias"),
    "mlp.router.weight": module("none", "router"),
    "mlp.router.bias": module("none", "router", leaf="bias"),
    # A unit's gate and its other half are neighbouring rows.
    "mlp.experts.linear_fc1.weight": Names(
        "rows", "experts.routed_experts.w13_weight", ("experts.{}.gate_up_proj.weight",)
    ),
    "mlp.experts.linear_fc1.bias": Names("rows", "experts.routed_experts.w13_bias", ("experts.{}.gate_up_proj.bias",)),
    "mlp.experts.linear_fc2.bias": Names("none", "experts.routed_experts.w2_bias", ("experts.{}.down_proj.bias",)),
}


class GptOss(Pretrained):
    model_type, architecture, vllm_class = "gpt_oss", "GptOssForCausalLM", "gpt_oss:GptOssForCausalLM"
    activation, unpacks = "clamped_swiglu", "mxfp4"
    has_qkv_bias = has_further_biases = has_windows = has_sinks = True
    has_packed_form, beyond_peft = False, ("experts",)
    served_paths = Paths(embedding="embedding", attention="attn")

    @cached_property
    def parts(self) -> dict[str, Names]:
        return super().parts | _PARTS

    @property
    def experts(self) -> int:
        return self.config.num_local_experts

    @property
    def expert_width(self) -> int:
        return self.config.intermediate_size

    def unsupported(self) -> Iterator[str]:
        """vLLM reads none of these."""
        yield from super().unsupported()
        usual = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0, "rms_norm_eps": 1e-5}
        yield from self.differences(usual | {"attention_bias": True, "tie_word_embeddings": False})
        if any(bool(self.window(at)) != (at % 2 == 0) for at in range(len(self.layers))):
            yield "layer_types that do not alternate, a window first"
        if (kind := self.ropes[None]["rope_type"]) != "yarn":
            yield f"RoPE of type {kind!r}"

    def from_files(self, stored: StoredWeights) -> StoredWeights:
        """A layer's experts are in one tensor there, each matrix transposed or in MXFP4."""
        whole, readers = functools.lru_cache(2)(stored.__getitem__), dict[str, Callable[[], Tensor]]()

        def read(name: str, expert: int) -> Tensor:
            if name.endswith("_blocks"):
                return _from_mxfp4(whole(name)[expert], whole(name.replace("_blocks", "_scales"))[expert])
            return whole(name)[expert].t().contiguous()

        for found in (found for name in stored if (found := _STACK.fullmatch(name)) and found[3] != "_scales"):
            for expert in range(self.experts):
                own = f"{found[1]}.{expert}.{found[2]}.{'bias' if found[3] == '_bias' else 'weight'}"
                readers[own] = functools.partial(read, found[0], expert)
        return stored.chosen(lambda name: not _STACK.fullmatch(name)) | StoredWeights(readers)

    def to_files(self, tensors: Tensors) -> Tensors:
        waiting: dict[str, dict[int, Tensor]] = defaultdict(dict)
        for name, tensor in self.to_vllm(tensors):
            if not (found := _EXPERT.fullmatch(name)):
                yield name, tensor
                continue
            own = waiting[stack := f"{found[1]}.{found[3]}{'_bias' * (found[4] == 'bias')}"]
            own[int(found[2])] = tensor.cpu()
            if len(own) == self.experts:
                yield stack, torch.stack([own.pop(expert) for expert in range(self.experts)])

    def to_vllm(self, tensors: Tensors) -> Tensors:
        return ((name, tensor.t() if _EXPERT.fullmatch(name) else tensor) for name, tensor in tensors)


def _from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """A byte has two values, the first in its low half. A block's 32 share a power of 2. bf16 holds each exactly."""
    codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).int()
    return torch.ldexp(torch.cat([_FP4, -_FP4])[codes], scales.int()[..., None] - 127).flatten(1)
