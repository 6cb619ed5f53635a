"""What a run prints of its inputs before it loads a model, and what a dry run adds: the plan and the first rows."""

import itertools

import numpy as np

from spmd_rl.batch import Picture, Sequence
from spmd_rl.config import AlgorithmConfig, RunConfig, with_steps
from spmd_rl.data.prompts import Prompt
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.inputs.common import RunInputs
from spmd_rl.inputs.examples import ExampleInputs
from spmd_rl.inputs.prompts import PromptInputs, row_columns
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.targets import modules_without_peft_support
from spmd_rl.plan.fast_paths import choose_fast_paths
from spmd_rl.plan.footprint import GIB, Footprint
from spmd_rl.plan.hardware import device_type, rank_count
from spmd_rl.plan.layout import describe_layout
from spmd_rl.plan.towers import TowerFootprint
from spmd_rl.quant.scheme import describe_counts
from spmd_rl.rewards.functions import Call
from spmd_rl.rewards.graders import gold_answer
from spmd_rl.run.towers import describe_tower
from spmd_rl.run.verdict import show_verdict
from spmd_rl.storage.run_folder import RunFolder
from spmd_rl.system.terminal import say

_ROWS_SHOWN = 3
_ANSWER_SHOWN = 1000  # characters, from its end


def describe_model(model: Pretrained, config: RunConfig) -> str:
    weights = str(model.dtype).removeprefix("torch.")
    if model.options.random_init:
        weights = f"random {weights}"
    device = "GPU" if device_type(config) == "cuda" else "CPU"
    layout = describe_layout(config.parallel, rank_count(config))
    return f"{model.options.name}, {weights} weights, on {device} ranks as {layout}"


def _name_with_adapter(model: Pretrained) -> str:
    adapter = model.merged_adapter or model.adapter
    if adapter is None or not adapter.source:
        return model.options.name
    return f"{model.options.name}, with the adapter {adapter.source}"


def show_inputs(config: RunConfig, inputs: RunInputs) -> None:
    """Print the models and the rows."""
    policy = inputs.model
    say(f"model     {describe_model(policy, config)}")
    if inputs.workload.picture_tokens:
        say(f"vision    {describe_tower(policy)}")
    if policy.adapter is not None:
        say(f"lora      {policy.adapter.describe()}")
        modules = modules_without_peft_support(policy, {factor.module for factor in policy.adapter.factors()})
        if modules:
            say(f"warning: PEFT cannot load an adapter on this family's {' or '.join(modules)}; hf/ will have it")
    for extra in inputs.extra_models:
        if extra.model is not policy:
            say(f"{extra.role:9} {_name_with_adapter(extra.model)}")
    say(f"train     {inputs.train.describe()}")
    if inputs.val:
        say(f"val       {inputs.val.describe()}")
    inputs.train.warn()
    if inputs.val:
        inputs.val.warn()


def show_steps(config: RunConfig, row_count: int, step: str, size_flag: str) -> None:
    """Print the length of the run. `step` says in words what one step is, and `size_flag` sets its number of rows."""
    is_resumed = not (config.dry_run or config.rehearse) and RunFolder(config.output_dir).checkpoints.paths()
    if not is_resumed:  # a resumed run counts its steps once it has read its checkpoint
        steps = with_steps(config, row_count).steps
        say(f"steps     {steps}, each of {step}; {steps * config.rows_per_step / row_count:.3g} epochs")
    if row_count < config.rows_per_step:
        say(
            f"warning: there are {row_count} training rows for {config.rows_per_step} a step ({size_flag}), "
            "so rows repeat within a step"
        )


def show_destinations(config: RunConfig) -> None:
    """Print what the run sends off this machine, since a recipe may have turned that on."""
    if config.log.wandb is not None:
        say(f"sends     options, metrics and logged samples to W&B's project {config.log.wandb} (--log.wandb)")
    if config.hub.push:
        access = "private" if config.hub.private else "possibly public"
        say(f"sends     the final model to the Hub's {access} repository {config.hub.push} (--hub.push)")


