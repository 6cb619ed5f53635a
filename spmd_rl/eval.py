"""Accuracy and pass@k of a model or a checkpoint. vLLM reads the weights from the disk; nothing is trained.

launch/run eval --model.name runs/grpo/hf --data.val test.jsonl --rollout.samples-per-prompt 8
"""

import contextlib
import dataclasses
import json
import math
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from spmd_rl.batch import Batch, Metrics
from spmd_rl.config import EvalConfig, check_options
from spmd_rl.config.models import REWARD
from spmd_rl.config.secrets import hiding_secrets_in_errors, without_secrets
from spmd_rl.errors import RunError, UsageError
from spmd_rl.inputs.identity import find_identity
from spmd_rl.inputs.prompts import PromptInputs, prepare_prompts
from spmd_rl.losses.pass_at_k import Estimate, pass_at
from spmd_rl.monitor.clock import Clock
from spmd_rl.monitor.thumbnails import write_thumbnails
from spmd_rl.plan.footprint import GIB, Footprint
from spmd_rl.plan.hardware import Memory, device_type, measure_memory, rank_count
from spmd_rl.rewards import built_in
from spmd_rl.rewards.score import Score
from spmd_rl.rollout.accounting import describe_missing, evaluation_metrics
from spmd_rl.rollout.collect import Rollouts
from spmd_rl.rollout.groups import Groups
from spmd_rl.run import cli
from spmd_rl.run.on_policy import with_subsets
from spmd_rl.run.session import Session
from spmd_rl.run.summary import describe_model, show_plan, show_prompts
from spmd_rl.storage.files import stamp, to_strict_json
from spmd_rl.storage.run_folder import EVALUATION, SAMPLES, RunFolder
from spmd_rl.system import distributed
from spmd_rl.system.cluster_check import check_cluster, check_same_inputs
from spmd_rl.system.distributed import Mesh
from spmd_rl.system.gc import importing
from spmd_rl.system.terminal import noise_to, say
from spmd_rl.system.watchdog import watching_ranks

FORMAT_VERSION = 1
_SCORED_TOKENS = 4096  # in a reward model's micro-batch, unless one sample has more

type Results = dict[str, Any]  # what eval.json holds


def options(args: list[str]) -> EvalConfig:
    """Read the options from flags, and from the recipe that they may name."""
    return cli.parse(EvalConfig, args, "eval")


@hiding_secrets_in_errors()
def evaluate(config: EvalConfig) -> Results | None:
    """Collective. Sample and score every row, write eval.json, and return what it holds. A dry run returns None."""
    try:
        validation = check_options(config).as_validation()
        if config.output_dir is not None and not config.dry_run:
            RunFolder(config.output_dir).check_usable(resumable=False)
        with prepare_prompts(validation) as inputs:
            _show_inputs(config, inputs)
            if config.dry_run:
                show_plan(validation, inputs, _room_for_reward_model(config, inputs))
                show_prompts(inputs)
                return None
            return _run(config, inputs)
    finally:
        distributed.release_gpu_memory()


def _show_inputs(config: EvalConfig, inputs: PromptInputs) -> None:
    say(f"model     {describe_model(inputs.model, config.as_validation())}")
    say(f"rows      {inputs.train.describe()}")
    if inputs.model.adapter is not None:
        say(f"lora      {inputs.model.adapter.describe()}")
    if config.reward.model:
        room = _room_for_reward_model(config, inputs)
        say(f"reward    {config.reward.model}, which takes {room / GIB:.3g} GiB of each rank before the KV cache does")
    inputs.train.warn()
    reward = _deciding_reward(config, inputs)
    say(f"correct   with `{reward}` at least {config.threshold:g} (--correct-by, --threshold)")


def _deciding_reward(config: EvalConfig, inputs: PromptInputs) -> str:
    """Name the reward that decides which samples are correct. Raises `UsageError` if there is none of that name."""
    names = list(inputs.scorer.names)
    if config.env.has_rewards:
        names.append("env")
    names.append("total")
    if config.reward.model:
        names.append("model")
    if config.correct_by is not None and config.correct_by not in names:
        raise UsageError(f"--correct-by {config.correct_by} is none of {', '.join(names)}")
    return config.correct_by or names[0]


