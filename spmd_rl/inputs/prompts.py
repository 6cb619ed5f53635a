"""The inputs of a program that samples: prompts, reward functions and an environment."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from spmd_rl.batch import FIRST_PICTURE_ID, concatenate_ids
from spmd_rl.config import DataConfig, OnPolicyConfig
from spmd_rl.config.models import REWARD
from spmd_rl.data.chat import Malformed
from spmd_rl.data.dataset import Dataset
from spmd_rl.data.picture_marks import fields_for_users, files_in
from spmd_rl.data.picture_rows import read_pictures
from spmd_rl.data.prompts import Opening, Prompt, load_prompts
from spmd_rl.data.readers import read_rows
from spmd_rl.envs.pool import Pool
from spmd_rl.errors import UsageError
from spmd_rl.inputs.common import Inputs, most_picture_tokens, shortest_rows
from spmd_rl.inputs.library_rows import with_library_rows
from spmd_rl.inputs.models import CheckedModels, check_models, fetch_weights
from spmd_rl.inputs.quantization import check_quantization, with_quantized_layouts
from spmd_rl.inputs.towers import check_generator_can_see, check_tower_options
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.footprint import InputLimits, Workload
from spmd_rl.plan.hardware import rank_count
from spmd_rl.plan.layout import EngineLayout, engine_layout
from spmd_rl.plan.number_types import check_number_types
from spmd_rl.rewards.model import RewardReader
from spmd_rl.rewards.scorer import Scorer

_ENV_PROMPT_TOKENS = 2048  # the default limit on first messages that an environment writes, which cannot be measured
_TRIAL_ROWS = 32
_TRIAL_TOKENS = 1024


@dataclass(frozen=True, kw_only=True)
class PromptInputs(Inputs[Prompt]):
    engine: EngineLayout
    scorer: Scorer
    pool: Pool | None  # of the processes that play episodes
    reward_reader: RewardReader | None


@contextlib.contextmanager
def prepare_prompts(config: OnPolicyConfig) -> Iterator[PromptInputs]:
    """Read the inputs, or raise `UsageError`. The rewards' and episodes' processes live as long as this context.

    A run that does not train has one set of rows as both `train` and `val`: those of --data.val, or else --data.train.
    """
    models = check_models(config)
    reward_reader = _make_reward_reader(models, config.data.max_pixels)
    check_number_types(config, models.policy)
    engine = engine_layout(models.policy, config.parallel, config.rollout, rank_count(config))
    with contextlib.ExitStack() as stack:
        reward = replace(config.reward, fn=config.reward_functions)
        scorer = stack.enter_context(Scorer(reward, engine.tp, has_env_rewards=config.env.has_rewards))
        pool = None
        if config.env.flags:
            pool = stack.enter_context(Pool(config.env))

        train, val = _load_rows(config, models, scorer, pool)
        quantization = check_quantization(config, models, train, engine)
        if reward_reader is not None:
            reward_reader.check_prompts(train)
            reward_reader.check_prompts(val or train)
        workload = _size_workload(config, models, engine, train, val)
        check_tower_options(config, models.policy, workload.picture_tokens > 0)
        if most_picture_tokens(train, val):
            check_generator_can_see(config, models.policy, engine)
        fetch_weights(config, models, has_pictures=most_picture_tokens(train, val) > 0)

        limits = with_quantized_layouts(_find_limits(config, models, train, val), quantization)
        user_code = dict(scorer.sources)
        if pool is not None:
            user_code |= pool.sources
        yield PromptInputs(
            model=models.policy,
            tokenizer=models.tokenizer,
            extra_models=models.extras,
            workload=replace(workload, limits=limits),
            quantization=quantization,
            train=train,
            val=val,
            user_code=user_code,
            engine=engine,
            scorer=scorer,
            pool=pool,
            reward_reader=reward_reader,
        )


def reward_columns(prompts: Dataset[Prompt]) -> dict[str, str]:
    """Map each keyword of a reward function to a field of the rows: our name, the file's, and that in lower case."""
    lowered = {name.strip().lower(): field for name, field in prompts.columns.items()}
    if prompts.has_pictures:
        lowered = {"images": "images"} | lowered
    return {name: field for name, field in (lowered | prompts.columns).items() if name != "prompt"}


def row_columns(prompts: Dataset[Prompt], prompt: Prompt) -> dict[str, object]:
    """Return the values of one row, by the keywords under which a reward function gets them."""
    columns = {name: prompt.row.fields.get(field) for name, field in reward_columns(prompts).items()}
    if prompts.has_pictures:  # in whatever form the row has them
        columns["images"] = [picture.source for picture in prompt.pictures] or list(prompt.row.pictures)
    return columns


def _make_reward_reader(models: CheckedModels, max_pixels: int | None) -> RewardReader | None:
    for extra in models.extras:
        if extra.role == REWARD:
            return RewardReader(extra.model, max_pixels)
    return None


