"""Finds and checks the models that a configuration declares. It reads their small files, and loads no weights."""

from dataclasses import dataclass, replace

import torch

from spmd_rl.compat import versions
from spmd_rl.config import AlgorithmConfig, LoraConfig, ModelConfig, ModelSpec
from spmd_rl.config.models import POLICY, REFERENCE, REWARD
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.errors import UsageError
from spmd_rl.inputs.fp8_products import check_fp8_products
from spmd_rl.model.families import find_model
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.targets import choose_adapter
from spmd_rl.model.tower import check_tower_weights
from spmd_rl.model.write import was_trained_in_fp16
from spmd_rl.plan.footprint import ExtraModel
from spmd_rl.plan.hardware import check_driver, device_type, model_options, rank_count
from spmd_rl.plan.layout import check_layout, layout_of_extra_model


@dataclass(frozen=True)
class CheckedModels:
    policy: Pretrained
    tokenizer: Tokenizer  # the policy's
    extras: tuple[ExtraModel, ...]

    @property
    def resident_extras(self) -> tuple[ExtraModel, ...]:
        """Those that take memory beside the policy. Under LoRA the reference is the policy's base, and takes none."""
        extras = [extra for extra in self.extras if not extra.temporary]
        if self.policy.adapter is not None:
            extras = [extra for extra in extras if extra.role != REFERENCE]
        return tuple(extras)

    @property
    def with_shortest_context(self) -> Pretrained:
        """The model that limits the length of a sequence. A reward model reads text, and has a limit of its own."""
        readers = [extra.model for extra in self.extras if extra.role != REWARD]
        return min([self.policy, *readers], key=lambda model: model.context_length)


def check_models(config: AlgorithmConfig) -> CheckedModels:
    """Find every declared model, or raise `UsageError`."""
    versions.require(*versions.PATCHED)
    if not config.dry_run:
        check_driver()
    specs = config.declare_models()
    _check_declaration(specs)
    policy = _find_policy(config)
    specs = [spec for spec in specs if spec.role != POLICY]
    extras = [_find_extra_model(spec, config, policy) for spec in specs]

    others = [extra.model for extra in extras if extra.model is not policy]
    if torch.cuda.is_available():
        for model in (policy, *others):
            versions.require(*model.gpu_packages)
    check_layout(policy, config.parallel, rank_count(config), *others)
    readers = tuple(extra.model for spec, extra in zip(specs, extras, strict=True) if spec.name and spec.role != REWARD)
    tokenizer = Tokenizer(policy, config.data.thinking, config.data.max_pixels, readers)
    for spec, extra in zip(specs, extras, strict=True):
        if spec.name and spec.role != REWARD:
            _check_same_tokens(tokenizer, extra.model, spec.trains)
    return CheckedModels(policy, tokenizer, tuple(extras))


def fetch_weights(config: AlgorithmConfig, models: CheckedModels, has_pictures: bool = False) -> None:
    """Download the weights and check their files. This is the last of the checks, since it may take long.

    A dry run downloads none, and checks those that are there.
    """
    others = [extra.model for extra in models.extras if extra.model is not models.policy]
    for model in (models.policy, *others):
        if config.dry_run and not model.has_weights_on_disk:
            continue
        model.check_weights()
        if has_pictures and not model.options.random_init:
            check_tower_weights(model)


def _check_declaration(specs: list[ModelSpec]) -> None:
    roles = [spec.role for spec in specs]
    for spec in specs:
        if roles.count(spec.role) > 1:
            raise UsageError(f"`declare_models` lists the role {spec.role!r} twice")
        if not spec.role.isidentifier() or spec.role == "model":  # it names flags, and a folder in a checkpoint
            raise UsageError(f"`declare_models` lists the role {spec.role!r}, which must be a word, and not `model`")
        if spec.role in (POLICY, REFERENCE) and spec.name:
            raise UsageError(f"`declare_models` gives the {spec.role} a name, which only --model.name can")
        if not spec.name and (spec.random_init or spec.tokenizer):
            raise UsageError(
                f"the {spec.role} has random weights or a tokenizer of its own, but no name (--{spec.role}.name)"
            )
        if spec.trains and (spec.temporary or spec.role in (REFERENCE, REWARD)):
            raise UsageError(f"`declare_models` gives the {spec.role} an optimizer, but it must be frozen")
        if spec.lora_rank and (spec.role == POLICY or not spec.trains):
            raise UsageError(
                f"`declare_models` gives the {spec.role} a `lora_rank`, which is for a further model that trains"
            )


