"""Pictures for an engine that knows only text.

To vLLM all tokens of a picture are one id beyond the vocabulary, which keeps pictures apart in its prefix cache. A pass
that computes such tokens has a prompt in it, so it runs outside the graphs, and we hand the model its embeddings. The
decode steps stay those of text. All that they need of a picture is, with positions on three axes, a shift.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.v1.request import Request as VllmRequest

from spmd_rl.batch import FIRST_PICTURE_ID, Ints, Picture, Request, concatenate_ids
from spmd_rl.errors import RunError
from spmd_rl.generator.attention import Pass
from spmd_rl.generator.lean_decode import LeanScheduler
from spmd_rl.losses.base import send_to_device
from spmd_rl.model.picture_tokens import Placement, grid_offsets, picture_runs, place_pictures
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.tower import Tower
from spmd_rl.plan.layout import PREFILL_TOKENS

if TYPE_CHECKING:
    from vllm.model_executor.models.llama import LlamaForCausalLM
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


@dataclass(frozen=True, eq=False)
class PicturedPrompt:
    tokens: Ints
    served_ids: Ints  # as vLLM has them
    placements: list[Placement]
    runs: list[tuple[int, int]]  # of pictures' tokens
    shifts: Ints | None  # as `grid_offsets` gives them, if positions have three axes


class PictureFeed:
    """`attach` it to vLLM's model before any graph is captured, and let it `follow` the finished engine."""

    _scheduler: LeanScheduler

    def __init__(self, model: Pretrained, tower: Tower, device: torch.device) -> None:
        self._tower = tower
        self._vision = tower.vision
        self._device = device
        self._has_layer_inputs = model.per_layer_width > 0
        self._first_id = model.padded_vocab_size
        self._numbers: dict[Picture, int] = {}  # of the pictures that the prefix cache may know
        self._prompts: weakref.WeakKeyDictionary[VllmRequest, PicturedPrompt] = weakref.WeakKeyDictionary()
        self._last_prompt: PicturedPrompt | None = None  # which the next of its group's requests has too
        self._batch: InputBatch | None = None  # of the pass that was prepared last
        self._placements: list[Placement] = []  # within that pass
        # The graphs read this, so it stays in place.
        self._shifts = torch.zeros(PREFILL_TOKENS[device.type], dtype=torch.int64, device=device)

    def attach(self, vllm_model: torch.nn.Module) -> None:
        if self._vision.rope_axes:
            vllm_model.register_forward_pre_hook(self._shift_positions, with_kwargs=True)

    def follow(self, runner: GPUModelRunner, scheduler: LeanScheduler) -> None:
        self._scheduler = scheduler
        state = runner.model_state
        state.prepare_inputs = functools.partial(self._prepare_pass, state.prepare_inputs)
        vllm_model = runner.get_model()
        vllm_model.forward = functools.partial(self._forward, vllm_model.forward, vllm_model)
        if self._vision.attends_both_ways:  # vLLM's one hook for where a prompt is cut, which only recurrent models use
            scheduler.need_mamba_block_aligned_split = True
            scheduler._mamba_block_aligned_split = self._keep_pictures_whole

    def read_prompt(self, request: Request) -> PicturedPrompt:
        """Find a prompt's pictures, and have the tower get ready for them."""
        tokens = request.prompt
        if self._last_prompt is not None and np.array_equal(tokens, self._last_prompt.tokens):
            return self._last_prompt
        placements = place_pictures(tokens, request.pictures)
        if tokens[-1] >= FIRST_PICTURE_ID:  # vLLM may compute a prompt's last token in a decode step's graph
            raise ValueError("a prompt cannot end with a picture's token")
        served_ids = tokens.copy()
        for placement in placements:
            number = self._numbers.setdefault(placement.picture, len(self._numbers))
            served_ids[placement.places] = self._first_id + number
        shifts = None
        if self._vision.rope_axes:
            shifts, _ = grid_offsets(len(tokens), placements)
        self._tower.expect(placement.picture for placement in placements)
        self._last_prompt = PicturedPrompt(tokens, served_ids, placements, picture_runs(tokens), shifts)
        return self._last_prompt

    def note(self, state: VllmRequest, prompt: PicturedPrompt) -> None:
        """Say which of the scheduler's requests has this prompt."""
        self._prompts[state] = prompt

    def forget(self) -> None:
        """Free the pictures' ids for others. The prefix cache must be empty."""
        self._numbers.clear()
        self._last_prompt = None

    def _keep_pictures_whole(self, state: VllmRequest, count: int, *cached: int) -> int:
        """Return how many of a request's next `count` tokens to compute, so that the pass ends within no picture."""
        prompt = self._prompts.get(state)
        start = state.num_computed_tokens + sum(cached)
        for run_start, run_end in prompt.runs if prompt else ():
            if run_start < start + count < run_end:
                return max(run_start - start, 0)
        return count

    def _prepare_pass[T](self, vllms_prepare: Callable[..., T], batch: InputBatch, *arguments: object) -> T:
        """The later steps of a stride come with the same batch, and need nothing new."""
        if batch is not self._batch and (batch.has_prefill or self._vision.rope_axes):
            self._batch = batch
            self._read_batch(batch)
        return vllms_prepare(batch, *arguments)

    def _read_batch(self, batch: InputBatch) -> None:
        """Find the pass's picture tokens, and write the shift of each token's position."""
        self._placements = []
        shifts = np.zeros(batch.num_tokens_after_padding, np.int64)
        bounds = batch.query_start_loc_np.tolist()
        for row, name in enumerate(batch.req_ids if self._prompts else ()):
            state = self._scheduler.requests.get(name)  # an idle engine's dummy has none
            prompt = self._prompts.get(state) if state is not None else None
            if prompt is None:
                continue
            first = bounds[row]
            last = bounds[row + 1]
            if not batch.is_prefilling_np[row]:
                if prompt.shifts is not None:
                    shifts[first] = prompt.shifts[-1]
                continue
            start = int(batch.num_computed_prefill_tokens_np[row])
            end = start + last - first  # beyond the prompt, if the request has been preempted
            parts = (placement.within(start, end, first) for placement in prompt.placements)
            self._placements += [part for part in parts if len(part.places)]
            if prompt.shifts is not None:
                shifts[first:last] = prompt.shifts.take(np.arange(start, end), mode="clip")
        if self._vision.rope_axes:
            self._shifts[: len(shifts)] = self._send(shifts)

    def _shift_positions(
        self, _model: torch.nn.Module, arguments: tuple[Tensor, ...], keywords: dict[str, Tensor]
    ) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
        """The runner names its arguments. Only RoPE reads these positions; attention and the sampler have their own."""
        if "positions" in keywords:
            positions = keywords["positions"]
            keywords = keywords | {"positions": positions + self._shifts[: len(positions)]}
        return arguments, keywords

    def _forward(
        self,
        text_forward: Callable[..., Tensor],
        vllm_model: LlamaForCausalLM,
        input_ids: Tensor,
        positions: Tensor,
        **options: object,
    ) -> Tensor:
        """With pictures, run the class's own pass, since our decode pass starts from ids."""
        placements = self._placements
        if not placements:
            return text_forward(input_ids, positions, **options)
        self._placements = []
        places = self._send(concatenate_ids(placement.places for placement in placements))
        embeddings, *deep_features = self._tower.rows_at(placements).unbind(1)
        input_ids.index_fill_(0, places, 0)  # in the runner's buffer, from which a later graph takes its padding
        inputs = vllm_model.embed_input_ids(input_ids).index_copy_(0, places, embeddings)
        further_inputs = {}
        if self._has_layer_inputs:
            further_inputs["per_layer_inputs"] = vllm_model.model.get_per_layer_inputs(input_ids)
        if self._vision.attends_both_ways:
            self._widen_horizons(positions, placements)
        with contextlib.ExitStack() as changes:
            for layer, features in zip(vllm_model.model.layers, deep_features, strict=False):
                changes.enter_context(layer.register_forward_hook(functools.partial(_add_features, places, features)))
            if self._vision.rope_axes:
                positions = changes.enter_context(self._rotating_on_grid(vllm_model, positions, placements))
            return type(vllm_model).forward(vllm_model, None, positions, inputs_embeds=inputs, **further_inputs)

    @contextlib.contextmanager
    def _rotating_on_grid(
        self, vllm_model: LlamaForCausalLM, positions: Tensor, placements: list[Placement]
    ) -> Iterator[Tensor]:
        """Give RoPE a table with a row for each token of the pass, and yield the positions that index it."""
        (rope,) = (module for module in vllm_model.modules() if hasattr(module, "cos_sin_cache"))  # all layers share it
        table = rope.cos_sin_cache  # [positions, the cosines and then the sines]
        _, turns = grid_offsets(len(positions), placements)
        axes = self._send(np.array(self._vision.rope_axes * 2))
        rope.cos_sin_cache = table.gather(0, (positions[:, None] + self._send(turns))[:, axes])
        try:
            yield torch.arange(len(positions), device=self._device)
        finally:
            rope.cos_sin_cache = table

    def _widen_horizons(self, positions: Tensor, placements: list[Placement]) -> None:
        """Tell attention the last position that each token sees, which in a picture is that picture's last."""
        ahead = np.zeros(len(positions), np.int64)
        for placement in placements:
            for run in np.split(placement.places, np.flatnonzero(np.diff(placement.places) > 1) + 1):
                ahead[run] = run[-1] - run
        horizons = (positions + self._send(ahead)).int()
        for step in get_forward_context().attn_metadata.values():
            if positions.is_cuda and not isinstance(step, Pass):  # only a picture from an environment gets this far
                raise RunError("this model's pictures need the generator's paged attention; see the line `without`")
            step.horizons = horizons
            step.has_horizons = self._vision.attends_both_ways_with

    def _send(self, values: Ints) -> Tensor:
        return send_to_device(torch.from_numpy(values), self._device)


def _add_features(
    places: Tensor, features: Tensor, _layer: torch.nn.Module, _inputs: object, outputs: tuple[Tensor, Tensor]
) -> None:
    _, residual = outputs  # the next norm adds the two
    residual.index_add_(0, places, features)
