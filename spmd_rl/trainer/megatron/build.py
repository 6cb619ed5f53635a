"""Builds a Megatron model from a Hugging Face checkpoint: the policy and frozen models alike."""

import functools
from collections.abc import Callable

import torch
from megatron.bridge.models.gpt.model_config import BridgeGPTModelConfig
from megatron.bridge.models.transformer_config import TransformerConfig
from megatron.core import tensor_parallel
from megatron.core.activations import squared_relu
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from spmd_rl.config import ParallelConfig, TrainConfig
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.fast_paths import FastPath, FastPaths, choose_fast_paths
from spmd_rl.plan.layout import expert_tp, has_sequence_parallelism, stage_layers
from spmd_rl.system.distributed import Mesh
from spmd_rl.trainer.megatron.across_layers import PerLayerEmbedding
from spmd_rl.trainer.megatron.convert import Chunk, Converter
from spmd_rl.trainer.megatron.groups import connect
from spmd_rl.trainer.megatron.layers import block_spec
from spmd_rl.trainer.megatron.lora import Adapters
from spmd_rl.trainer.megatron.pictures import TrainedTower

_SEEDS_PER_STAGE = 100_000  # Megatron adds small offsets of its own
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": torch.nn.functional.silu,
    "geglu": functools.partial(torch.nn.functional.gelu, approximate="tanh"),
    "clamped_swiglu": torch.nn.functional.silu,  # only our experts have it
    "relu2": squared_relu,
}


def _pipeline(model: Pretrained, parallel: ParallelConfig) -> list[list[str]]:
    """Return what each pipeline stage holds, in Megatron's words."""
    stages = [["decoder"] * count for count in stage_layers(model, parallel)]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    return stages


def recomputing(is_on: bool) -> dict[str, object]:
    """Return Megatron's settings for recomputing activations, or for not doing so. It reads them anew in each pass."""
    settings: dict[str, object] = {
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
    }
    return settings if is_on else dict.fromkeys(settings)


def _settings(
    model: Pretrained, fast_paths: FastPaths, config: TrainConfig, mesh: Mesh, trainable: bool
) -> dict[str, object]:
    """Translate our options into Megatron's."""
    parallel = mesh.parallel
    recompute = trainable and bool(config.recompute)
    balancing = model.options.router_aux_coef if trainable else 0.0
    return {
        "tensor_model_parallel_size": parallel.tp,
        "sequence_parallel": has_sequence_parallelism(model, parallel),
        "context_parallel_size": parallel.cp,
        "pipeline_model_parallel_size": parallel.pp,
        "virtual_pipeline_model_parallel_size": parallel.vpp if parallel.vpp > 1 else None,
        "pipeline_model_parallel_layout": _pipeline(model, parallel) if parallel.pp > 1 else None,
        "variable_seq_lengths": True,
        "overlap_p2p_comm": parallel.vpp > 1,
        "batch_p2p_comm": parallel.vpp == 1,
        "expert_model_parallel_size": parallel.ep if model.experts else 1,  # a teacher may have experts, or lack them
        "expert_tensor_parallel_size": expert_tp(parallel) if model.experts else parallel.tp,
        "moe_token_dispatcher_type": "alltoall",  # the other needs equally many tokens on all ranks
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "aux_loss" if balancing else "none",
        "moe_aux_loss_coeff": balancing,
        "moe_router_bias_update_rate": 0.0,
        "perform_initialization": model.options.random_init,
        "use_cpu_initialization": mesh.device.type == "cpu",
        "bf16": model.dtype == torch.bfloat16,
        "fp16": model.dtype == torch.float16,
        "params_dtype": model.dtype,
        "pipeline_dtype": model.dtype,
        "autocast_dtype": model.dtype,
        **recomputing(recompute),
        "calculate_per_token_loss": True,  # Megatron then scales nothing: the losses bring their own denominators
        "attention_dropout": 0.0,  # the generator has none
        "hidden_dropout": 0.0,
        "transformer_impl": "local",
        "activation_func": _activation(model, fast_paths),
        "bias_activation_fusion": False,
        "use_te_activation_func": FastPath.TRAINER_ACTIVATION in fast_paths,  # that is, the one in our layer spec
        "gradient_accumulation_fusion": trainable,
    }


def _activation(model: Pretrained, fast_paths: FastPaths) -> Callable[[Tensor], Tensor]:
    if model.activation == "geglu" and FastPath.TRAINER_ACTIVATION in fast_paths:
        # With a kernel, Megatron refuses a partial function. This one only tells `FusedActivation` to use GELU's tanh.
        return torch.nn.functional.gelu
    return _ACTIVATIONS[model.activation]


def _shape(model: Pretrained) -> dict[str, object]:
    """Every family is a GPT model, some with layers that lack one half, so that there is one forward path."""
    config = model.config
    attention = model.attention
    shape = {
        "num_layers": len(model.layers),
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": model.mlp_width or model.expert_width,
        "num_attention_heads": attention.heads,
        "num_query_groups": attention.groups,
        "kv_channels": attention.head_dim,
        "normalization": "RMSNorm",
        "layernorm_epsilon": model.norm_eps,
        "qk_layernorm": attention.has_qk_norm,
        "add_bias_linear": False,
        "add_qkv_bias": attention.has_qkv_bias,
        "gated_linear_unit": model.is_gated,
        "attention_output_gate": attention.has_gate,
        "layernorm_zero_centered_gamma": bool(model.norm_offset),
        "init_method_std": config.initializer_range,
    }
    if model.experts:
        shape["num_moe_experts"] = model.experts
        shape["moe_router_topk"] = model.experts_per_token
        shape["moe_ffn_hidden_size"] = model.expert_width
        shape["moe_shared_expert_intermediate_size"] = model.shared_width or None
    return shape | model.megatron_settings