def _run(config: EvalConfig, inputs: PromptInputs) -> Results:
    """Collective. Join the other ranks, take the folder, sample, and let the first rank report."""
    validation = config.as_validation()
    rows = {"--data.val" if config.data.val else "--data.train": (inputs.val or inputs.train).fingerprint}
    with contextlib.ExitStack() as stack:
        mesh = stack.enter_context(distributed.join(validation.parallel))
        mesh.barrier()  # every rank has checked the folder before any writes into it
        check_cluster(mesh)
        check_same_inputs(mesh, rows, lambda: find_identity(validation, inputs).across_nodes())
        folder = RunFolder(mesh.from_first(lambda: config.output_dir or _make_new_folder()))
        if mesh.rank == 0:
            stack.enter_context(folder.lock())
        stack.enter_context(watching_ranks(mesh, folder.log_file(mesh.rank)))
        stack.enter_context(noise_to(folder.log_file(mesh.rank)))
        groups = _sample(config, inputs, mesh)
        return mesh.from_first(lambda: _report(config, inputs, groups, folder))


def _sample(config: EvalConfig, inputs: PromptInputs, mesh: Mesh) -> Groups:
    """Collective. Sample and score as a training run's validation does, with a policy that has no optimizer."""
    validation = config.as_validation()
    clock = Clock(mesh.device)
    session = Session(validation, inputs, mesh, clock, lambda: _memory_for_generator(config, inputs, mesh))
    session.plan = dataclasses.replace(session.plan, micro_batch_tokens=_SCORED_TOKENS)

    def run_reward_model(batch: Batch) -> Tensor:
        with session.running(REWARD) as model:
            return model.values(batch)

    if mesh.rank % inputs.engine.tp == 0:  # the reward workers start while the model loads
        inputs.scorer.warm_up()
    session.load(as_quantized=config.quantized)
    judging = run_reward_model if config.reward.model else None
    groups = Rollouts(validation, inputs, session.generating, mesh, clock, None, judging).validation(0)
    assert groups is not None
    return groups


def _memory_for_generator(config: EvalConfig, inputs: PromptInputs, mesh: Mesh) -> Memory:
    """Collective. Measure the memory, less what a reward model needs: it stays on the device beside the generator."""
    if not config.reward.model:
        return measure_memory(mesh)
    with importing():
        from spmd_rl.trainer.megatron import connect  # noqa: PLC0415 - nothing else here needs Megatron
    connect(mesh, any(extra.model.experts for extra in inputs.extra_models))
    memory = measure_memory(mesh)
    room = _room_for_reward_model(config, inputs)
    if room >= memory.free:
        raise UsageError(
            f"--reward.model needs {room / GIB:.1f} GiB on each rank, but {memory.free / GIB:.1f} GiB are free; "
            "raise --parallel.tp"
        )
    return dataclasses.replace(memory, free=memory.free - room)


def _room_for_reward_model(config: EvalConfig, inputs: PromptInputs) -> int:
    """Estimate the bytes of its weights and of one micro-batch. A forward pass keeps no more than a recomputed one."""
    if not config.reward.model:
        return 0
    validation = config.as_validation()
    (extra,) = inputs.extra_models
    footprint = Footprint(extra.model, inputs.workload, validation, rank_count(validation), device_type(validation))
    tokens = max(_SCORED_TOKENS, inputs.workload.largest_sample)
    return int(footprint.weights + footprint.micro_batch_bytes(tokens, recompute=True))


