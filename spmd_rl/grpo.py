"""GRPO: sample a group of completions for each prompt, and move towards those that beat their group.

    launch/run grpo                                   the quick start
    torchrun --nproc-per-node 8 -m spmd_rl.grpo --recipe gsm8k

Every rank runs this program, and every call in `step` is collective.
"""

import math
from collections import defaultdict
from typing import TYPE_CHECKING

from spmd_rl.config import GRPOConfig
from spmd_rl.run.algorithm import OnPolicy
from spmd_rl.system.terminal import say

if TYPE_CHECKING:
    from spmd_rl.batch import Metrics
    from spmd_rl.rollout.groups import Groups


class GRPO(OnPolicy):
    name, Config, quick_start = "grpo", GRPOConfig, "quickstart"
    config: GRPOConfig

    def step(self, number: int) -> "Metrics":
        from spmd_rl.losses import PolicyLoss
        from spmd_rl.losses.advantages import group_advantages, overlong_penalties

        config, trainer, reference = self.config, self.trainer, self.models.frozen.get("reference")
        groups, metrics = self._groups(number)
        penalties = overlong_penalties(groups.spans, config.rollout.max_new_tokens, config.overlong)
        advantages = group_advantages(groups.rewards + penalties.reshape(-1, groups.size), config.advantage)
        self.log_samples(number, groups, advantages)

        metrics = defaultdict(float, metrics | {"zero_advantage_fraction": float((advantages == 0).mean())})
        if config.overlong.buffer:
            metrics["reward/overlong"] = float(penalties.mean())
        batch = groups.batch.with_per_sequence(advantages=advantages.ravel())
        if config.overlong.filter:
            batch = batch.with_per_sequence(left_out=groups.truncated)
        with self.models.training():
            if config.updates_per_step > 1:  # a single update's own forward pass gives the old logprobs
                batch = batch.with_per_token(old_logprobs=trainer.logprobs(batch).cpu().numpy())
            if reference is not None:
                batch = batch.with_per_token(reference_logprobs=reference.logprobs(batch).cpu().numpy())
            for part in batch.split(config.updates_per_step):
                loss = PolicyLoss(part, config.loss, self.run.mesh.device, config.rollout.max_new_tokens)
                terms = trainer.forward_backward(part, loss, last=True)
                self.check_mismatch(number, terms, part.token_count)
                update = trainer.optim_step()
                for name, value in terms.items():  # means over the tokens of the whole step
                    metrics[name] += value * part.token_count / max(batch.token_count, 1)
                metrics["grad_norm"] += update["grad_norm"] / config.updates_per_step
                metrics["skipped_updates"] += update["skipped_updates"]
                metrics["lr"] = update["lr"]
        return self.finish_step(dict(metrics))

    def _groups(self, number: int) -> tuple["Groups", "Metrics"]:
        """The groups to train on, and metrics of all that were sampled."""
        from spmd_rl.losses.advantages import has_signal

        wanted, most = self.config.rollout.prompts_per_step, self.config.advantage.sampling_rounds
        groups, rounds = self.rollouts.collect(number), 1
        while rounds < most and has_signal(groups.rewards).sum() < wanted:
            groups, rounds = groups + self.rollouts.collect(number, rounds), rounds + 1
        useful = has_signal(groups.rewards)
        metrics = groups.metrics() | {"reward/no_signal": float(1 - useful.mean())}
        if most == 1:
            return groups, metrics
        if (found := int(useful.sum())) < wanted:
            say(f"warning: {rounds} rounds (--advantage.sampling-rounds) gave {found} of {wanted} groups with a signal")
        count = max(
            min(found, wanted), math.ceil(self.config.updates_per_step / groups.size)
        )  # a sample for each update
        kept = sorted((~useful).argsort(stable=True)[:count])
        return groups.select(kept), metrics | {"sampling/rounds": rounds, "sampling/groups": min(found, wanted)}


options, train = GRPO.options, GRPO.train

if __name__ == "__main__":
    GRPO.main()
