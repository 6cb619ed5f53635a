"""The gated delta net: its sizes, the names of its weights, and its rule in plain torch, for a host with no GPU."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from spmd_rl.model.names import Names, fused, module

_CHUNK_TOKENS = 32
_UNIT_EPS = 1e-6
PENDING_ROOM = 16  # the entries for the tokens that the decode kernel has not yet added to a state


@dataclass(frozen=True)
class DeltaNet:
    """Several value heads may have the same queries and keys."""

    groups: int  # the heads of queries and keys
    heads: int
    key_dim: int
    head_dim: int
    kernel: int  # the tokens that the convolution sees

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def state_size(self) -> int:
        return self.width * self.key_dim

    @property
    def fits_decode_kernel(self) -> bool:
        return all(size >= 16 and size.bit_count() == 1 for size in (self.key_dim, self.head_dim))

    def pending_bytes(self, value_bytes: int) -> int:
        """Return what the decode kernel keeps beside a state: each pending token's key, its move and its decay."""
        return PENDING_ROOM * ((self.groups * self.key_dim + self.width) * value_bytes + self.heads * 4)

    @property
    def conv_rows(self) -> tuple[int, int, int]:
        """The convolution's channels for the queries, keys and values."""
        return self.groups * self.key_dim, self.groups * self.key_dim, self.width

    @property
    def parts(self) -> dict[str, Names]:
        return {
            "mixer.in_proj.weight": fused("in_proj_qkvz", {"in_proj_qkv": self.conv_rows, "in_proj_z": (self.width,)}),
            "mixer.rate_proj.weight": fused("in_proj_ba", {"in_proj_b": (self.heads,), "in_proj_a": (self.heads,)}),
            "mixer.conv1d_weight": fused("conv1d", {"conv1d": self.conv_rows}),
            "mixer.A_log": Names("rows", "A_log", ("A_log",), derive=Tensor.float),
            "mixer.dt_bias": Names("rows", "dt_bias", ("dt_bias",)),
            "mixer.norm.weight": module("none", "norm"),
            "mixer.out_proj.weight": module("columns", "out_proj"),
        }


def decay_and_strength(b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each token and head, the log of what the state keeps, and how strongly the token is written."""
    log_decay = -a_log.float().exp() * functional.softplus(a.float() + dt_bias.float())
    return log_decay, b.float().sigmoid()


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the outputs, shaped like `value`, and the last fp32 `state` [sequences, heads, key_dim, head_dim].

    The arguments begin with [sequences, tokens, heads or groups]. Each token lets the state decay, and then moves what
    the state gives for its key towards its value. Within a chunk, those moves solve one triangular system.
    """

    def normalize(heads: Tensor) -> Tensor:
        heads = heads.float().repeat_interleave(value.shape[2] // heads.shape[2], 2)
        return heads * torch.rsqrt(heads.square().sum(3, keepdim=True) + _UNIT_EPS)

    query = normalize(query) * key.shape[3] ** -0.5
    inputs = query, normalize(key), value, log_decay[..., None], strength[..., None]
    chunks = [tensor.float().transpose(1, 2).split(_CHUNK_TOKENS, 2) for tensor in inputs]
    if state is None:
        state = value.new_zeros(len(value), value.shape[2], key.shape[3], value.shape[3])
    state = state.float()

    outputs = []
    for queries, keys, values, logs, strengths in zip(*chunks, strict=True):
        decayed = logs.cumsum(2)  # since the chunk's start
        is_later = logs.new_ones(keys.shape[2], keys.shape[2], dtype=torch.bool).triu(1)
        between = (decayed - decayed.mT).masked_fill(is_later, -torch.inf).exp()
        system = strengths * (keys @ keys.mT) * between
        misses = strengths * (values - decayed.exp() * (keys @ state))
        moves = torch.linalg.solve_triangular(system, misses, upper=False, unitriangular=True)
        outputs.append(decayed.exp() * (queries @ state) + (queries @ keys.mT * between) @ moves)
        state = state * decayed[:, :, -1:].exp() + (keys * between[:, :, -1, :, None]).mT @ moves
    return torch.cat(outputs, 2).transpose(1, 2).to(value.dtype), state
