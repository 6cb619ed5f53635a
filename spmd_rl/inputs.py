"""Everything that a sampling run reads and checks before any model is loaded."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from spmd_rl.compat import versions
from spmd_rl.config import GRPOConfig
from spmd_rl.data.prompts import PromptSet, load_prompts
from spmd_rl.distributed import launched_ranks
from spmd_rl.errors import UsageError
from spmd_rl.hf_folder import write_config
from spmd_rl.memory import GIB, Workload, free_bytes, plan_memory
from spmd_rl.parallelism import check_layout, describe_layout, engine_layout
from spmd_rl.pretrained import Pretrained, StoredWeights
from spmd_rl.rewards.scorer import Scorer
from spmd_rl.terminal import say
from spmd_rl.tokenizer import Tokenizer

_ROWS_SHOWN = 3


@dataclass(frozen=True)
class Inputs:
    model: Pretrained
    tokenizer: Tokenizer
    stop_ids: list[int]
    train: PromptSet
    val: PromptSet | None
    scorer: Scorer
    workload: Workload

    def identity(self) -> dict[str, str]:
        """Fingerprints of what cannot change when a run is resumed."""
        return {"--model.name": self.model.fingerprint(), "--data.train": self.train.fingerprint}

    def write_model_files(self, folder: Path) -> None:
        """All of a Hugging Face folder but its weights."""
        write_config(self.model, folder)
        self.tokenizer.save(folder)


@contextlib.contextmanager
def checked_inputs(config: GRPOConfig) -> Iterator[Inputs]:
    """Read and describe the inputs, or raise `UsageError`. The reward workers live as long as this context."""
    for package in versions.PATCHED:
        versions.require(package)
    rollout, ranks, model = config.rollout, _ranks(config), Pretrained.find(config.model)
    check_layout(model, config.parallel, ranks)
    layout = engine_layout(model, config.parallel, rollout, ranks)
    tokenizer = Tokenizer(model, config.data.thinking)

    limit = model.context_length - rollout.max_new_tokens
    if limit < 1:
        raise UsageError(
            f"--rollout.max-new-tokens {rollout.max_new_tokens} leaves no room for a prompt "
            f"in the model's context of {model.context_length} tokens"
        )
    reading = config.data, tokenizer, min(limit, config.data.max_prompt_tokens or limit), model.config.vocab_size
    train = load_prompts(config.data.train or "", *reading)
    val = load_prompts(config.data.val, *reading, validation=True) if config.data.val else None
    sets = [train, val] if val else [train]

    engines = ranks // layout.tp
    samples = -(-rollout.prompts_per_step * rollout.samples_per_prompt // engines)
    prompts = -(-samples // rollout.samples_per_prompt) + (rollout.prompts_per_step % engines > 0)
    longest = max(each.longest for each in sets)
    workload = Workload(prompts, samples, longest, rollout.max_new_tokens, config.loss.kl_coef > 0, layout)
    with Scorer(config.reward, layout.tp) as scorer:
        for each in sets:
            scorer.check([prompt.row for prompt in each.prompts])
        if not config.dry_run:
            StoredWeights(model.weight_files)  # fetches them, and refuses a file that is cut short
        inputs = Inputs(
            model, tokenizer, [] if rollout.ignore_eos else tokenizer.stop_ids(), train, val, scorer, workload
        )
        _describe(config, inputs)
        yield inputs


def show_dry_run(config: GRPOConfig, inputs: Inputs) -> None:
    """The memory plan for this machine, and the first rows as the model would see them."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        free = free_bytes(device)
        plan = plan_memory(inputs.model, inputs.workload, config, _ranks(config), device.type, free)
        say(f"memory    {free / GIB:.1f} GiB free: {plan.describe()}")
    except UsageError as error:  # the real run may well be on another machine
        say(f"memory    not on this machine: {error}")
    say(f"weights   {inputs.workload.engine.describe()}")
    lengths = np.percentile([len(prompt.ids) for prompt in inputs.train.prompts], [50, 90, 99], method="higher")
    say("prompts   median {} tokens, 90% up to {}, 99% up to {}".format(*lengths))
    for prompt in inputs.train.prompts[:_ROWS_SHOWN]:
        say(f"\n--- {prompt.row.place} ({len(prompt.ids)} tokens)\n{prompt.text}")


def _ranks(config: GRPOConfig) -> int:
    return config.fewest_ranks if config.dry_run else launched_ranks()


def _describe(config: GRPOConfig, inputs: Inputs) -> None:
    rollout, model = config.rollout, inputs.model
    kind = "GPU" if torch.cuda.is_available() else "CPU"
    weights = f"{'random ' * config.model.random_init}{str(model.dtype).removeprefix('torch.')} weights"
    layout = describe_layout(config.parallel, _ranks(config))
    say(f"model     {config.model.name}, {weights}, on {kind} ranks as {layout}")
    say(f"train     {inputs.train.describe()}")
    if inputs.val:
        say(f"val       {inputs.val.describe()}")
    say(
        f"steps     {config.steps} of {rollout.prompts_per_step} prompts x {rollout.samples_per_prompt} samples "
        f"of up to {rollout.max_new_tokens} tokens, in {config.updates_per_step} update(s) each; "
        f"{config.steps * rollout.prompts_per_step / len(inputs.train.prompts):.3g} epochs"
    )
    if len(inputs.train.prompts) < rollout.prompts_per_step:
        say(
            f"warning: there are {len(inputs.train.prompts)} training rows for {rollout.prompts_per_step} prompts "
            "a step (--rollout.prompts-per-step), so rows repeat within a step"
        )
