"""A delta net's decode step between its projections: the convolution, the rule and the gated norm, in one kernel.

The step is bound by the memory's speed, since each sequence has a large fp32 state. A token changes that state by a
decay and by one outer product, of its *move* and its key. So those are put aside, and the state is only read. It is
written when the room for such *pending* tokens is full, which nearly halves the traffic.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from spmd_rl.kernels.chaining import chaining_options, take_over
from spmd_rl.kernels.constants import UNIT_EPS

_ROWS = 32  # of a state, which a block of threads reads at a time
_TUNING = {"STAGES": 3, "num_warps": 4}  # on an H100


class Memory(NamedTuple):
    """What a layer keeps of its sequences. Each tensor begins with the slots, of which the first is no sequence's."""

    recent: Tensor  # [slots, channels, taps - 1] the convolution's last inputs, the oldest first
    states: Tensor  # [slots, heads, head size, key size] fp32, without the pending tokens
    moves: Tensor  # [slots, heads, room, head size] of the pending tokens
    keys: Tensor  # [slots, groups, room, key size] of the same
    # [slots, heads, room] fp32: the log of the decay from the state up to each of them. The last entry counts them,
    # so that a copy of a slot is complete.
    decays: Tensor


class Weights(NamedTuple):
    convolution: Tensor  # [channels, 1, taps]
    a_log: Tensor
    dt_bias: Tensor
    norm: Tensor
    eps: float


def delta_step(projected: Tensor, rates: Tensor, weights: Weights, memory: Memory, slots: Tensor) -> Tensor:
    """Advance each sequence by its token, and return [tokens, width]. A token with no slot, or with 0, gets zeros.

    `projected` has the queries, keys, values and gates. `rates` has what gives the strengths, and then the decays.
    """
    _, heads, size, _ = memory.states.shape
    output = projected.new_empty(len(projected), heads * size)
    arguments = output, projected, rates, *weights, *memory, slots, slots.stride(0), len(slots)
    options = _constants(memory) | chaining_options(projected.device)
    _step[memory.keys.shape[1], len(projected)](
        *arguments, memory.recent.stride(), weights.convolution.shape[2], **options, **_TUNING
    )
    return output


def settle_states(memory: Memory, slots: Tensor, has_state: Tensor) -> None:
    """Leave no token pending in the `slots`, so that other kernels can go on from their states.

    A slot that has no state yet holds what its last owner left.
    """
    grid = (memory.states.shape[1], len(slots))
    _settle[grid](*memory[1:], slots, slots.stride(0), has_state, **_constants(memory))


def _constants(memory: Memory) -> dict[str, object]:
    _, heads, size, key_size = memory.states.shape
    _, groups, room, _ = memory.keys.shape
    strides = tuple(tensor.stride(0) for tensor in memory[1:])
    sizes = {"GROUPS": groups, "HEADS": heads, "KEY": key_size, "SIZE": size, "ROOM": room, "ROWS": min(_ROWS, size)}
    return {"STRIDES": strides, **sizes}