def show_plan(config: AlgorithmConfig, inputs: RunInputs, reserved: int = 0) -> None:
    """Print the memory plan for ranks with only `reserved` bytes in use, and the rows' lengths."""
    device = device_type(config)
    ranks = rank_count(config)
    footprint = Footprint(inputs.model, inputs.workload, config, ranks, device)
    if config.trains_policy:
        sizes = {"weights": footprint.weights, "gradients": footprint.grads, "optimizer": footprint.optimizer}
    else:
        sizes = {"weights": footprint.streamed}
    towers = TowerFootprint(inputs.model, inputs.workload, config, ranks, device)
    if towers.weights:
        sizes["vision towers"] = towers.weights + towers.grads + towers.optimizer
    parts = ", ".join(f"{name} {size / GIB:.3g} GiB" for name, size in sizes.items())
    say(f"estimate  the policy on each rank: {parts}")

    show_verdict(config, inputs, reserved)
    if inputs.quantization is not None:
        say(f"quant     {describe_counts(inputs.quantization.scheme.counts())}")
    if inputs.workload.engine is not None:
        say(f"weights   {inputs.workload.engine.describe()}")
    sampling = config.generator_options
    fast_paths = choose_fast_paths(
        inputs.model,
        device,
        inputs.workload.engine,
        cuda_graphs=sampling is not None and sampling.cuda_graphs,
        reads_pictures=inputs.workload.picture_tokens > 0,
        has_trainer=config.trains_policy,
    )
    say(fast_paths.describe())
    median, most, nearly_all = np.percentile(inputs.train.lengths, [50, 90, 99], method="higher")
    say(f"lengths   median {median} tokens, 90% up to {most}, 99% up to {nearly_all}")


def show_prompts(inputs: PromptInputs) -> None:
    """Print what the rewards make of a reply to the first prompt, and the first prompts as the model would see them."""
    if inputs.scorer.names:
        _show_trial_rewards(inputs, inputs.train[0])
    for prompt in itertools.islice(inputs.train, _ROWS_SHOWN):
        say(f"\n--- row {prompt.row.index + 1} {_describe_prompt(inputs, prompt)}")


def _show_trial_rewards(inputs: PromptInputs, prompt: Prompt) -> None:
    reply = gold_answer(prompt.row.fields) or "I do not know."
    say(f"trial     the reply {reply[-60:]!r} to row {prompt.row.index + 1}")
    reply_ids = inputs.tokenizer.encode([reply], [True])
    call = Call(prompt.content, row_columns(inputs.train, prompt), [reply], reply_ids, 0, 1)
    for line in inputs.scorer.trials(call, prompt.row):
        say(line)


def _describe_prompt(inputs: PromptInputs, prompt: Prompt) -> str:
    if not prompt.text:
        return "(the environment writes the prompt)"
    text = f"({_count_tokens(len(prompt.ids), prompt.pictures)}; what is sampled within [[ ]] is trained)\n"
    text += inputs.tokenizer.decode(prompt.ids.tolist(), special=True)
    text += f"[[up to {inputs.workload.new_tokens} tokens]]"
    answer = gold_answer(prompt.row.fields)
    if answer:
        text += f"\nanswer: {answer.strip()[-_ANSWER_SHOWN:]}"
    return text


def _count_tokens(count: int, pictures: tuple[Picture, ...]) -> str:
    if not pictures:
        return f"{count} tokens"
    sizes = ", ".join(f"{picture.source.size[0]} x {picture.source.size[1]}" for picture in pictures)
    return f"{count} tokens, {sum(picture.tokens for picture in pictures)} of them for pictures of {sizes}"


def show_examples(inputs: ExampleInputs) -> None:
    """Print the first rows as the model would see them."""
    for example in itertools.islice(inputs.train, _ROWS_SHOWN):
        titles = [f"row {example.index + 1}"]
        if len(example.sequences) == 2:
            titles = [f"{titles[0]}, chosen", f"{titles[0]}, rejected"]
        for title, sequence in zip(titles, example.sequences, strict=True):
            counts = _count_tokens(len(sequence.tokens), sequence.pictures)
            counts += f"; the {sequence.trained.sum()} within [[ ]] are trained"
            say(f"\n--- {title} ({counts})\n{_mark_trained_text(inputs.tokenizer, sequence)}")


def _mark_trained_text(tokenizer: Tokenizer, sequence: Sequence) -> str:
    changes = np.flatnonzero(np.diff(sequence.trained)) + 1
    text = ""
    for number, tokens in enumerate(np.split(sequence.tokens, changes)):
        piece = tokenizer.decode(tokens.tolist(), special=True)
        is_trained = number % 2 == 1  # the pieces alternate, and the first is never trained
        text += f"[[{piece}]]" if is_trained else piece
    return text
