"""Refuses what a run cannot do with its vision tower."""

from spmd_rl.config import AlgorithmConfig
from spmd_rl.errors import UsageError
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.fast_paths import FastPath, choose_fast_paths
from spmd_rl.plan.hardware import device_type
from spmd_rl.plan.layout import EngineLayout, stage_layers


def check_generator_can_see(config: AlgorithmConfig, policy: Pretrained, engine: EngineLayout) -> None:
    """This is for rows with pictures. On a GPU, only our own kernel attends in both directions."""
    if policy.vision is None or not policy.vision.attends_both_ways or device_type(config) != "cuda":
        return
    obstacle = choose_fast_paths(policy, "cuda", engine).obstacles.get(FastPath.PAGED_ATTENTION)
    if obstacle is not None:
        raise UsageError(
            f"{policy.flag}: on a GPU, the pictures of {config.model.name} need the generator's paged attention, "
            f"but {obstacle} (see --model.dtype)"
        )


def check_tower_options(config: AlgorithmConfig, policy: Pretrained, may_meet_pictures: bool) -> None:
    if not config.model.train_vision:
        return
    flag = "--model.train-vision"
    if policy.vision is None or not policy.sees_pictures:
        raise UsageError(f"{flag} needs a model with a vision tower and a processor, and {config.model.name} is none")
    if not config.trains_policy:
        raise UsageError(f"{flag} needs a program that trains")
    if not may_meet_pictures:
        raise UsageError(f"{flag} needs pictures, and no row has any")
    if policy.adapter is not None:
        raise UsageError(
            f"{flag} cannot go with an adapter (--lora.rank, --lora.adapter), which holds no weights of the tower"
        )
    deep_layers = policy.vision.deep_layers
    if stage_layers(policy, config.parallel)[0] < min(deep_layers, len(policy.layers)):
        raise UsageError(
            f"{flag} needs the first {deep_layers} layers, to which the tower adds, on the first pipeline stage; "
            "see --parallel.stage-layers"
        )