def _detach_padding(
    padding_id: int, embedding: LanguageModelEmbedding, _: object, keywords: dict[str, Tensor], output: Tensor
) -> Tensor:
    """As in Hugging Face's models, looking up the pad token gives its row no gradient.

    That row is often all zeros, and the first norm would multiply its gradient by 1 / sqrt(eps).
    """
    ids = keywords["input_ids"][0]
    if len(output) < len(ids):  # sequence parallelism
        ids = ids.split(len(output))[embedding.tp_group.rank()]
    return torch.where((ids == padding_id)[:, None, None], output.detach(), output)


def _scale_output(scale: float, _embedding: LanguageModelEmbedding, _inputs: object, output: Tensor) -> Tensor:
    return output * scale


def _adjust_modules(model: Pretrained, chunk: Chunk) -> None:
    """Set what Megatron's configuration has no field for."""
    for module in chunk.modules():
        if hasattr(module, "expert_bias"):  # a router
            module.frozen_expert_bias = True
        if not isinstance(module, LanguageModelEmbedding):
            continue
        # Megatron sets this on a tied embedding, which then builds a dense gradient. Only Megatron's head needs that.
        module.word_embeddings.weight.zero_out_wgrad = False
        if model.padding_id is not None:
            module.register_forward_hook(functools.partial(_detach_padding, model.padding_id), with_kwargs=True)
        if model.embedding_scale != 1:
            rounded_scale = torch.tensor(model.embedding_scale).to(model.dtype).item()  # as in the other libraries
            module.register_forward_hook(functools.partial(_scale_output, rounded_scale))


def _prepare_for_ddp(
    model: Pretrained, adapters: Adapters | None, trainable: bool, chunks: list[GPTModel]
) -> list[GPTModel]:
    """Settle which parameters there are and which of them train, before DDP gives them their buffers."""
    for chunk in chunks:
        if model.per_layer_width:
            PerLayerEmbedding(chunk.config, model, chunk.embedding.word_embeddings.weight.device).attach(chunk)
        chunk.requires_grad_(trainable and adapters is None)
        if model.has_score and chunk.post_process:  # a head of one row, which every rank holds, and which starts at 0
            device = chunk.decoder.final_layernorm.weight.device
            chunk.output_layer = torch.nn.Linear(model.config.hidden_size, 1, False, device, model.dtype)
            torch.nn.init.zeros_(chunk.output_layer.weight)
            chunk.output_layer.requires_grad_(trainable)  # also beside an adapter
    if adapters is not None:
        adapters.attach(chunks, trainable)
    return chunks


def _ddp_config(model: Pretrained, mesh: Mesh) -> DistributedDataParallelConfig:
    parallel = mesh.parallel
    ranks_for_one_copy = parallel.tp
    if model.experts:
        ranks_for_one_copy = min(parallel.tp, parallel.ep * expert_tp(parallel))
    has_replicas = mesh.size // parallel.pp > ranks_for_one_copy  # whether any parameter is on several ranks
    return DistributedDataParallelConfig(
        use_distributed_optimizer=True,
        grad_reduce_in_fp32=True,
        overlap_grad_reduce=has_replicas,
        overlap_param_gather=has_replicas,
    )


def build_model(
    model: Pretrained,
    config: TrainConfig,
    mesh: Mesh,
    seed: int,
    trainable: bool,
    blank: bool = False,
    tower: TrainedTower | None = None,
) -> tuple[list[Chunk], Converter, Adapters | None]:
    """Collective. Build this rank's model chunks, in Megatron's DDP if trainable. The seed decides random weights.

    A `blank` model has zeros for weights, for a checkpoint of our own to fill.
    """
    connect(mesh)
    adapters = None
    if model.adapter is not None and (trainable or model.adapter.stored):  # a new one changes nothing until it trains
        adapters = Adapters(model, model.adapter, seed)
    stage_seed = seed + _SEEDS_PER_STAGE * mesh.pp_rank
    torch.manual_seed(stage_seed)
    tensor_parallel.model_parallel_cuda_manual_seed(stage_seed)

    fast_paths = choose_fast_paths(model, mesh.device.type)
    model_config = BridgeGPTModelConfig(
        transformer=TransformerConfig(**_shape(model), **_settings(model, fast_paths, config, mesh, trainable)),
        transformer_layer_spec=functools.partial(block_spec, model, fast_paths),
        vocab_size=model.padded_vocab_size,
        share_embeddings_and_output_weights=model.is_tied,
        position_embedding_type="none",  # our attention applies RoPE
    )
    model_config.pre_wrap_hooks.append(functools.partial(_prepare_for_ddp, model, adapters, trainable))
    if tower is not None:
        model_config.pre_wrap_hooks.append(tower.attach)
    model_config.finalize()
    builder = model_config.get_builder_cls()(model_config)
    chunks = builder.build_distributed_models(
        ProcessGroupCollection.use_mpu_process_groups(),
        _ddp_config(model, mesh),
        wrap_with_ddp=trainable,
        data_parallel_random_init=False,
        device=mesh.device,
    )
    for chunk in chunks:
        _adjust_modules(model, chunk)

    converter = Converter(model, chunks, mesh)
    if blank:
        for shard in converter.shards:
            shard.of(shard.parameter.data).zero_()
    elif not model.options.random_init:
        converter.load(mesh)
    return chunks, converter, adapters
