"""The quantization that a run asks for, and the sequences from which the ranges of quantized inputs are measured."""

import functools
from dataclasses import replace

import numpy as np

from spmd_rl.batch import Batch, Sequence
from spmd_rl.config import ParallelConfig, RunConfig
from spmd_rl.data import row_formats
from spmd_rl.data.chat import Malformed
from spmd_rl.data.dataset import Dataset
from spmd_rl.data.examples import Example, load_examples
from spmd_rl.data.order import rows_of_step
from spmd_rl.data.picture_rows import read_pictures
from spmd_rl.data.prompts import Prompt, load_prompts
from spmd_rl.data.readers import read_rows
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.errors import UsageError
from spmd_rl.inputs.models import CheckedModels
from spmd_rl.plan.footprint import InputLimits
from spmd_rl.plan.layout import EngineLayout, expert_tp
from spmd_rl.quant.scheme import Quantization, Scheme, check_blocks, resolve

_CALIBRATION_TOKENS = 2048  # every memory plan has room for a sequence of this length

type _Rows = Dataset[Prompt] | Dataset[Example]


def check_quantization(
    config: RunConfig, models: CheckedModels, train: _Rows, engine: EngineLayout | None = None
) -> Quantization | None:
    """Return the policy's quantization, if it has one, or raise `UsageError`."""
    if config.quant.format is None:
        return None
    scheme = resolve(config.quant, models.policy)
    _check_layout(scheme, config.parallel, engine)
    if not scheme.sites("input"):
        return Quantization(scheme, config.quant.refresh_every, None)

    rows = train
    if config.quant.calibration_data is not None:
        limit = min(models.policy.context_length - 1, max(train.longest, _CALIBRATION_TOKENS))
        rows = _load_calibration_rows(config, models.tokenizer, limit)
        if rows.picture_count and not train.picture_count:
            raise UsageError("--quant.calibration-data has pictures, and --data.train has none")
    return Quantization(scheme, config.quant.refresh_every, _calibration_batch(config, rows))


def with_quantized_layouts(limits: InputLimits, quantization: Quantization | None) -> InputLimits:
    """Add to the limits that a layout must not split the quantization's blocks."""
    if quantization is None:
        return limits
    return replace(limits, check_layout=functools.partial(_check_layout, quantization.scheme))


def _check_layout(scheme: Scheme, parallel: ParallelConfig, engine: EngineLayout | None) -> None:
    check_blocks(scheme, "--parallel.tp", parallel.tp, expert_tp(parallel))
    if scheme.sites("input") and engine is not None and not engine.shared:
        check_blocks(scheme, "--rollout.tp", engine.tp, engine.tp)


def _calibration_batch(config: RunConfig, rows: _Rows) -> Batch:
    """Take the first rows in the order that the seed shuffles them into."""
    count = min(config.quant.calibration_rows, len(rows))
    sequences = []
    for index in rows_of_step(1, count, len(rows), config.seed):
        text = _sequence_of(rows[index])
        if not len(text.tokens):
            raise UsageError("the environment writes the prompts, so quantized inputs need --quant.calibration-data")
        # A model sees all that comes before the last trained token.
        sequences.append(Sequence.of(text.tokens, np.zeros(1), text.pictures))
    return Batch(tuple(sequences))


def _sequence_of(row: Prompt | Example) -> Sequence:
    if isinstance(row, Prompt):
        return Sequence.of(row.ids, [], row.pictures)
    return row.sequences[0]


def _load_calibration_rows(config: RunConfig, tokenizer: Tokenizer, limit: int) -> _Rows:
    """Read the rows of --quant.calibration-data that have at most `limit` tokens, with any replies."""
    data = replace(config.data, train=config.quant.calibration_data, columns=(), encoding=None, weights=())
    try:
        first = next(read_rows(data), None)
        try:
            if first is not None and tokenizer.sees_pictures:
                first = read_pictures(first, None)
            row_formats.example_of(first.fields if first else {})
        except Malformed:
            return load_prompts(data, tokenizer, limit)
        return load_examples(data, tokenizer, limit)
    except UsageError as error:
        raise UsageError(f"--quant.calibration-data: {str(error).removeprefix('--data.train: ')}") from None
