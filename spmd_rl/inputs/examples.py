"""The inputs of a program that trains on given text."""

import numpy as np

from spmd_rl.config import SupervisedConfig
from spmd_rl.data.dataset import Dataset
from spmd_rl.data.examples import Example, load_examples
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.errors import UsageError
from spmd_rl.inputs.common import Inputs, most_picture_tokens, shortest_rows
from spmd_rl.inputs.models import check_models, fetch_weights
from spmd_rl.inputs.quantization import check_quantization, with_quantized_layouts
from spmd_rl.inputs.towers import check_tower_options
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.untrained_tokens import find_untrained_tokens
from spmd_rl.plan.footprint import InputLimits, Workload
from spmd_rl.storage.run_folder import RunFolder
from spmd_rl.system.terminal import say

_ROWS_SEARCHED = 64  # of each source, for the tokens that end its replies

type ExampleInputs = Inputs[Example]


def prepare_examples(config: SupervisedConfig, pairs: bool) -> ExampleInputs:
    """Read the inputs, or raise `UsageError`. With `pairs`, a row has a chosen and a rejected reply."""
    models = check_models(config)
    if models.policy.has_score and models.policy.classifier_in_transformers is None:
        say(
            f"warning: transformers has no sequence classifier for the model type {models.policy.model_type}, "
            "so only --reward.model and --critic.name will load this reward model"
        )
    tokenizer = models.tokenizer
    context_length = models.with_shortest_context.context_length
    limit = min(context_length, config.data.max_tokens or context_length)
    train = load_examples(config.data, tokenizer, limit, pairs, is_scored=config.trains_score_head)
    val = None
    if config.data.val:
        val = load_examples(config.data, tokenizer, limit, pairs, validation=True, is_scored=config.trains_score_head)
    quantization = check_quantization(config, models, train)
    picture_tokens = most_picture_tokens(train, val)
    check_tower_options(config, models.policy, picture_tokens > 0)
    fetch_weights(config, models, has_pictures=picture_tokens > 0)
    _check_can_learn_to_stop(config, models.policy, tokenizer, train)

    rows = config.train.batch_size
    longest = max(train.longest, (val or train).longest)
    workload = Workload(
        prompts=rows,
        samples=2 * rows if pairs else rows,
        prompt_tokens=longest,
        new_tokens=0,
        engine=None,
        extra_models=models.resident_extras,
        picture_tokens=picture_tokens,
        usual_share=float(np.mean(train.lengths)) / longest,
        limits=with_quantized_layouts(_find_limits(train, val), quantization),
    )
    return Inputs(
        model=models.policy,
        tokenizer=tokenizer,
        extra_models=models.extras,
        workload=workload,
        quantization=quantization,
        train=train,
        val=val,
        user_code={},
    )


def _find_limits(train: Dataset[Example], val: Dataset[Example] | None) -> InputLimits:
    least_limit = 0
    for row in shortest_rows(train, val):
        least_limit = max(least_limit, *(len(sequence.tokens) for sequence in row.sequences))
    return InputLimits(least_limit, sequences_in_a_row=len(train[0].sequences))


def _check_can_learn_to_stop(
    config: SupervisedConfig, model: Pretrained, tokenizer: Tokenizer, train: Dataset[Example]
) -> None:
    """Refuse an adapter whose frozen head has no trained row for a token that ends the replies."""
    if model.adapter is None or model.has_score or model.options.random_init:
        return
    if config.dry_run and not model.has_weights_on_disk:
        return
    if RunFolder(config.output_dir).checkpoints.paths():  # a stored run must stay resumable
        return
    untrained = find_untrained_tokens(model, tokenizer.stop_ids)
    needed = sorted(_sample_trained_tokens(train).intersection(untrained))
    if not needed:
        return
    cures = ["Train all weights, without an adapter", "start from an instruction-tuned model"]
    usable = [token for token in tokenizer.stop_ids if token not in untrained]
    if usable:
        cures.append(f"pass a --model.chat-template that ends a reply with {tokenizer.decode(usable[:1], True)}")
    raise UsageError(
        f"--lora.rank: the replies end with {tokenizer.decode(needed[:1], True)}, which {model.options.name} was never "
        f"trained to write. An adapter leaves the head as it is, so the model could not learn to stop. "
        f"{', or '.join(cures)}"
    )


def _sample_trained_tokens(train: Dataset[Example]) -> set[int]:
    """Collect the trained tokens of evenly spaced rows."""
    tokens: set[int] = set()
    for rows in train.parts.values():
        for index in rows[:: max(len(rows) // _ROWS_SEARCHED, 1)]:
            for sequence in train[index].sequences:
                tokens.update(sequence.tokens[sequence.trained].tolist())
    return tokens
