"""The inputs of a program that samples: prompts, reward functions, an environment, and perhaps a teacher."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from spmd_rl.config import DistillConfig, ModelConfig, OnPolicyConfig, TeacherConfig
from spmd_rl.data.dataset import Dataset
from spmd_rl.data.prompts import Opening, Prompt, load_prompts
from spmd_rl.data.readers import read_rows
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.envs.pool import Pool
from spmd_rl.errors import UsageError
from spmd_rl.inputs.common import ROWS_SHOWN, Inputs, checked_model, checked_quantization, fetch_weights
from spmd_rl.model.families import find_model
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.footprint import Frozen, Workload
from spmd_rl.plan.hardware import device_type, model_options, rank_count
from spmd_rl.plan.layout import EngineLayout, engine_layout, evenly_staged
from spmd_rl.rewards.graders import gold_answer
from spmd_rl.rewards.scorer import Scorer
from spmd_rl.system.terminal import say
from spmd_rl.system.user_code import Sources

_ANSWER_SHOWN = 1000  # characters, from its end
_OWN_PROMPT_TOKENS = 2048  # the default limit on first messages that an environment writes, which cannot be measured


@dataclass(frozen=True)
class PromptInputs(Inputs[Prompt]):
    engine: EngineLayout
    stop_ids: list[int]
    scorer: Scorer
    pool: Pool | None

    def user_code(self) -> Sources:
        return self.scorer.sources | (self.pool.sources if self.pool else {})

    def show_rows(self) -> None:
        """The first prompts as the model would see them."""
        for prompt in itertools.islice(self.train, ROWS_SHOWN):
            count = f"{len(prompt.ids)} tokens; what is sampled within [[ ]] is trained"
            answer = f"\nanswer: {gold.strip()[-_ANSWER_SHOWN:]}" if (gold := gold_answer(prompt.row.fields)) else ""
            seen = self.tokenizer.decode(prompt.ids.tolist(), special=True)
            text = f"({count})\n{seen}[[up to {self.workload.new_tokens} tokens]]{answer}"
            say(f"\n--- row {prompt.row.index + 1} {text if prompt.text else '(the environment writes the prompt)'}")


@contextlib.contextmanager
def checked_prompts(config: OnPolicyConfig, only_val: bool = False) -> Iterator[PromptInputs]:
    """Read the inputs, or raise `UsageError`. The rewards' and episodes' processes live as long as this context.

    With `only_val` there is one set of rows, the validation's or else the training's, and it is sampled all at once.
    """
    teaching = config.teacher if isinstance(config, DistillConfig) else None
    teacher = _teacher(model_options(config), teaching) if teaching else None
    model, tokenizer = checked_model(config, teacher)
    if teacher is not None:
        _check_same_tokens(tokenizer, teacher)
    layout = engine_layout(model, config.parallel, config.rollout, rank_count(config))
    with contextlib.ExitStack() as stack:
        scorer = stack.enter_context(Scorer(replace(config.reward, fn=config.reward_functions), layout.tp))
        pool = stack.enter_context(Pool(config.env)) if config.env.flags else None
        starts_with_val = only_val and config.data.val is not None
        opening = _opening(config, pool, starts_with_val) if pool else None
        limit = _prompt_limit(config, min((model, teacher or model), key=lambda x: x.context_length), opening)

        def load(validation: bool) -> Dataset[Prompt]:
            prompts = load_prompts(config.data, tokenizer, limit, validation, opening, scorer.check_row)
            scorer.load()
            scorer.check_columns(list(reward_columns(prompts)), prompts.source)
            return prompts

        train = load(starts_with_val)
        val = train if only_val else load(True) if config.data.val else None
        quantization = checked_quantization(config, model, tokenizer, train, layout)
        fetch_weights(config, model, teacher)
        in_a_step = config.rollout.prompts_per_step + config.rollout.groups_ahead, config.rollout.samples_per_prompt
        prompts, size = (len(train), config.val.samples_per_prompt) if only_val else in_a_step
        workload = _workload(config, layout, max(train.longest, (val or train).longest), prompts, size)
        frozen = []
        if teaching and teacher:
            offload = device_type(config) == "cuda" if teaching.offload is None else teaching.offload
            frozen.append(Frozen("teacher", teacher, evenly_staged(config.parallel), offload))
        if config.has_reference and model.adapter is None:  # else it is the base, which is there anyway
            frozen.append(Frozen("reference", model, config.parallel, config.memory.offload_reference))
        workload = replace(workload, frozen=tuple(frozen))
        stop_ids = [] if config.rollout.ignore_eos else tokenizer.stop_ids
        yield PromptInputs(model, tokenizer, train, val, workload, quantization, layout, stop_ids, scorer, pool)


def reward_columns(prompts: Dataset[Prompt]) -> dict[str, str]:
    """The fields of any row but the prompt, by keyword: our name, the file's, and that in lower case."""
    lowered = {name.strip().lower(): field for name, field in prompts.columns.items()}
    return {name: field for name, field in (lowered | prompts.columns).items() if name != "prompt"}


def _workload(config: OnPolicyConfig, layout: EngineLayout, longest: int, prompts: int, size: int) -> Workload:
    engines = rank_count(config) // layout.tp
    samples = -(-prompts * size // engines)
    own_prompts = -(-samples // size) + (prompts % engines > 0)
    return Workload(own_prompts, samples, longest, config.rollout.max_new_tokens, layout)


def _opening(config: OnPolicyConfig, pool: Pool, validation: bool) -> Opening:
    """By a trial on the first row. A dry run leaves a Gym server alone, since it may not be up yet."""
    row = next(read_rows(config.data, validation), None)
    if row is None or (config.env.gym and config.dry_run):
        return Opening()
    messages, tools = pool.trial(row.fields, row.place)
    return Opening(None if config.env.gym else tools, messages is not None)  # Gym's tools are each row's own


def _prompt_limit(config: OnPolicyConfig, model: Pretrained, opening: Opening | None) -> int:
    if (room := model.context_length - config.rollout.max_new_tokens) < 1:
        raise UsageError(
            f"--rollout.max-new-tokens {config.rollout.max_new_tokens} leaves no room for a prompt "
            f"in the {model.role}'s context of {model.context_length} tokens"
        )
    return min(room, config.data.max_prompt_tokens or (_OWN_PROMPT_TOKENS if opening and opening.is_own else room))


def _teacher(student: ModelConfig, teaching: TeacherConfig) -> Pretrained:
    if not teaching.name:
        return find_model(student)
    options = ModelConfig(
        teaching.name, teaching.tokenizer, teaching.random_init, student.dtype, student.trust_remote_code
    )
    return find_model(options, "teacher")


def _check_same_tokens(student: Tokenizer, teacher: Pretrained) -> None:
    """The teacher reads the student's ids. It may know further ones, which are then left out of its distribution."""
    theirs = Tokenizer(teacher).vocabulary()
    for index, token in sorted(student.vocabulary().items()):
        if index < student.vocab_size and (theirs.get(index) != token or index >= teacher.config.vocab_size):
            meaning = repr(theirs[index]) if index in theirs and index < teacher.config.vocab_size else "unknown"
            raise UsageError(
                f"--teacher.name: token {index} is {token!r} to the student, but {meaning} to {teacher.options.name}; "
                "distillation needs the same tokens on both sides"
            )
