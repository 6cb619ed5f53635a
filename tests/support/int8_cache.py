"""What an int8 cache does to a model, from SciPy's Hadamard matrix and transformers' own attention."""

import torch
from scipy.linalg import hadamard
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from support import oracle


def through_int8(heads):
    turn = torch.tensor(hadamard(heads.shape[-1])) / heads.shape[-1] ** 0.5
    spread = heads.double() @ turn.double()
    steps = spread.abs().amax(-1, keepdim=True) / 127
    mantissas, exponents = steps.frexp()
    steps = ((mantissas * 256).ceil() / 256).ldexp(exponents)
    return (spread / steps).round() * steps @ turn.double()


def _attend(module, query, key, value, *args, **options):
    key, value = (through_int8(each).to(query.dtype) for each in (key, value))
    return sdpa_attention_forward(module, query, key, value, *args, **options)


def load_with_int8_cache(folder):
    AttentionInterface.register("int8_cache", _attend)
    AttentionMaskInterface.register("int8_cache", sdpa_mask)
    model = oracle.load(folder)
    model.set_attn_implementation("int8_cache")
    return model


def logprobs_with_int8_cache(folder, batch):
    return oracle.scores(load_with_int8_cache(folder), batch)[0].detach().numpy()
