"""What the layers know of a packed micro-batch, beside its hidden states."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from spmd_rl.batch import Ints
from spmd_rl.kernels.convolution import link_tokens
from spmd_rl.kernels.packed_attention import Segments
from spmd_rl.losses.base import send_to_device
from spmd_rl.trainer.microbatch import MicroBatch

RULE_CHUNK_TOKENS = 64  # fla's


class Bundle(NamedTuple):
    """The tokens of a shared prefix and of the tails that follow it."""

    start: int
    tails_start: int
    end: int


class Row:
    """Segments that lie one after the other."""

    def __init__(self, lengths: Ints, device: torch.device) -> None:
        self.lengths = lengths
        self.tokens = int(lengths.sum())
        self.bounds_on_host = torch.from_numpy(np.pad(lengths.cumsum(), (1, 0)))
        self.bounds = send_to_device(self.bounds_on_host, device)
        # For each chunk, its segment and its number within that. fla would wait for the device to send this.
        counts = -(-lengths // RULE_CHUNK_TOKENS)
        segments = np.repeat(np.arange(len(lengths)), counts)
        numbers = np.arange(len(segments)) - (counts.cumsum() - counts)[segments]
        self.chunks = send_to_device(torch.from_numpy(np.stack([segments, numbers], 1)), device)


class TailsLast(NamedTuple):
    """A micro-batch's tokens in another order: first the segments that begin a sequence, and then the tails."""

    beginnings: Row
    tails: Row
    order: Tensor  # [tokens] for each place, the token of the micro-batch
    places: Tensor  # [tokens] the inverse
    prefixes: Tensor  # [tails] for each, its prefix among the beginnings


class Recurrence:
    """The order of a micro-batch's tokens, for the recurrent layers."""

    def __init__(self, host: MicroBatch, device: torch.device) -> None:
        self.host = host
        self._device = device
        starts = host.query_bounds[:-1]
        ends = host.query_bounds[1:]
        segments = np.repeat(np.arange(len(starts)), ends - starts)
        previous = np.arange(ends[-1]) - 1
        previous[starts] = np.where(host.prefixes < 0, -1, ends[host.prefixes] - 1)
        self.previous = self.send(previous)  # [tokens] the token before each in its sequence, or -1
        self.segments = self.send(segments).int()  # [tokens] the segment of each
        self.firsts = self.send(starts[segments])  # [tokens] the first token of that segment

        last_tails = {prefix: segment for segment, prefix in enumerate(host.prefixes) if prefix >= 0}
        self.bundles = [
            Bundle(int(starts[prefix]), int(ends[prefix]), int(ends[last_tail]))
            for prefix, last_tail in last_tails.items()
        ]

    @cached_property
    def links(self) -> Tensor:
        """The table for the convolution's kernels."""
        links = link_tokens(self.host.query_bounds, self.host.prefixes)
        return send_to_device(torch.from_numpy(links), self._device)

    @cached_property
    def tails_last(self) -> TailsLast:
        lengths = np.diff(self.host.query_bounds)
        is_tail = self.host.prefixes >= 0
        order = np.argsort(np.repeat(is_tail, lengths), kind="stable")
        return TailsLast(
            beginnings=Row(lengths[~is_tail], self._device),
            tails=Row(lengths[is_tail], self._device),
            order=self.send(order),
            places=self.send(np.argsort(order)),
            prefixes=self.send((~is_tail).cumsum()[is_tail] - 1),
        )

    def send(self, values: Ints) -> Tensor:
        """Copy `values` to the device, without waiting for it."""
        return send_to_device(torch.from_numpy(values), self._device)


@dataclass(kw_only=True)
class PackedParams(PackedSeqParams):
    """All that the layers need to know of a micro-batch, so that none has to ask the device for anything."""

    host: MicroBatch
    rotations: dict[str | None, Tensor]  # for each RoPE, [this rank's tokens, size] fp32: the cosines, then the sines
    # By the number and the size of the key heads. The first layer that needs them works them out for all.
    segments: dict[tuple[int, int], Segments] = field(default_factory=dict)
    recurrence: Recurrence | None = None  # the first mixer works it out for all
    ids: Tensor | None = None  # [1, this rank's tokens], with 0 for a picture's
    layer_inputs: list[Tensor] = field(default_factory=list)  # each layer's own embeddings, if the model has such
    lent: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # keys and values, by the type of layer
    routes: Tensor | None = None  # [this rank's tokens, layers, chosen experts] the generator's, or -1
    # By layer: how many of those routes the trainer would not have chosen, and how many are known.
    routing_differences: dict[int, Tensor] = field(default_factory=dict)
