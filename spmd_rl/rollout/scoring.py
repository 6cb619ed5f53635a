"""From a complete group to its scores, for training, validation and `eval` alike."""

import math
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from spmd_rl.batch import Batch, Sequence
from spmd_rl.config import OnPolicyConfig
from spmd_rl.data.dataset import Dataset
from spmd_rl.data.prompts import Prompt
from spmd_rl.envs.thoughts import opens_thought
from spmd_rl.errors import SharedError, UsageError
from spmd_rl.inputs.prompts import PromptInputs, row_columns
from spmd_rl.rewards.functions import Call
from spmd_rl.rewards.model import question_of
from spmd_rl.rewards.score import Score
from spmd_rl.rollout.sample import Group, Sample, samples_of

type Judging = Callable[[Batch], Tensor]  # the reward model's score of each sequence; collective
type PendingScores = Callable[[], list[Score]]  # waits for the scores of a group's samples


def score_group(
    group: Group, source: Dataset[Prompt], inputs: PromptInputs, config: OnPolicyConfig, steps_done: int
) -> PendingScores:
    """Hand a complete group to the reward functions, which work in other processes while the engine goes on.

    The scores have the parts of those functions and of the environment. No function sees a sample without a turn.
    """
    tokenizer = inputs.tokenizer
    played = [sample for sample in group.samples if sample.turns]
    last_contexts = [sample.contexts[sample.last_context] for sample in played]
    call = Call(
        prompt=group.prompt.content,
        columns=row_columns(source, group.prompt),
        texts=[tokenizer.decode_reply(context.last_turn) for context in last_contexts],
        ids=[sample.sampled_tokens.tolist() for sample in played],
        step=steps_done,
        steps=config.steps,
        open_thoughts=tuple(opens_thought(context.before_last_turn, tokenizer) for context in last_contexts),
    )
    if inputs.pool is not None:
        call = replace(call, episodes=[(sample.dialogue.first_messages, sample.dialogue.messages) for sample in played])
    wait_for_functions = inputs.scorer.submit(call, group.prompt.row)

    def wait_for_scores() -> list[Score]:
        function_scores = iter(wait_for_functions())
        scores = []
        for sample in group.samples:
            score = next(function_scores) if sample.turns else inputs.scorer.blank()
            if config.env.has_rewards:
                score = with_env_reward(score, sample)
            scores.append(score)
        return scores

    return wait_for_scores


def with_env_reward(score: Score, sample: Sample) -> Score:
    """Add the environment's part. A failed episode loses what it had so far, and gets its part from `settle_scores`."""
    if sample.has_failed:
        return score.plus("env", None)
    return score.plus("env", sample.env_reward)


def add_reward_model(groups: list[Group], judging: Judging, inputs: PromptInputs, weight: float) -> None:
    """Collective. Add the reward model's part to the groups' scores. A sample that is too long for it has no reward."""
    sequences: list[Sequence | None] = []
    try:
        for group in groups:
            sequences += [_read_for_reward_model(sample, group.prompt, inputs) for sample in group.samples]
    except UsageError as error:
        raise SharedError(str(error)) from None
    batch = Batch(tuple(sequence for sequence in sequences if sequence is not None))
    rewards = iter(judging(batch).tolist())
    for sample, sequence in zip(samples_of(groups), sequences, strict=True):
        assert sample.score is not None
        reward = math.nan if sequence is None else next(rewards)
        sample.score = sample.score.plus("model", reward, weight)


def _read_for_reward_model(sample: Sample, prompt: Prompt, inputs: PromptInputs) -> Sequence | None:
    """The sample in the reward model's own tokens, or None if it has no turn or is too long."""
    assert inputs.reward_reader is not None
    if not sample.turns:
        return None
    question = sample.dialogue.opening or question_of(prompt)
    reply = sample.dialogue.messages or inputs.tokenizer.decode_reply(sample.sampled_tokens)
    return inputs.reward_reader.sequence(question, reply, prompt.row.place, prompt.row.pictures)