def _find_policy(config: AlgorithmConfig) -> Pretrained:
    if config.model.router_replay and config.generator_options is None:
        raise UsageError("--model.router-replay needs a generator's choices, and this program samples nothing")
    policy = find_model(model_options(config), lora=config.lora, is_scorer=config.trains_score_head)
    if config.model.dtype == "auto":
        policy = _spare_rounding_to_bf16(policy)
    if policy.adapter and config.quant.format:
        raise UsageError(
            "--quant.format cannot go with an adapter (--lora.rank, --lora.adapter): the sum of rounded weights and "
            "an adapter is no quantized model. Train the adapter first, and then its merged hf/ with --quant.format"
        )
    check_fp8_products(config, policy)
    return policy


def _find_extra_model(spec: ModelSpec, config: AlgorithmConfig, policy: Pretrained) -> ExtraModel:
    if spec.role == REFERENCE:
        model = policy
    elif spec.name:
        model = _find_named_model(spec, spec.name, policy)
    else:
        model = _copy_starting_model(spec, config, policy)
    if spec.lora_rank:
        model = replace(model, adapter=choose_adapter(model, LoraConfig(rank=spec.lora_rank), None))
    offload = spec.offload
    if offload is None and spec.offload_on_gpu:
        offload = device_type(config) == "cuda"
    parallel = layout_of_extra_model(spec.role, config.parallel)
    return ExtraModel(spec.role, model, parallel, offload, spec.offload_flag, spec.trains, spec.temporary)


def _find_named_model(spec: ModelSpec, name: str, policy: Pretrained) -> Pretrained:
    options = ModelConfig(
        name=name,
        tokenizer=spec.tokenizer,
        random_init=spec.random_init,
        dtype=policy.options.dtype,
        trust_remote_code=policy.options.trust_remote_code,
    )
    model = find_model(options, spec.role)
    if spec.trains:
        return model.with_adapter_merged()
    return _spare_rounding_to_bf16(model)


def _spare_rounding_to_bf16(model: Pretrained) -> Pretrained:
    """A model that a run or an export has written in fp16 stays in fp16, if its family can compute in that."""
    if model.dtype != torch.bfloat16 or not was_trained_in_fp16(model):
        return model
    in_fp16 = replace(model, options=replace(model.options, dtype="fp16"))
    if model.overflows_fp16 or any(in_fp16.unsupported()):
        return model
    return in_fp16


def _copy_starting_model(spec: ModelSpec, config: AlgorithmConfig, policy: Pretrained) -> Pretrained:
    """The copy has plain weights, which include any adapter that the policy starts from."""
    options = replace(config.model, dtype=policy.options.dtype, router_aux_coef=0.0, router_replay=False)
    model = find_model(options, lora=config.lora).with_adapter_merged()
    if spec.trains:
        return replace(model, role=spec.role)
    return model  # it stays what --model.name names, in messages and in the run's identity


def _check_same_tokens(policy: Tokenizer, other: Pretrained, trains: bool) -> None:
    """The other model reads the policy's ids. It may know more ids, which its distribution then leaves out."""
    other_size = other.config.vocab_size
    other_tokens = {index: token for index, token in Tokenizer(other).vocabulary().items() if index < other_size}
    for index, token in sorted(policy.vocabulary().items()):
        if index < policy.vocab_size and other_tokens.get(index) != token:
            meaning = repr(other_tokens[index]) if index in other_tokens else "unknown"
            raise UsageError(
                f"{other.flag}: token {index} is {token!r} to the policy, but {meaning} to {other.options.name}; "
                f"the {other.role} must have the same tokens"
            )
    if (other.has_score or trains) and other_size < policy.vocab_size:
        raise UsageError(
            f"{other.flag}: {other.options.name} has {other_size} embeddings, and the policy {policy.vocab_size}"
        )
