import numpy as np
import pytest

from spmd_rl.config import DataConfig
from spmd_rl.data.examples import load_examples

from support import templates, tiny


@pytest.fixture(scope="session")
def folder_with(tmp_path_factory):
    return templates.folders(tmp_path_factory)


@pytest.fixture(scope="session")
def load(folder_with):
    def examples(rows, template=tiny.CHATML, limit=2000, pairs=False, **options):
        folder, tokenizer = folder_with(template)
        config = DataConfig(tiny.write_rows(folder / "rows.jsonl", rows), **options)
        return load_examples(config, tokenizer, limit, pairs)

    return examples


@pytest.fixture(scope="session")
def trained(folder_with, load):
    """The text of each run of trained tokens, for each of a row's sequences."""

    def runs(row, template=tiny.CHATML, **options):
        (example,) = load([row], template, **options)
        cut = (np.split(x.tokens, np.flatnonzero(np.diff(x.trained)) + 1)[1::2] for x in example.sequences)
        texts = [[folder_with(template)[1].decode(run.tolist(), special=True) for run in each] for each in cut]
        return texts if len(texts) > 1 else texts[0]

    return runs
