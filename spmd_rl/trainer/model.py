"""Builds a Megatron model from a Hugging Face checkpoint: the policy and frozen models alike."""

from typing import Any

import torch
from megatron.bridge import AutoBridge
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules

from spmd_rl.config import TrainConfig
from spmd_rl.distributed import TIMEOUT, Mesh
from spmd_rl.pretrained import Pretrained
from spmd_rl.trainer.attention import PackedSelfAttention
from spmd_rl.trainer.convert import load_weights


class RMSNorm(torch.nn.RMSNorm):
    """torch's fused norm, built the way Megatron builds norms, whichever kernel libraries are installed."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)


def _block_spec(config: Any) -> ModuleSpec:
    layer = get_gpt_layer_local_spec(qk_layernorm=config.qk_layernorm, normalization="RMSNorm")
    parts, attention = layer.submodules, layer.submodules.self_attention
    parts.input_layernorm = parts.pre_mlp_layernorm = RMSNorm
    attention.module, attention.submodules.core_attention = PackedSelfAttention, IdentityOp
    if config.qk_layernorm:
        attention.submodules.q_layernorm = attention.submodules.k_layernorm = RMSNorm
    return ModuleSpec(TransformerBlock, submodules=TransformerBlockSubmodules([layer] * config.num_layers, RMSNorm))


def _settings(model: Pretrained, config: TrainConfig, mesh: Mesh, trainable: bool) -> dict[str, Any]:
    """The one table from our options to Megatron's. Bridge fills in the rest from the checkpoint."""
    recompute = trainable and bool(config.recompute)
    return {
        "tensor_model_parallel_size": mesh.tp,
        "vocab_size": model.padded_vocab_size,
        "perform_initialization": model.options.random_init,
        "bf16": model.dtype == torch.bfloat16,
        "fp16": False,
        "params_dtype": model.dtype,
        "pipeline_dtype": model.dtype,
        "autocast_dtype": model.dtype,
        "recompute_granularity": "full" if recompute else None,
        "recompute_method": "uniform" if recompute else None,
        "recompute_num_layers": 1 if recompute else None,
        "calculate_per_token_loss": True,  # Megatron then scales nothing: the losses bring their own denominators
        "attention_dropout": 0.0,  # the generator has none
        "hidden_dropout": 0.0,
        "transformer_impl": "local",
        "transformer_layer_spec": _block_spec,
        "position_embedding_type": "none",  # our attention applies RoPE
        "apply_rope_fusion": False,
        "persist_layer_norm": False,
        "masked_softmax_fusion": False,
        "bias_dropout_fusion": False,
        "bias_activation_fusion": mesh.device.type == "cuda",
        "gradient_accumulation_fusion": trainable,
    }


def build_model(model: Pretrained, config: TrainConfig, mesh: Mesh, seed: int, trainable: bool) -> list[Any]:
    """Collective. This rank's model chunks, in Megatron's DDP if trainable. The seed decides random weights."""
    if not parallel_state.is_initialized():
        minutes = int(TIMEOUT.total_seconds() / 60)
        parallel_state.initialize_model_parallel(
            mesh.tp, distributed_timeout_minutes=minutes, create_gloo_process_groups=False
        )
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)

    provider = AutoBridge.from_hf_config(model.config).to_megatron_provider(load_weights=False)
    for name, value in _settings(model, config, mesh, trainable).items():
        getattr(provider, name)  # a misspelt setting would otherwise be ignored
        setattr(provider, name, value)
    provider.finalize()

    def before_wrapping(chunks: list[Any]) -> None:
        for chunk in chunks:
            chunk.to(mesh.device).requires_grad_(trainable)
        if not model.options.random_init:
            load_weights(model, chunks)

    ddp = DistributedDataParallelConfig(
        use_distributed_optimizer=True, grad_reduce_in_fp32=True, overlap_grad_reduce=mesh.dp > 1
    )
    return provider.provide_distributed_model(
        ddp_config=ddp,
        wrap_with_ddp=trainable,
        use_cpu_initialization=mesh.device.type == "cpu",
        pre_wrap_hook=before_wrapping,
    )
