"""The kernels of recurrent layers, against torch in fp64 on separate sequences."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

from support.kernels import ANYWHERE, NARROW, assert_within_roundings, run_on

# Prefixes and tails that are shorter than the convolution, and a prefix whose last tokens lie in two blocks of threads
LENGTHS = [1, 1, 2, 5, 2, 3, 1, 50, 2, 1, 9, 4]
PREFIXES = [-1, 0, 0, 0, -1, 4, -1, -1, 7, 7, 7, -1]
BOUNDS = np.cumsum([0, *LENGTHS])


def with_gradients(outputs, inputs, slopes):
    gradients = torch.autograd.grad(outputs, inputs, [slope.to(outputs[0]) for slope in slopes])
    return [each.detach().cpu() for each in (*outputs, *gradients)]


def convolve_in_kernels(device, inputs, parts, places, slopes):
    from spmd_rl.kernels.convolution import Part, convolve, link_tokens

    wide, weight, *bias = inputs = [each.to(device).requires_grad_() for each in inputs]
    links = torch.from_numpy(link_tokens(BOUNDS, np.array(PREFIXES))).to(device)
    parts = [Part(*part) for part in parts]
    places = places.to(device) if places is not None else None
    outputs = convolve(wide[:, 16:], weight, bias[0] if bias else None, links, parts, places)
    return with_gradients(outputs, inputs, slopes)


def convolve_each_sequence(wide, weight, bias=None):
    segments = wide[:, 16:].split(LENGTHS)
    outputs = []
    for segment, prefix in zip(segments, PREFIXES, strict=True):
        sequence = torch.cat([segments[prefix], segment]) if prefix >= 0 else segment
        total = functional.conv1d(functional.pad(sequence.T, (3, 0)), weight, bias, groups=len(weight))
        outputs.append(functional.silu(total).T[-len(segment) :])
    return torch.cat(outputs)


@ANYWHERE
@pytest.mark.parametrize("layer", ["delta net", "mamba"])
def test_the_convolution_goes_on_from_a_prefix_and_has_torchs_gradients(device, layer):
    torch.manual_seed(0)
    count = sum(LENGTHS)
    parts = [(256, 128), (48, 24), (144, 0)] if layer == "delta net" else [(144, 0), (32, 0)]
    channels = sum(width for width, _ in parts)
    inputs = [torch.randn(count, 16 + channels), torch.randn(channels, 1, 4) / 2]
    places = torch.randperm(count)
    if layer == "mamba":
        inputs.append(torch.randn(channels))
        places = None
    inputs = [each.to(NARROW[device]) for each in inputs]
    slopes = [torch.randn(count, width).to(NARROW[device]) for width, _ in parts]

    exact = [each.double().requires_grad_() for each in inputs]
    outputs = []
    for output, (_, size) in zip(convolve_each_sequence(*exact).split([w for w, _ in parts], 1), parts, strict=True):
        if size:
            output = functional.normalize(output.unflatten(1, (-1, size)), dim=2).flatten(1)
        outputs.append(output if places is None else output[places.argsort()])
    found = run_on(device, convolve_in_kernels, inputs, parts, places, slopes)
    assert_within_roundings(found, with_gradients(outputs, exact, slopes), NARROW[device])


def normalize_in_kernels(device, inputs, places, slopes):
    from spmd_rl.kernels.gated_norm import gated_norm

    heads, wide, weight = inputs = [each.to(device).requires_grad_() for each in inputs]
    return with_gradients([gated_norm(heads, wide[:, 16:], weight, 1e-6, places.to(device))], inputs, slopes)


@ANYWHERE
def test_the_gated_norm_reorders_the_tokens_and_has_torchs_gradients(device):
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(NARROW[device]) for shape in ((11, 18, 96), (11, 16 + 18 * 96), (96,))]
    places = torch.randperm(11)
    slopes = [torch.randn(11, 18 * 96).to(NARROW[device])]
    heads, wide, weight = exact = [each.double().requires_grad_() for each in inputs]
    output = torch.rms_norm(heads[places], [96], weight, 1e-6).flatten(1) * functional.silu(wide[:, 16:])
    found = run_on(device, normalize_in_kernels, inputs, places, slopes)
    assert_within_roundings(found, with_gradients([output], exact, slopes), NARROW[device])


GROUPS = 1
HEADS = 2
STEPS = 19
SIZES = {"cpu": (16, 64), "cuda": (128, 128)}  # of a key and of a head


def decode_in_kernels(device, projected, rates, weights, recent, states):
    """Slots 3 and 1 decode beside a row of padding. Slot 1 is settled early, so their states are written apart."""
    from spmd_rl.kernels.delta_step import Memory, Weights, delta_step, settle_states

    key_size, size = SIZES[device]
    shapes = (HEADS, 16, size), (GROUPS, 16, key_size), (HEADS, 16)
    moves, keys, decays = (torch.full((4, *shape), torch.nan) for shape in shapes)
    decays[:, :, -1] = 7  # as a slot's last owner left it
    memory = Memory(*(each.to(device) for each in (recent, states, moves.half(), keys.half(), decays)))
    weights = Weights(*(each.to(device) for each in weights), 1e-6)
    slots = torch.tensor([3, 1, 0], dtype=torch.int32, device=device)
    has_state = torch.ones(3, dtype=torch.bool, device=device)
    settle_states(memory, slots, ~has_state)
    outputs = []
    for step in range(STEPS):
        outputs.append(delta_step(projected[step].to(device), rates[step].to(device), weights, memory, slots))
        if step == 1:
            settle_states(memory, slots[1:], has_state[1:])
    settle_states(memory, slots, has_state)
    return torch.stack(outputs).cpu(), memory.recent.cpu(), memory.states.cpu()


def decode_token_by_token(projected, rates, weights, recent, state):
    convolution, a_log, dt_bias, norm = weights
    _, size, key_size = state.shape
    mixed, gates = projected.split([len(convolution), HEADS * size], 1)
    inputs = torch.cat([recent, mixed.T], 1)
    convolved = functional.silu(functional.conv1d(inputs, convolution, groups=len(inputs))).T
    outputs = []
    for channels, gate, (b, a) in zip(convolved, gates, rates.view(-1, 2, HEADS), strict=True):
        query, key, value = channels.split([key_size, key_size, HEADS * size])
        key = key / key.norm()
        state = state * (-a_log.exp() * functional.softplus(a + dt_bias)).exp()[:, None, None]
        state = state + (b.sigmoid()[:, None] * (value.view(HEADS, size) - state @ key))[:, :, None] * key
        heads = state @ (query / query.norm()) * key_size**-0.5
        outputs.append(torch.rms_norm(heads, [size], norm, 1e-6).flatten() * functional.silu(gate))
    return torch.stack(outputs), inputs[:, -3:], state


@ANYWHERE
def test_a_decode_step_that_seldom_writes_the_state_follows_the_rule(device):
    torch.manual_seed(0)
    key_size, size = SIZES[device]
    channels = 2 * GROUPS * key_size + HEADS * size
    shapes = (STEPS, 3, channels + HEADS * size), (STEPS, 3, 2 * HEADS), (4, 3, channels), (channels, 1, 4), (size,)
    projected, rates, recent, convolution, norm = (torch.randn(shape).to(NARROW[device]) for shape in shapes)
    recent = recent.mT
    weights = convolution, torch.tensor([0.5, 2.0]), torch.tensor([-3, -8]).to(NARROW[device]), norm
    states = torch.randn(4, HEADS, size, key_size)
    outputs, last_recent, last_states = run_on(device, decode_in_kernels, projected, rates, weights, recent, states)

    for row, slot in enumerate([3, 1]):
        given = projected[:, row], rates[:, row], *weights, recent[slot], states[slot]
        own_projected, own_rates, *own_weights, own_recent, own_state = (each.double() for each in given)
        output, inputs, state = decode_token_by_token(own_projected, own_rates, own_weights, own_recent, own_state)
        assert_within_roundings([outputs[:, row]], [output], NARROW[device])
        assert_within_roundings([last_states[slot]], [state], torch.float16)
        assert torch.equal(last_recent[slot].double(), inputs)
    assert not outputs[:, 2].any()
    for slot, (last, first) in itertools.product([0, 2], [(last_recent, recent), (last_states, states)]):
        assert torch.equal(last[slot], first[slot])