def _load_rows(
    config: OnPolicyConfig, models: CheckedModels, scorer: Scorer, pool: Pool | None
) -> tuple[Dataset[Prompt], Dataset[Prompt] | None]:
    """Return the training rows and the validation rows, each checked against the reward functions."""
    only_val = not config.trains_policy and bool(config.data.val)
    data = config.data
    opening = None
    if pool is not None:
        if config.env.library:
            data = with_library_rows(data, pool, validation=only_val)
            if config.trains_policy:
                data = with_library_rows(data, pool, validation=True)
        opening = _find_opening(config, data, pool, models.policy, validation=only_val)
    limit = _prompt_limit(config, models.with_shortest_context, opening)

    def load(validation: bool) -> Dataset[Prompt]:
        prompts = load_prompts(data, models.tokenizer, limit, validation, opening, scorer.check_row)
        scorer.load()
        scorer.check_columns(list(reward_columns(prompts)), prompts.source)
        return prompts

    train = load(validation=only_val)
    if not config.trains_policy:
        return train, train
    if config.data.val:
        return train, load(validation=True)
    return train, None


def _find_opening(
    config: OnPolicyConfig, data: DataConfig, pool: Pool, policy: Pretrained, validation: bool
) -> Opening:
    """Learn how an episode begins from a trial on the first row."""
    if config.env.is_agent or (config.env.library_is_remote and config.dry_run):
        return Opening(is_own=True)
    row = next(read_rows(data, validation), None)
    if row is None or (config.env.gym and config.dry_run):  # in a dry run, a Gym server may not be up yet
        return Opening()
    try:
        if policy.sees_pictures:
            row = read_pictures(row, None, is_shown=False)
    except Malformed as error:
        raise UsageError(f"{row.place}: {error}") from None
    messages, tools = pool.trial(fields_for_users(row.fields, row.pictures), row.place)
    if files_in(messages or []) and not policy.sees_pictures:
        raise UsageError(f"{pool.name} begins with a picture, but {policy.options.name} takes only text")
    if config.env.gym:  # there each row has its own tools
        tools = None
    return Opening(tools, is_own=messages is not None)


def _prompt_limit(config: OnPolicyConfig, model: Pretrained, opening: Opening | None) -> int:
    room = model.context_length - config.rollout.max_new_tokens
    if room < 1:
        raise UsageError(
            f"--rollout.max-new-tokens {config.rollout.max_new_tokens} leaves no room for a prompt "
            f"in the {model.role}'s context of {model.context_length} tokens"
        )
    if config.data.max_prompt_tokens:
        return min(room, config.data.max_prompt_tokens)
    if opening is not None and opening.is_own:
        return min(room, _ENV_PROMPT_TOKENS)
    return room


def _find_limits(
    config: OnPolicyConfig, models: CheckedModels, train: Dataset[Prompt], val: Dataset[Prompt] | None
) -> InputLimits:
    room = models.with_shortest_context.context_length - config.rollout.max_new_tokens
    is_limited_by_room = (config.data.max_prompt_tokens or math.inf) > room
    may_have_met_limit = any(rows.dropped or rows.longest == room for rows in (train, val or train))
    least_limit = max(len(prompt.ids) for prompt in shortest_rows(train, val))
    return InputLimits(least_limit, prompts_may_grow=is_limited_by_room and may_have_met_limit)


def _size_workload(
    config: OnPolicyConfig,
    models: CheckedModels,
    engine: EngineLayout,
    train: Dataset[Prompt],
    val: Dataset[Prompt] | None,
) -> Workload:
    """Work out one engine's share of a step. A run that does not train samples all its rows at once."""
    if config.trains_policy:
        groups = config.rollout.prompts_per_step + config.rollout.groups_ahead
        group_size = config.rollout.samples_per_prompt
    else:
        groups = len(train)
        group_size = config.val.samples_per_prompt
    engines = rank_count(config) // engine.tp
    samples = math.ceil(groups * group_size / engines)
    prompts = math.ceil(samples / group_size)
    if groups % engines:  # then an engine's share may begin in the middle of a group
        prompts += 1

    longest_prompt = max(train.longest, (val or train).longest)
    workload = Workload(prompts, samples, longest_prompt, config.rollout.max_new_tokens, engine, models.resident_extras)
    picture_tokens = most_picture_tokens(train, val)
    if config.env.flags and models.policy.sees_pictures:  # any turn may be answered with pictures
        picture_tokens = workload.longest
    workload = replace(workload, picture_tokens=picture_tokens, trial_tokens=_trial_tokens(train, workload.longest))
    if config.env.is_agent:
        return replace(workload, episode_tokens=config.env.episode_tokens(workload.longest))
    return workload


def _trial_tokens(rows: Dataset[Prompt], longest: int) -> tuple[int, ...]:
    """Join the text of the first prompts, to no more than the run's `longest` sequence."""
    ids = concatenate_ids(rows[index].ids for index in range(min(len(rows), _TRIAL_ROWS)))
    return tuple(ids[ids < FIRST_PICTURE_ID][: min(longest, _TRIAL_TOKENS)].tolist())
