"""The sequences from which the ranges of quantized inputs are measured."""

from dataclasses import replace

import numpy as np

from spmd_rl.batch import Batch, Sequence
from spmd_rl.config import RunConfig
from spmd_rl.data import row_layouts
from spmd_rl.data.chat import Malformed
from spmd_rl.data.dataset import Dataset
from spmd_rl.data.examples import Example, load_examples
from spmd_rl.data.order import rows_of_step
from spmd_rl.data.prompts import Prompt, load_prompts
from spmd_rl.data.readers import read_rows
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.errors import UsageError


def calibration_batch(
    config: RunConfig, train: Dataset[Prompt] | Dataset[Example], tokenizer: Tokenizer, limit: int
) -> Batch:
    """Of the run's own rows as the seed shuffles them, or of another set's that have at most `limit` tokens."""
    rows = train if config.quant.calibration_data is None else _named_rows(config, tokenizer, limit)
    chosen = [rows[i] for i in rows_of_step(1, min(config.quant.calibration_rows, len(rows)), len(rows), config.seed)]
    texts = [row.ids if isinstance(row, Prompt) else row.sequences[0].tokens for row in chosen]
    if not all(map(len, texts)):
        raise UsageError("the environment writes the prompts, so quantized inputs need --quant.calibration-data")
    # A model sees all that comes before the last trained token.
    return Batch(tuple(Sequence.of(ids, np.zeros(1)) for ids in texts))


def _named_rows(config: RunConfig, tokenizer: Tokenizer, limit: int) -> Dataset[Prompt] | Dataset[Example]:
    """With their replies, if they have any."""
    data = replace(config.data, train=config.quant.calibration_data, columns=(), encoding=None, weights=())
    try:
        try:
            row_layouts.example_of(next((row.fields for row in read_rows(data)), {}))
        except Malformed:
            return load_prompts(data, tokenizer, limit)
        return load_examples(data, tokenizer, limit)
    except UsageError as error:
        raise UsageError(f"--quant.calibration-data: {str(error).removeprefix('--data.train: ')}") from None
