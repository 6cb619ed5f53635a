"""Runs a model's vision tower, and keeps what it gives, so that one pass over a picture serves all who read it."""

import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from spmd_rl.batch import Picture
from spmd_rl.errors import RunError, UsageError
from spmd_rl.model.picture_tokens import Placement
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.system.forks import own_cores

if TYPE_CHECKING:
    from transformers import PreTrainedModel

BATCH_PATCHES = {"cuda": 16384, "cpu": 1024}  # in one pass through the tower, unless a single picture has more
_PREPARED_AHEAD = 16  # pictures, whose pixels wait on the host
_THREADS = 8

type Pixels = dict[str, Tensor]  # as the model's processor gives them


class Tower:
    """Turns pictures into rows [tokens, 1 + deep layers, hidden]: the embeddings, and then any deep features.

    Every rank has the complete tower, and nothing here is collective. Its weights are read when they are first needed.
    """

    def __init__(
        self, model: Pretrained, device: torch.device, prepare: Callable[[Picture], Pixels], kept_tokens: int
    ) -> None:
        """`prepare` is called in threads. The rows of the pictures that were used last are kept, to `kept_tokens`."""
        assert model.vision is not None
        self.vision = model.vision
        self.encoded = 0  # how many pictures have gone through the tower
        self._model = model
        self._device = device
        self._prepare = prepare
        self._capacity = kept_tokens
        self._room = kept_tokens
        self._kept: OrderedDict[Picture, Tensor] = OrderedDict()  # the least recently used comes first
        self._expected: OrderedDict[Picture, Future[Pixels] | None] = OrderedDict()  # the first few are being prepared
        self._threads = ThreadPoolExecutor(min(_THREADS, own_cores()), "pictures", _start_thread, (device,))
        self._has_prepared = False

    @functools.cached_property
    def module(self) -> "PreTrainedModel":
        """transformers' own modules. Random weights are the same on every rank, and in every role."""
        model = self._model
        module = self.vision.skeleton(model.dtype).to_empty(device=self._device)
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            torch.manual_seed(0)
            module.initialize_weights()  # and the buffers, which no file holds
        if not model.options.random_init:
            _load_weights(module, model)
        for part in module.modules():
            if isinstance(part, torch.nn.Conv3d):
                part.forward = functools.partial(_project_patches, part)  # type: ignore[method-assign]
        return module.eval().requires_grad_(False)

    def expect(self, pictures: Iterable[Picture]) -> None:
        """Announce pictures in the order of their use. They are decoded and resized ahead, and encoded together."""
        for picture in pictures:
            if picture in self._kept:
                self._kept.move_to_end(picture)
            else:
                self._expected.setdefault(picture, None)
        self._prepare_ahead()

    def rows(self, picture: Picture) -> Tensor:
        """Return a picture's rows, without a gradient."""
        if picture in self._kept:
            self._kept.move_to_end(picture)
            return self._kept[picture]
        self._put_first([picture])
        pictures = self._next_batch(self._expected)
        with torch.inference_mode(False), torch.no_grad():  # vLLM's mode would make tensors that cannot be trained on
            self.keep(pictures, self._encode(pictures))
        self.encoded += len(pictures)
        return self._kept[picture]

    @property
    def kept(self) -> list[Picture]:
        return list(self._kept)

    def lacking(self, pictures: Iterable[Picture]) -> list[Picture]:
        """Return those of the pictures whose rows are not kept, as many as there is room for beside the rest."""
        lacking = []
        room = self._capacity
        for picture in dict.fromkeys(pictures):
            room -= picture.tokens
            if picture in self._kept:
                self._kept.move_to_end(picture)
            elif room >= 0:
                lacking.append(picture)
        return lacking

    def keep(self, pictures: list[Picture], rows: Tensor) -> None:
        """Take the rows of new pictures, one picture after another, and drop as many older ones as that needs."""
        for picture, part in zip(pictures, rows.split([picture.tokens for picture in pictures]), strict=True):
            self._kept[picture] = part.clone()
            self._expected.pop(picture, None)
        self._room -= len(rows)
        while self._room < 0 and len(self._kept) > len(pictures):
            dropped, _ = self._kept.popitem(last=False)
            self._room += dropped.tokens

    def rows_at(self, placements: list[Placement]) -> Tensor:
        """Return the rows for all places of the placements, one placement after another."""
        shape = (0, 1 + self.vision.deep_layers, self._model.config.hidden_size)
        parts = [torch.empty(shape, dtype=self._model.dtype, device=self._device)]
        for placement in placements:
            indices = torch.from_numpy(placement.indices).to(self._device, non_blocking=True)
            parts.append(self.rows(placement.picture).index_select(0, indices))
        return torch.cat(parts)

    def start_training(self) -> None:
        """Give the weights gradients. A backward pass then holds only one layer's activations at a time."""
        from transformers.modeling_layers import GradientCheckpointingLayer  # noqa: PLC0415 - it is slow to import

        for part in self.module.requires_grad_(True).modules():
            if isinstance(part, GradientCheckpointingLayer):
                part.forward = functools.partial(checkpoint, part.forward, use_reentrant=False)

    def gradients(self, row_gradients: dict[Picture, Tensor]) -> list[Tensor]:
        """Run the pictures through the tower again, and return what their rows' gradients give each of its weights."""
        weights = list(self.module.parameters())
        sums = [torch.zeros_like(weight, dtype=torch.float32) for weight in weights]
        remaining = dict(row_gradients)
        self._put_first(list(remaining))
        while remaining:
            pictures = self._next_batch(remaining)
            with torch.enable_grad():
                rows = self._encode(pictures)
            gradient = torch.cat([remaining.pop(picture) for picture in pictures]).to(rows.dtype)
            torch._foreach_add_(sums, torch.autograd.grad(rows, weights, gradient, materialize_grads=True))
        return [total.to(weight.dtype) for total, weight in zip(sums, weights, strict=True)]

    def forget(self) -> None:
        """Drop all rows, since the weights have changed."""
        self._room = self._capacity
        self._kept.clear()

    def _put_first(self, pictures: list[Picture]) -> None:
        for picture in reversed(pictures):
            self._expected.setdefault(picture, None)
            self._expected.move_to_end(picture, last=False)

    def _next_batch(self, pictures: Iterable[Picture]) -> list[Picture]:
        """Return the first picture, and as many after it as fit. No timing decides that, so a run repeats exactly."""
        batch: list[Picture] = []
        patches = 0
        for picture in itertools.islice(pictures, _PREPARED_AHEAD):
            patches += picture.tokens * self.vision.patches_per_token
            if batch and patches > BATCH_PATCHES[self._device.type]:
                break
            batch.append(picture)
        return batch

    def _prepare_ahead(self) -> None:
        for picture in list(itertools.islice(self._expected, _PREPARED_AHEAD)):
            self._expected[picture] = self._expected[picture] or self._start_preparing(picture)

    def _start_preparing(self, picture: Picture) -> Future[Pixels]:
        future = self._threads.submit(self._pixels_of, picture)
        if not self._has_prepared:  # the first loads the processor, whose imports cannot run beside others
            wait([future])
            self._has_prepared = True
        return future

    def _pixels_of(self, picture: Picture) -> Pixels:
        pixels = self._prepare(picture)
        values = pixels["pixel_values"]
        is_pinned = self._device.type == "cuda"  # so that sending them does not wait for the device
        rounded = torch.empty(values.shape, dtype=self._model.dtype, device="cpu", pin_memory=is_pinned)
        return pixels | {"pixel_values": rounded.copy_(values)}

    def _encode(self, pictures: list[Picture]) -> Tensor:
        """Return the rows of these expected pictures, one picture after another."""
        self._prepare_ahead()
        futures = [self._expected.pop(picture) or self._start_preparing(picture) for picture in pictures]
        self._prepare_ahead()
        prepared = [future.result() for future in futures]
        inputs = {}
        for name in prepared[0]:
            sent = [pixels[name].to(self._device, non_blocking=True) for pixels in prepared]
            inputs[name] = torch.cat(sent, self.vision.batch_dim)
        if "image_grid_thw" in inputs:  # Qwen's layers each read the pictures' bounds, and so would wait for the device
            patches = [picture.tokens * self.vision.patches_per_token for picture in pictures]
            inputs["image_cu_seqlens"] = torch.tensor([0, *itertools.accumulate(patches)])

        output = self.module.get_image_features(**inputs, return_dict=True)
        features = [output.pooler_output]  # each has a part for every picture
        if self.vision.deep_layers:
            features += output.deepstack_features
        rows = torch.stack([torch.cat(list(parts)) for parts in features], 1)
        tokens = sum(picture.tokens for picture in pictures)
        if len(rows) != tokens:
            raise RunError(
                f"the vision tower of {self._model.options.name} gave {len(rows)} embeddings for {tokens} picture "
                "tokens; its processor's files do not fit its config.json"
            )
        return rows


