"""GRPO: sample a group of completions for each prompt, and move towards those that beat their group.

    launch/run grpo                                   the quick start
    torchrun --nproc-per-node 8 -m spmd_rl.grpo --recipe gsm8k

Every rank runs this program, and every call in `step` is collective.
"""

import math

import numpy as np

from spmd_rl.batch import Batch, Metrics
from spmd_rl.config import GRPOConfig
from spmd_rl.losses import PolicyLoss
from spmd_rl.losses.advantages import group_advantages, has_signal, overlong_penalties
from spmd_rl.losses.base import FRESH
from spmd_rl.rollout.groups import Groups
from spmd_rl.run.algorithm import OnPolicy
from spmd_rl.system.terminal import say


class GRPO(OnPolicy):
    name, Config = "grpo", GRPOConfig
    config: GRPOConfig

    def step(self, number: int) -> Metrics:
        config, trainer, reference = self.config, self.trainer, self.models.frozen.get("reference")
        groups, sampled = self._groups(number)
        batch, scored = self._with_advantages(groups)
        self.log_samples(number, groups, batch.per_sequence["advantages"])
        losses, updates = [], []
        with self.models.training():
            if config.updates_per_step > 1:  # a single update's own forward pass gives the old logprobs
                batch = batch.with_per_token(old_logprobs=trainer.logprobs_on_host(batch))
            if reference is not None:
                batch = batch.with_per_token(reference_logprobs=reference.logprobs_on_host(batch))
            for part in batch.split(config.updates_per_step):
                loss = PolicyLoss(part, config.loss, self.run.mesh.device, config.rollout.max_new_tokens)
                terms = trainer.forward_backward(part, loss, last=True)
                self.check_mismatch(number, terms)
                losses.append((terms, part.token_count / max(batch.token_count, 1)))
                updates.append(trainer.optim_step())
        return self.finish_step(sampled | scored | _over_the_step(losses, updates))

    def _groups(self, number: int) -> tuple[Groups, Metrics]:
        """The groups to train on, and metrics of all that were sampled."""
        wanted, most = self.config.rollout.prompts_per_step, self.config.advantage.sampling_rounds
        groups, rounds = self.rollouts.collect(number), 1
        while rounds < most and has_signal(groups.rewards).sum() < wanted:
            groups, rounds = groups + self.rollouts.collect(number, rounds), rounds + 1
        useful = has_signal(groups.rewards)
        metrics = groups.metrics() | {"reward/no_signal": float(1 - useful.mean())}
        if most == 1:
            return groups, metrics
        if (found := min(int(useful.sum()), wanted)) < wanted:
            say(f"warning: {rounds} rounds (--advantage.sampling-rounds) gave {found} of {wanted} groups with a signal")
        fewest = math.ceil(self.config.updates_per_step / groups.size)  # for a sample in each update
        kept = sorted((~useful).argsort(stable=True)[: max(found, fewest)])
        return groups.select(kept), metrics | {"sampling/rounds": rounds, "sampling/groups": found}

    def _with_advantages(self, groups: Groups) -> tuple[Batch, Metrics]:
        overlong = self.config.overlong
        penalties = overlong_penalties(groups.spans, self.config.rollout.max_new_tokens, overlong)
        advantages = group_advantages(groups.rewards + penalties.reshape(-1, groups.size), self.config.advantage)
        metrics = {"zero_advantage_fraction": float(np.mean(advantages == 0))}
        if overlong.buffer:
            metrics["reward/overlong"] = float(penalties.mean())
        left_out = groups.truncated & overlong.filter
        return groups.batch.with_per_sequence(advantages=advantages.ravel(), left_out=left_out), metrics


def _over_the_step(losses: list[tuple[Metrics, float]], updates: list[Metrics]) -> Metrics:
    """Each update's terms count by its share of the step's tokens, and its mismatch by that of the fresh ones."""
    means = {name: sum(terms[name] * share for terms, share in losses) for name in losses[0][0]}
    for name in (name for name in means if name.startswith("mismatch/") and FRESH in means):
        total = sum(terms[name] * terms[FRESH] * share for terms, share in losses)
        means[name] = total / means[FRESH] if means[FRESH] else math.nan
    return means | {
        "grad_norm": sum(update["grad_norm"] / len(updates) for update in updates),
        "skipped_updates": sum(update["skipped_updates"] for update in updates),
        "lr": updates[-1]["lr"],
    }


options, train = GRPO.options, GRPO.train

if __name__ == "__main__":
    GRPO.main()