def _report(config: EvalConfig, inputs: PromptInputs, groups: Groups, folder: RunFolder) -> Results:
    """Print the results, write them and the samples into the folder, and return them."""
    correct = _mark_correct(config, inputs, groups)
    estimates = _estimate_pass_rates(config, correct)
    for name, estimate in estimates.items():
        if name != "pass@1":  # which is the accuracy
            say(f"{name:9} {estimate.value:.3f}  (95% interval {estimate.low:.3f} to {estimate.high:.3f})")
    overall, by_subset = evaluation_metrics(groups)
    say(f"reward    {overall['reward/mean']:.3f} over {len(groups.prompts)} rows x {groups.size} samples")
    for name, subset in groups.subsets().items():
        accuracy = float(_mark_correct(config, inputs, subset).mean())
        by_subset[name]["accuracy"] = accuracy
        say(f"          {name}: accuracy {accuracy:.3f} over {len(subset.prompts)} rows")
    _warn_of_lost_samples(groups, overall)

    results = stamp(FORMAT_VERSION) | {
        "rows": len(groups.prompts),
        "dropped_rows": inputs.train.dropped.total(),
        **{name: dataclasses.asdict(estimate) for name, estimate in estimates.items()},
        "metrics": with_subsets(overall, by_subset),
        "options": json.loads(json.dumps(without_secrets(dataclasses.asdict(config)))),
    }
    marked = zip(groups.records(inputs.tokenizer), correct.ravel().tolist(), strict=True)
    try:
        write_thumbnails(folder.path, groups.batch.sequences)
        folder.append(SAMPLES, 0, (record | {"correct": is_correct} for record, is_correct in marked))
        (folder.path / EVALUATION).write_text(json.dumps(to_strict_json(results), indent=1) + "\n")
    except OSError as error:
        raise RunError(f"could not write into {folder.path}: {error}") from None
    say(f"saved     {folder.path / EVALUATION}")
    return results


def _mark_correct(config: EvalConfig, inputs: PromptInputs, groups: Groups) -> NDArray[np.bool_]:
    """Return [rows, samples]. Without --correct-by, the first function that applies to a sample's row decides."""
    correct = []
    for index, (score, sample) in enumerate(zip(groups.scores, groups.samples, strict=True)):
        functions = inputs.scorer.names_for(groups.prompts[index // groups.size].row)
        deciding = config.correct_by or _find_deciding_part(score, functions)
        reward = score.total if deciding == "total" else score.parts[deciding]
        is_failure = sample.has_failed and config.env.has_rewards and deciding in ("env", "total")
        correct.append(reward >= config.threshold and not is_failure and not math.isnan(score.total))
    return np.reshape(correct, (-1, groups.size))


def _find_deciding_part(score: Score, functions: list[str]) -> str:
    """A user's function that returns None does not apply. A built-in one that cannot read its row's answer does."""
    for name in functions:
        if name in built_in.NAMES or not math.isnan(score.parts[name]):
            return name
    return "env" if "env" in score.parts else "total"


def _estimate_pass_rates(config: EvalConfig, correct: NDArray[np.bool_]) -> dict[str, Estimate]:
    samples: int = correct.shape[1]
    powers_of_two = [2**exponent for exponent in range(samples.bit_length())]
    ks = config.k or (*powers_of_two, samples)
    estimates = {"accuracy": pass_at(1, correct)}
    for k in sorted({1, *ks}):
        estimates[f"pass@{k}"] = pass_at(k, correct)
    return estimates


def _warn_of_lost_samples(groups: Groups, metrics: Metrics) -> None:
    if metrics["reward/missing"]:
        say(f"warning: {describe_missing(groups)}, and as wrong")
    if metrics.get("env/failed"):
        say(f"warning: {metrics['env/failed']:.1%} of the episodes failed: they met a limit, timed out, died or raised")
    if metrics["completion/truncated"]:
        say(f"warning: {metrics['completion/truncated']:.1%} of the samples were cut off (--rollout.max-new-tokens)")


def _make_new_folder() -> str:
    parent = Path("runs/eval")
    try:
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))
    except OSError as error:
        raise UsageError(f"cannot make a folder in runs/eval ({error.strerror}); pass --output-dir") from None
    folder.chmod(parent.stat().st_mode)  # mkdtemp makes it private
    return str(parent / folder.name)


if __name__ == "__main__":
    cli.run(lambda: evaluate(options(sys.argv[1:])))
