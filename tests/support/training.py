"""A batch, a loss that uses every input a loss can have, and what the oracle makes of the two."""

import numpy as np
import torch

from spmd_rl.batch import Batch, Sampling, Sequence
from spmd_rl.config import ModelConfig, OptimConfig, TrainConfig
from spmd_rl.losses import Loss
from spmd_rl.pretrained import Pretrained

from support import oracle


def mixed_batch(sampling=Sampling(), seed=0, stretch=1):  # noqa: B008
    """Groups that share a prompt, lone sequences, a one-token prompt, several turns, and nothing to train."""
    rng = np.random.default_rng(seed)

    def ids(count):
        return rng.integers(0, 61, count)

    sequences = []
    for prompt_length, completion_lengths in [(9, [1, 7, 12, 5]), (1, [6, 3]), (21, [2, 20, 9]), (4, [30])]:
        prompt = ids(1 + (prompt_length - 1) * stretch)
        sequences += [Sequence.of(prompt, ids(length * stretch)) for length in completion_lengths]
    sequences.append(Sequence(ids(14), np.array([0, 0, 0, 1, 1, 0, 0, 0, 1, 1, 1, 0, 0, 0], bool)))
    sequences.append(Sequence.of(ids(5), []))
    return Batch(tuple(sequences[i] for i in rng.permutation(len(sequences))), sampling)


class EverythingLoss(Loss):
    def __init__(self, batch, device="cpu"):
        generator = torch.Generator().manual_seed(1)
        self.count = batch.token_count
        self.weights = torch.randn(self.count, generator=generator).to(device)
        self.sequence_weights = torch.randn(len(batch), generator=generator).to(device)
        self.is_filtered = batch.sampling.top_k or batch.sampling.top_p < 1
        if not self.is_filtered:
            self.ids = torch.randint(61, (self.count, 3), generator=generator).to(device)

    def total(self, token_index, logprobs, entropy, at_ids, sequences, sums):
        per_token = self.weights[token_index] * logprobs + 0.3 * entropy + 0.1 * at_ids.sum(1)
        return (per_token.sum() + 0.01 * (self.sequence_weights[sequences] * sums.square()).sum()) / self.count

    def __call__(self, s):
        sums = s.sum_per_sequence(s.logprobs)
        loss = self.total(s.token_index, s.logprobs, s.entropy, s.logprobs_at_ids, s.sequences, sums)
        return {"loss": loss, "entropy": s.entropy.sum() / self.count}


def expected(model, batch):
    """Hugging Face's logprobs, metrics and gradients for `EverythingLoss`, from a model or its folder."""
    model, loss = model if isinstance(model, torch.nn.Module) else oracle.load(model), EverythingLoss(batch)
    logprobs, distributions = oracle.scores(model, batch)
    at_ids = logprobs.new_zeros(len(logprobs), 0) if loss.ids is None else distributions.gather(1, loss.ids)
    sums = torch.stack([part.sum() for part in logprobs.split([int(s.trained.sum()) for s in batch.sequences])])
    entropy = oracle.entropy(distributions)
    total = loss.total(slice(None), logprobs, entropy, at_ids, slice(None), sums)
    return logprobs.detach(), {"loss": total.item(), "entropy": entropy.mean().item()}, oracle.gradients(model, total)


def new_trainer(folder, mesh, optim=OptimConfig(lr=0.0), dtype="auto", offload=False, **train):  # noqa: B008
    from spmd_rl.trainer import Trainer

    model = Pretrained.find(ModelConfig(str(folder), dtype=dtype), mesh.tp)
    return Trainer(model, TrainConfig(**{"micro_batch_tokens": 64} | train), optim, mesh, offload=offload)


def actual(trainer, batch, device="cpu"):
    """The trainer's counterpart of `expected`. It ends the update, so give the trainer a rate of 0."""
    logprobs = trainer.logprobs(batch).cpu()
    metrics = trainer.forward_backward(batch, EverythingLoss(batch, device), last=True)
    gradients = trainer.gradients()
    return logprobs, metrics | trainer.optim_step(), gradients