def _start_thread(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)  # a new thread starts on the node's first GPU
        # Otherwise each would spread its work over all cores, and take the one that launches the GPU's kernels.
        torch.set_num_threads(min(torch.get_num_threads(), 2))


def _project_patches(convolution: torch.nn.Conv3d, patches: Tensor) -> Tensor:
    """The kernel is as large as a patch, so this is a matrix product, which a GPU does far faster."""
    return torch.nn.functional.linear(patches.flatten(1), convolution.weight.flatten(1), convolution.bias)


def check_tower_weights(model: Pretrained) -> None:
    """Raise `UsageError` unless the files have a weight for each of the tower's, and no others."""
    assert model.vision is not None
    stored = model.tower_weights()
    missing = model.vision.shapes.keys() - stored.keys()
    missing |= model.vision.stored_constants.keys() - model.untrained().keys()
    if missing:
        raise UsageError(
            f"{model.flag}: the weights of {model.options.name} lack {len(missing)} of its vision tower's, "
            f"such as {min(missing)}"
        )
    unused = {name for name in stored.keys() - model.vision.shapes.keys() if not name.endswith("position_ids")}
    if unused:
        raise UsageError(
            f"{model.flag}: the config.json of {model.options.name} has no place for {len(unused)} of its vision "
            f"tower's weights, such as {min(unused)}"
        )


@torch.no_grad()
def _load_weights(module: "PreTrainedModel", model: Pretrained) -> None:
    check_tower_weights(model)
    stored = model.tower_weights()
    for name, weight in module.named_parameters():
        values = stored[name]
        if values.shape != weight.shape:
            raise UsageError(
                f"{model.flag}: {name} has the shape {tuple(values.shape)} in the weights of {model.options.name}, "
                f"but {tuple(weight.shape)} by its config.json"
            )
        weight.copy_(values)
    assert model.vision is not None
    for stored_name, name in model.vision.stored_constants.items():
        module.get_buffer(name).copy_(model.untrained()[stored_name])
