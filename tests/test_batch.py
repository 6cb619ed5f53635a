"""A batch's named columns."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spmd_rl.batch import Batch, Sequence


def labelled(completions):
    """Its columns repeat what its sequences hold."""
    batch = Batch(tuple(Sequence.of([9], completion) for completion in completions))
    batch = batch.with_per_token(id=np.array([x for completion in completions for x in completion], int))
    return batch.with_per_sequence(total=np.array([sum(completion) for completion in completions], int))


def contents(batch):
    tokens = [sequence.tokens.tolist() for sequence in batch.sequences]
    return tokens, batch.per_token["id"].tolist(), batch.per_sequence["total"].tolist()


@given(st.lists(st.lists(st.integers(0, 50), max_size=4), min_size=1, max_size=8), st.integers(1, 9), st.data())
def test_columns_follow_their_sequences_through_selecting_splitting_and_joining(completions, parts, data):
    chosen = data.draw(st.lists(st.integers(0, len(completions) - 1)))
    batch = labelled(completions)
    assert contents(batch.select(chosen)) == contents(labelled([completions[i] for i in chosen]))
    first, *others = batch.split(parts)
    assert contents(sum(others, first)) == contents(batch)


def test_a_column_of_another_length_is_refused_by_name():
    with pytest.raises(ValueError, match="the column age must have 3 values"):
        labelled([[1, 2], [3]]).with_per_token(age=[0, 0])