@triton.jit(do_not_specialize=["slot_stride", "slot_count"], do_not_specialize_on_alignment=["slots"])
def _step(
    output: tl.tensor,
    projected: tl.tensor,
    rates: tl.tensor,
    convolution: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    norm: tl.tensor,
    EPS: tl.constexpr,
    recent: tl.tensor,
    states: tl.tensor,
    moves: tl.tensor,
    keys: tl.tensor,
    decays: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.int32,
    slot_count: tl.int32,
    RECENT_STRIDES: tl.constexpr,
    TAPS: tl.constexpr,
    STRIDES: tl.constexpr,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    SIZE: tl.constexpr,
    ROOM: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
    IS_CHAINED: tl.constexpr,
) -> None:
    """A block of threads has all heads of one group, since they share the convolution of their query and key."""
    group = tl.program_id(0)
    token = tl.program_id(1).to(tl.int64)
    in_key = tl.arange(0, KEY)
    in_head = tl.arange(0, SIZE)
    entry = tl.arange(0, ROOM)
    output += token * HEADS * SIZE
    take_over(IS_CHAINED)
    slot = tl.load(slots + token * slot_stride, token < slot_count, 0).to(tl.int64)
    if slot <= 0:
        for number in tl.static_range(HEADS // GROUPS):
            tl.store(output + (group * (HEADS // GROUPS) + number) * SIZE + in_head, 0.0)
        return

    projected += token * 2 * (GROUPS * KEY + HEADS * SIZE)
    recent += slot * RECENT_STRIDES[0]
    keys += slot * STRIDES[2] + group * ROOM * KEY
    query_channel = group * KEY + in_key
    key_channel = GROUPS * KEY + query_channel
    query, query_inputs = _convolve(projected, recent, convolution, query_channel, RECENT_STRIDES, TAPS)
    key, key_inputs = _convolve(projected, recent, convolution, key_channel, RECENT_STRIDES, TAPS)
    query *= tl.rsqrt(tl.sum(query * query) + UNIT_EPS) * KEY**-0.5
    key *= tl.rsqrt(tl.sum(key * key) + UNIT_EPS)

    for number in range(HEADS // GROUPS):
        head = group * (HEADS // GROUPS) + number
        state = states + slot * STRIDES[0] + head * SIZE * KEY
        own_moves = moves + slot * STRIDES[1] + head * ROOM * SIZE
        own_decays = decays + slot * STRIDES[3] + head * ROOM
        count = _count_pending(own_decays, ROOM)
        value_channel = 2 * GROUPS * KEY + head * SIZE + in_head
        value, value_inputs = _convolve(projected, recent, convolution, value_channel, RECENT_STRIDES, TAPS)
        gate = tl.load(projected + HEADS * SIZE + value_channel).to(tl.float32)
        strength = tl.sigmoid(tl.load(rates + token * 2 * HEADS + head).to(tl.float32))
        rate = tl.load(rates + (token * 2 + 1) * HEADS + head).to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
        decay = tl.load(own_decays + count - 1, count > 0, 0)
        decay -= tl.exp(tl.load(a_log + head).to(tl.float32)) * _softplus(rate)

        # What the pending tokens, and then the state, give for the key and for the query
        is_pending = entry[:, None] < count
        kept = tl.where(is_pending, tl.exp(decay - tl.load(own_decays + entry[:, None], is_pending, 0)), 0.0)
        old_keys = tl.load(keys + entry[:, None] * KEY + in_key, is_pending, 0).to(tl.float32)
        old_moves = tl.load(own_moves + entry[:, None] * SIZE + in_head, is_pending, 0).to(tl.float32) * kept
        for_key = tl.sum(old_moves * tl.sum(old_keys * key, 1, keep_dims=True), 0)
        for_query = tl.sum(old_moves * tl.sum(old_keys * query, 1, keep_dims=True), 0)
        state_for_key, state_for_query = _read_state(state, key, query, KEY, SIZE, ROWS, STAGES)
        for_key += state_for_key * tl.exp(decay)
        for_query += state_for_query * tl.exp(decay)

        move = strength * (value - for_key)
        result = for_query + move * tl.sum(key * query)
        result *= tl.rsqrt(tl.sum(result * result) / SIZE + EPS) * tl.load(norm + in_head).to(tl.float32)
        tl.store(output + head * SIZE + in_head, result * gate * tl.sigmoid(gate))

        tl.debug_barrier()  # every thread has read what is now overwritten
        _remember(recent, value_channel, value_inputs, RECENT_STRIDES, TAPS)
        tl.store(keys + count * KEY + in_key, key)
        tl.store(own_moves + count * SIZE + in_head, move)
        tl.store(own_decays + count, decay)
        tl.store(own_decays + ROOM - 1, ((count + 1) % (ROOM - 1)).to(tl.float32))
        if count + 1 == ROOM - 1:
            tl.debug_barrier()
            _write_state(state, own_moves, keys, own_decays, count + 1, KEY, SIZE, ROOM, ROWS)
    _remember(recent, query_channel, query_inputs, RECENT_STRIDES, TAPS)
    _remember(recent, key_channel, key_inputs, RECENT_STRIDES, TAPS)


@triton.jit(do_not_specialize=["slot_stride"], do_not_specialize_on_alignment=["slots", "has_state"])
def _settle(
    states: tl.tensor,
    moves: tl.tensor,
    keys: tl.tensor,
    decays: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.int32,
    has_state: tl.tensor,
    STRIDES: tl.constexpr,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    SIZE: tl.constexpr,
    ROOM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    slot = tl.load(slots + tl.program_id(1) * slot_stride).to(tl.int64)
    if slot <= 0:
        return
    decays += slot * STRIDES[3] + head * ROOM
    count = tl.where(tl.load(has_state + tl.program_id(1)), _count_pending(decays, ROOM), 0)
    if count > 0:
        states += slot * STRIDES[0] + head * SIZE * KEY
        moves += slot * STRIDES[1] + head * ROOM * SIZE
        keys += slot * STRIDES[2] + head // (HEADS // GROUPS) * ROOM * KEY
        _write_state(states, moves, keys, decays, count, KEY, SIZE, ROOM, ROWS)
    tl.debug_barrier()
    tl.store(decays + ROOM - 1, 0.0)


@triton.jit
def _count_pending(decays: tl.tensor, ROOM: tl.constexpr) -> tl.tensor:
    """The bounds keep a trial pass within its slot, whatever that holds."""
    return tl.minimum(tl.maximum(tl.load(decays + ROOM - 1).to(tl.int32), 0), ROOM - 2)


@triton.jit
def _convolve(
    projected: tl.tensor,
    recent: tl.tensor,
    weight: tl.tensor,
    channel: tl.tensor,
    STRIDES: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tuple:
    """Return the channels' outputs, and the inputs that they come from."""
    inputs = ()
    for tap in tl.static_range(TAPS - 1):
        inputs += (tl.load(recent + channel * STRIDES[1] + tap * STRIDES[2]),)  # type: ignore[assignment]
    inputs += (tl.load(projected + channel),)  # type: ignore[assignment]
    total = tl.zeros(channel.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        total += inputs[tap].to(tl.float32) * tl.load(weight + channel * TAPS + tap).to(tl.float32)
    return total * tl.sigmoid(total), inputs


@triton.jit
def _remember(
    recent: tl.tensor, channel: tl.tensor, inputs: tl.tuple, STRIDES: tl.constexpr, TAPS: tl.constexpr
) -> None:
    for tap in tl.static_range(TAPS - 1):
        tl.store(recent + channel * STRIDES[1] + tap * STRIDES[2], inputs[tap + 1])


@triton.jit
def _softplus(value: tl.tensor) -> tl.tensor:
    """Far below 0, the sum with 1 would round most of the exponential away."""
    small = tl.exp(-tl.abs(value))
    return tl.maximum(value, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))


@triton.jit
def _read_state(
    state: tl.tensor,
    key: tl.tensor,
    query: tl.tensor,
    KEY: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tuple:
    """Return the state's products with the key and with the query."""
    tile = tl.arange(0, SIZE // ROWS)[:, None]
    for_key = tl.zeros([SIZE // ROWS, ROWS], tl.float32)
    for_query = tl.zeros([SIZE // ROWS, ROWS], tl.float32)
    for number in tl.range(SIZE // ROWS, num_stages=STAGES):
        row = number * ROWS + tl.arange(0, ROWS)[:, None]
        values = tl.load(state + row * KEY + tl.arange(0, KEY))
        for_key = tl.where(tile == number, tl.sum(values * key, 1), for_key)
        for_query = tl.where(tile == number, tl.sum(values * query, 1), for_query)
    return for_key.reshape(SIZE), for_query.reshape(SIZE)


@triton.jit
def _write_state(
    state: tl.tensor,
    moves: tl.tensor,
    keys: tl.tensor,
    decays: tl.tensor,
    count: tl.tensor,
    KEY: tl.constexpr,
    SIZE: tl.constexpr,
    ROOM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Add the first `count` pending tokens to the state."""
    entry = tl.arange(0, ROOM)
    in_key = tl.arange(0, KEY)
    decay = tl.load(decays + count - 1)
    kept = tl.where(entry < count, tl.exp(decay - tl.load(decays + entry, entry < count, 0)), 0.0)
    old_keys = tl.load(keys + entry[:, None] * KEY + in_key, entry[:, None] < count, 0)
    for number in tl.range(SIZE // ROWS, num_stages=1):
        row = number * ROWS + tl.arange(0, ROWS)[:, None]
        values = tl.load(state + row * KEY + in_key)
        old_moves = tl.load(moves + entry * SIZE + row, entry[None, :] < count, 0) * kept
        added = tl.dot(old_moves.to(old_keys.dtype), old_keys, input_precision="ieee")
        tl.store(state + row * KEY + in_key, values * tl.exp(decay) + added)
