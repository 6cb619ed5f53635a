"""A batch, a loss that uses every input a loss can have, and what the oracle makes of the two."""

import numpy as np
import pytest
import torch

from spmd_rl.batch import Batch, Sampling, Sequence
from spmd_rl.config import ModelConfig, OptimConfig, ParallelConfig, TrainConfig
from spmd_rl.losses import Loss
from spmd_rl.model.families import find_model
from spmd_rl.model.read import StoredWeights
from spmd_rl.quant.scheme import Quantization, resolve
from spmd_rl.system.distributed import join

from support import oracle
from support.ranks import on_ranks

ADAM = {"lr": 1e-2, "eps": 1e-3}
KINDS = ("weight", "exp_avg", "exp_avg_sq")


def mixed_batch(sampling=Sampling(), seed=0, stretch=1):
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


def with_routes_of(model, batch):
    """The batch with the experts that Hugging Face's model chooses, for a trainer that replays them."""
    layers = model.config.num_hidden_layers
    routes = (oracle.choices(model, each.tokens[:-1]) for each in batch.sequences)
    padded = (np.pad(each, ((0, 0), (layers - each.shape[1], 0), (0, 0))) for each in routes)  # for dense layers
    return batch.with_per_sequence(routes=np.fromiter(padded, object))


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

    def __call__(self, outputs):
        sums = outputs.sum_per_sequence(outputs.logprobs)
        loss = self.total(
            outputs.token_index, outputs.logprobs, outputs.entropy, outputs.logprobs_at_ids, outputs.sequences, sums
        )
        return {"loss": loss, "entropy": outputs.entropy.sum() / self.count}


def expected(model, batch, gradients=oracle.gradients):
    """Hugging Face's logprobs, metrics and gradients for `EverythingLoss`, from a model or its folder."""
    model = model if isinstance(model, torch.nn.Module) else oracle.load(model)
    logprobs, entropy, total = _oracle_loss(model, batch)
    return logprobs.detach(), {"loss": total.item(), "entropy": entropy.mean().item()}, gradients(model, total)


def _oracle_loss(model, batch):
    loss = EverythingLoss(batch)
    logprobs, distributions = oracle.scores(model, batch)
    at_ids = logprobs.new_zeros(len(logprobs), 0) if loss.ids is None else distributions.gather(1, loss.ids)
    sums = torch.stack([part.sum() for part in logprobs.split([int(s.trained.sum()) for s in batch.sequences])])
    entropy = oracle.entropy(distributions)
    return logprobs, entropy, loss.total(slice(None), logprobs, entropy, at_ids, slice(None), sums)


def adam_updates(folder, batch, updates, **settings):
    """Hugging Face's weights and Adam's moments, under their stored names, after plain updates on `EverythingLoss`."""
    model = oracle.load(folder)
    named = dict(model.named_parameters())
    adam = torch.optim.Adam(model.parameters(), **settings)
    for _ in range(updates):
        adam.zero_grad()
        _oracle_loss(model, batch)[2].backward()
        adam.step()
    moments = {kind: {name: adam.state[p][kind] for name, p in named.items()} for kind in ("exp_avg", "exp_avg_sq")}
    return {kind: oracle.as_stored(each) for kind, each in {"weight": model.state_dict(), **moments}.items()}


def new_trainer(
    folder,
    mesh,
    optim=OptimConfig(lr=0.0),
    dtype="auto",
    offload=False,
    saved=None,
    quant=None,
    calibration=None,
    seed=0,
    lora=None,
    replays=False,
    user_config=None,
    **train,
):
    from spmd_rl.trainer.megatron import Trainer

    model = find_model(ModelConfig(str(folder), dtype=dtype, router_replay=replays), lora=lora)
    quantization = None
    if quant is not None:
        quantization = Quantization(resolve(quant, model), quant.refresh_every, calibration)
    config = TrainConfig(**{"micro_batch_tokens": 64} | train)
    return Trainer(model, config, optim, mesh, seed, offload, saved, quantization, user_config)


def actual(trainer, batch, device="cpu"):
    """The trainer's counterpart of `expected`. It ends the update, so give the trainer a learning rate of 0."""
    logprobs = trainer.logprobs(batch).cpu()
    metrics = trainer.forward_backward(batch, EverythingLoss(batch, device), last=True)
    gradients = trainer.gradients()
    return logprobs, metrics | trainer.optim_step(), gradients


def run_all_settings(folder, parallel, batches, settings):
    with join(parallel) as mesh:
        trainers = (new_trainer(folder, mesh, **each) for each in settings)
        return [[actual(trainer, batch, mesh.device) for batch in batches] for trainer in trainers]


def assert_matches_oracle(folder, ranks, parallel, batches, settings, run=on_ranks, wanted=None):
    wanted = wanted or [expected(folder, batch) for batch in batches]
    for results in (
        each for rank in run(ranks, run_all_settings, folder, parallel, batches, settings) for each in rank
    ):
        for (logprobs, metrics, gradients), (hf_logprobs, hf_metrics, hf_gradients) in zip(
            results, wanted, strict=True
        ):
            assert logprobs.dtype == torch.float32
            torch.testing.assert_close(logprobs, hf_logprobs, atol=1e-4, rtol=0)
            assert {name: metrics[name] for name in hf_metrics} == pytest.approx(hf_metrics, rel=1e-4)
            oracle.assert_same_gradients(gradients, hf_gradients)
            norm = torch.stack([gradient.norm() for gradient in hf_gradients.values()]).norm()
            assert metrics["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)


def update_and_save(folder, layout, saved, saves, optim=OptimConfig(**ADAM, clip_grad=0), **options):
    """`saves` has the number of updates to make before each of its folders is written."""
    with join(ParallelConfig(**layout)) as mesh:
        trainer = new_trainer(folder, mesh, optim, saved=saved and saved / "state", **options)
        batch = mixed_batch()
        for out, updates in saves.items():
            for _ in range(updates):
                trainer.forward_backward(batch, EverythingLoss(batch, mesh.device), last=True)
                trainer.optim_step()
            (out / "state").mkdir(parents=True, exist_ok=True)
            trainer.save(out / "state")
        return trainer.logprobs(batch).cpu()


def stored(path):
    return {kind: dict(StoredWeights.of_checkpoint(path / "state", kind)) for kind in KINDS}
