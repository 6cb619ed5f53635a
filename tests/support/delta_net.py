"""The gated delta rule, token by token."""

import numpy as np
import torch


def rule_arguments(length):
    generator = torch.Generator().manual_seed(length)
    shapes = (length, 2, 16), (length, 2, 16), (length, 4, 32), (length, 4), (length, 4)
    query, key, value, decay, strength = (torch.randn(shape, generator=generator) for shape in shapes)
    return query, key, value, -(decay - 3).exp(), strength.sigmoid()


def token_by_token(query, key, value, log_decay, strength, state):
    query, key = (torch.nn.functional.normalize(x, dim=2).repeat_interleave(2, 1) for x in (query, key))
    outputs = []
    for t in range(len(key)):
        state = state * log_decay[t].exp()[:, None, None]
        miss = value[t] - torch.einsum("hk,hkv->hv", key[t], state)
        state = state + strength[t, :, None, None] * key[t, :, :, None] * miss[:, None]
        outputs.append(torch.einsum("hk,hkv->hv", query[t], state) / 4)
    return torch.stack(outputs), state


def rule_errors(device, name, lengths=(5, 70, 1, 24)):
    """Relative errors of the outputs, the last states and each gradient, for packed sequences with states."""
    from spmd_rl.trainer.megatron import delta_net
    from spmd_rl.trainer.megatron.packed_params import Row

    given = [x.requires_grad_() for x in (*rule_arguments(sum(lengths)), torch.randn(len(lengths), 4, 16, 32))]
    segments = zip(*(each.split(lengths) for each in given[:-1]), given[-1], strict=True)
    outputs, lasts = zip(*(token_by_token(*own) for own in segments), strict=True)
    *rest, states = (each.to(device) for each in given)
    rest[:2] = (torch.nn.functional.normalize(each, dim=2) for each in rest[:2])
    row = Row(np.array(lengths), torch.device(device))
    found = [each.cpu() for each in getattr(delta_net, name)(rest, row, states)]
    pairs = found, (torch.cat(outputs), torch.stack(lasts))
    results = ([y, last, *torch.autograd.grad(y.square().sum() + last.square().sum(), given)] for y, last in pairs)
    return [((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in zip(*results, strict=True)]
