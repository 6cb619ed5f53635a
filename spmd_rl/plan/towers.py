"""What the vision towers take on a rank. Each rank has every tower complete, whatever the layout."""

import math
from collections.abc import Hashable

from spmd_rl.config import RunConfig
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.tower import BATCH_PATCHES
from spmd_rl.plan.footprint import GIB, Workload

_FP32 = 4  # bytes
_MOST_KEPT_BYTES = 2 * GIB  # of one tower's embeddings
_LEAST_KEPT_BYTES = GIB // 16  # so a small set of pictures is encoded once for all epochs and validations
_MOST_PATCHES = 65536  # of one picture, by Qwen's processor


def tower_key(model: Pretrained, trains: bool) -> Hashable:
    """Models with equal keys share one tower, as a policy does with its reference and its critic while it is frozen."""
    return model.folder, model.options.random_init, model.dtype, trains


def kept_tokens(model: Pretrained, workload: Workload) -> int:
    """Return how many picture tokens' embeddings a tower keeps: a step's, for the generator and then the trainer."""
    tokens = 2 * workload.prompts * workload.picture_tokens  # on several ranks, those two have different shares
    if workload.picture_tokens >= workload.longest:  # in episodes, each sample may get pictures of its own
        tokens = workload.tokens
    token_bytes = _token_bytes(model)
    return min(max(tokens * token_bytes, _LEAST_KEPT_BYTES), _MOST_KEPT_BYTES) // token_bytes


def _token_bytes(model: Pretrained) -> int:
    assert model.vision is not None
    return (1 + model.vision.deep_layers) * model.config.hidden_size * model.dtype.itemsize


def count_parameters(model: Pretrained) -> int:
    assert model.vision is not None
    return sum(math.prod(shape) for shape in model.vision.shapes.values())


def count_multiplications(model: Pretrained, picture_tokens: float) -> float:
    """Return those of the tower's pass over one picture, as if each patch attended to all of its tile."""
    assert model.vision is not None
    tower = model.vision.config.vision_config
    patches = picture_tokens * model.vision.patches_per_token
    attended = min(patches, getattr(tower, "image_size", math.inf) ** 2 / tower.patch_size**2)  # one tile's
    return patches * (count_parameters(model) + 2 * tower.num_hidden_layers * tower.hidden_size * attended)


class TowerFootprint:
    """Estimated bytes. All are 0 in a run that cannot meet pictures."""

    def __init__(self, policy: Pretrained, workload: Workload, config: RunConfig, ranks: int, device: str) -> None:
        self.weights = 0
        self.embeddings = 0  # that the towers keep
        self.activations = 0  # of one pass through a tower
        self.grads = 0
        self.optimizer = 0
        if not workload.picture_tokens:
            return

        trains = policy.options.train_vision
        models = {tower_key(extra.model, False): extra.model for extra in workload.extra_models}
        models[tower_key(policy, trains)] = policy
        for model in models.values():
            if model.sees_pictures:
                self.weights += count_parameters(model) * model.dtype.itemsize
                self.embeddings += kept_tokens(model, workload) * _token_bytes(model)
                size = _activation_bytes(model, workload, device, trains and model is policy)
                self.activations = max(self.activations, size)
        if trains:
            parameters = count_parameters(policy)
            self.grads = parameters * _FP32
            replicas = ranks // (config.parallel.tp * config.parallel.pp)
            self.optimizer = parameters * _FP32 * 3 // replicas
            self.activations += parameters * (_FP32 + policy.dtype.itemsize)  # a micro-batch's sums, and one batch's


def _activation_bytes(model: Pretrained, workload: Workload, device: str, trains: bool) -> int:
    assert model.vision is not None
    tower = model.vision.config.vision_config
    patches = max(BATCH_PATCHES[device], min(workload.picture_tokens * model.vision.patches_per_token, _MOST_PATCHES))
    values = 16 * tower.hidden_size + 2 * tower.intermediate_size  # in one layer, whose RoPE is in fp32
    if trains:
        values = 2 * values + tower.num_hidden_layers * tower.hidden_size
    return patches * values * model.dtype.itemsize
