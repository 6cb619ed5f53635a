"""GRPO: sample a group of completions for each prompt, and move towards those that beat their group.

    launch/run grpo                                   the quick start
    torchrun --nproc-per-node 8 -m spmd_rl.grpo --recipe gsm8k

Every rank runs this program, and every call in `step` is collective. Heavy imports are inside the functions,
so that --help and bad options are answered at once, and bad data before Megatron and vLLM are imported.
"""

import sys
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from spmd_rl import cli
from spmd_rl.config import GRPOConfig, MismatchConfig, checked
from spmd_rl.errors import RunError
from spmd_rl.folder import RunFolder
from spmd_rl.stopping import Stop
from spmd_rl.terminal import say

if TYPE_CHECKING:
    from spmd_rl.batch import Metrics
    from spmd_rl.inputs import Inputs
    from spmd_rl.run import Run


class GRPO:
    def __init__(self, config: GRPOConfig, inputs: "Inputs", run: "Run") -> None:
        if run.mesh.rank % inputs.workload.engine.tp == 0:
            inputs.scorer.warm_up()
        with run.clock.phase("import"):
            from spmd_rl.colocation import Colocation
            from spmd_rl.rollout import Rollouts

        self.config, self.inputs, self.run = config, inputs, run
        self.models = Colocation(inputs.model, inputs.workload, inputs.stop_ids, config.rollout.cuda_graphs, run)
        self.rollouts = Rollouts(config, inputs, self.models, run)

    def step(self, number: int) -> "Metrics":
        from spmd_rl.advantages import group_advantages
        from spmd_rl.losses import Experience, PolicyLoss

        config, trainer, reference = self.config, self.models.trainer, self.models.reference
        groups = self.rollouts.collect(number)
        advantages = group_advantages(groups.rewards, config.advantage)
        self.run.log_samples(number, self.rollouts.records(groups, advantages))

        metrics: Metrics = defaultdict(float, groups.metrics())
        with self.models.training():
            experience = Experience.of(groups.batch, advantages, groups.logprobs, self.run.mesh.device)
            if config.updates_per_step > 1:  # a single update's own forward pass gives the old logprobs
                experience = experience.with_old_logprobs(trainer.logprobs(groups.batch))
            if reference is not None:
                experience = experience.with_reference_logprobs(reference.logprobs(groups.batch))
            for part in experience.split(config.updates_per_step):
                terms = trainer.forward_backward(part.batch, PolicyLoss(part, config.loss), last=True)
                _stop_on_mismatch(number, terms, config.mismatch)
                update = trainer.optim_step()
                for name, value in terms.items():  # means over the tokens of the whole step
                    metrics[name] += value * part.batch.token_count / groups.batch.token_count
                metrics["grad_norm"] += update["grad_norm"] / config.updates_per_step
                metrics["skipped_updates"] += update["skipped_updates"]
                metrics["lr"] = update["lr"]

        metrics["reward/no_signal"] = float((advantages == 0).all(1).mean())
        metrics["zero_advantage_fraction"] = float((advantages == 0).mean())
        metrics["weights/shared_fraction"] = self.models.generator.shared_fraction()
        _warn(metrics, config)
        return dict(metrics)

    def validate(self, steps_done: int) -> "Metrics":
        return self.rollouts.validate(steps_done)

    def write_state(self, folder: Path) -> None:
        self.models.trainer.save(folder)  # the rows and the seeds follow from the step's number

    def write_model_files(self, folder: Path) -> None:
        self.inputs.write_model_files(folder)

    def write_weights(self, folder: Path) -> None:
        self.models.trainer.save_hf(folder)


def _stop_on_mismatch(step: int, terms: "Metrics", limits: MismatchConfig) -> None:
    if limits.stop is not None and not terms["mismatch/capped_prob_error"] <= limits.stop:  # true for NaN too
        raise RunError(
            f"the mismatch at step {step} is {terms['mismatch/mult_prob_error']:.6g}, above --mismatch.stop "
            f"{limits.stop}: the trainer and the generator give the sampled tokens different probabilities, so "
            "the update would be for another policy than the one that was sampled. Either the weights have "
            "diverged (lower --optim.lr), or the two compute different models. The update was not applied."
        )


def _warn(metrics: "Metrics", config: GRPOConfig) -> None:
    if not (error := metrics["mismatch/mult_prob_error"]) <= config.mismatch.warn:
        say(f"warning: the trainer/generator mismatch is {error:.6g}, above --mismatch.warn {config.mismatch.warn}")
    if count := metrics["skipped_updates"]:
        say(f"warning: skipped {count:.0f} update(s) whose gradient was not finite")
    if count := metrics["reward/timeouts"]:
        say(f"warning: {count:.0f} rewards timed out (--reward.timeout), and their samples got no advantage")
    elif metrics["reward/missing"] == config.rollout.prompts_per_step * config.rollout.samples_per_prompt:
        say("warning: no reward function applied to any sample of this step")


def train(config: GRPOConfig) -> None:
    """Collective. A whole run, from checking its inputs to writing the final model."""
    stop = Stop(checked(config).checkpoint.time_limit)
    if not config.dry_run:
        RunFolder(config.output_dir).check_usable()
    from spmd_rl.inputs import checked_inputs, show_dry_run
    from spmd_rl.loop import run_loop
    from spmd_rl.run import started

    with checked_inputs(config) as inputs:
        if config.dry_run:
            show_dry_run(config, inputs)
            return
        with started("grpo", config, inputs.identity()) as run:
            if run is not None:
                run_loop(GRPO(config, inputs, run), run, config.val.every, stop)


def options(args: list[str]) -> GRPOConfig:
    return cli.parse(GRPOConfig, args, "grpo", quick_start="quickstart")


if __name__ == "__main__":
    cli.run(lambda: train(options(sys.argv[1:])))
