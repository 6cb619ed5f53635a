"""Plain Hugging Face: one sequence at a time, whole logits, its own samplers' filters."""

import zlib

import torch
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper

_ROUTERS = ("mlp.gate", "mlp.router", "mixer.gate", ".router")


def load(folder):
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **plain)
    for mixer in (module for module in model.modules() if hasattr(module, "A_log") and hasattr(module, "D")):
        mixer.register_forward_pre_hook(_in_one_chunk)
    return model


def _in_one_chunk(mixer, args):
    """Hugging Face's torch scan is wrong from the second chunk on."""
    mixer.chunk_size = args[0].shape[1]


def as_stored(tensors):
    """Hugging Face's model stacks a layer's experts, and its files have them one by one."""
    stored = {}
    is_hybrid = any(".mixer." in name for name in tensors)
    for name, tensor in tensors.items():
        name = name.replace("model.", "backbone.") if is_hybrid else name
        prefix, _, kind = name.rpartition(".")
        if prefix.endswith(".experts") and f"{prefix}.down_proj_bias" in tensors:  # gpt-oss's, which are transposed
            leaf = kind.replace("_bias", ".bias") if kind.endswith("_bias") else f"{kind}.weight"
            stored |= {f"{prefix}.{index}.{leaf}": expert.t() for index, expert in enumerate(tensor)}
            continue
        for index, expert in enumerate(tensor if prefix.endswith(".experts") else ()):
            kinds = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
            stored |= {f"{prefix}.{index}.{k}.weight": x for k, x in zip(kinds, expert.chunk(len(kinds)), strict=True)}
        if not prefix.endswith(".experts"):
            stored[name] = tensor
    return stored


def log_distribution(logits, sampled, sampling):
    """[tokens, vocabulary], with -inf for what the filters drop. The sampled token is never dropped."""
    logits = logits / sampling.temperature
    filtered = logits.detach()
    if sampling.top_k:
        filtered = TopKLogitsWarper(sampling.top_k)(None, filtered)
    if sampling.top_p < 1:
        filtered = TopPLogitsWarper(sampling.top_p)(None, filtered)
    kept = filtered.isfinite().scatter(1, sampled[:, None], True)
    return logits.masked_fill(~kept, -torch.inf).log_softmax(1)


def entropy(log_probs):
    return -(log_probs.exp() * log_probs.masked_fill(log_probs.isinf(), 0)).sum(1)


def mask_of(ids):
    return zlib.compress(sum(1 << each for each in set(ids)).to_bytes(max(ids) // 8 + 1, "little"))


def allowed_by(mask):
    bits = int.from_bytes(zlib.decompress(mask), "little")
    return [each for each in range(bits.bit_length()) if bits >> each & 1]


def masked(logits, masks):
    is_allowed = torch.ones_like(logits, dtype=torch.bool)
    for row, mask in enumerate(masks):
        if mask is not None:
            is_allowed[row] = torch.isin(torch.arange(logits.shape[1]), torch.tensor(allowed_by(mask)))
    return logits.masked_fill(~is_allowed, -torch.inf)


def scores(model, batch):
    """The flat logprobs of the batch's trained tokens, and their whole distributions."""
    logits = []
    sampled = []
    for sequence in batch.sequences:
        tokens = torch.from_numpy(sequence.tokens)
        trained = torch.from_numpy(sequence.trained)
        logits.append(masked(model(tokens[None], use_cache=False).logits[0, :-1][trained[1:]], sequence.masks))
        sampled.append(tokens[trained])
    distributions = log_distribution(torch.cat(logits), torch.cat(sampled), batch.sampling)
    return distributions.gather(1, torch.cat(sampled)[:, None])[:, 0], distributions


def choices(model, tokens):
    """The routers', [tokens, layers with experts, chosen experts]."""
    found = []
    routers = (module for name, module in model.named_modules() if name.endswith(_ROUTERS))
    hooks = [each.register_forward_hook(lambda *given: found.append(given[-1][2])) for each in routers]
    model(torch.tensor(tokens)[None], use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(found, 1).sort().values.numpy()


def gradients(model, loss):
    names, parameters = zip(*model.named_parameters(), strict=True)
    return as_stored(dict(zip(names, torch.autograd.grad(loss, parameters), strict=True)))


def relative_errors(actual, expected):
    assert actual.keys() == expected.keys()
    # An expert that saw no token has a gradient of 0, and then only exactly 0 passes.
    return {name: ((actual[name] - x).norm() / x.norm().clamp(min=1e-30)).item() for name, x in expected.items()}


def assert_same_gradients(actual, expected, tolerance=1e-4):
    errors = relative_errors(actual, expected)
    assert not {name: error for name, error in errors.items() if not error < tolerance}
