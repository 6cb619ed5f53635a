"""The order of the training rows, through stops and resumes with other options."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from spmd_rl import SFTConfig
from spmd_rl.data.order import RowOrder


@dataclass
class Rows:
    numbers: np.ndarray
    read_parts: list[range]


def make_rows(sizes, dropped=()):
    bounds = np.cumsum([0, *sizes]).tolist()
    numbers = np.array([number for number in range(bounds[-1]) if number not in dropped])
    return Rows(numbers, [range(*bounds[at : at + 2]) for at in range(len(sizes))])


def make_order(rows, size, seed=0, weights=(), epochs=None, position=None):
    data = {"train": [f"{at}.jsonl" for at in range(len(rows.read_parts))], "weights": list(weights)}
    return RowOrder(rows, SFTConfig(seed=seed, epochs=epochs, data=data, train={"batch_size": size}), position)


SIZES = st.lists(st.integers(1, 9), min_size=2, max_size=2)
WEIGHTS = st.sampled_from([(), (1, 1), (3, 1), (1, 2)])


@given(SIZES, st.integers(1, 7), st.integers(0, 9))
def test_pooled_rows_come_in_a_seeded_shuffle_for_each_epoch(sizes, size, seed):
    epochs = [np.random.default_rng([seed, epoch, 0]).permutation(sum(sizes)) for epoch in range(20)]
    order = make_order(make_rows(sizes), size, seed)
    assert [row for step in range(1, 6) for row in order.rows(step)] == np.concatenate(epochs)[: 5 * size].tolist()


def test_a_mixture_takes_turns_and_each_source_has_a_shuffle_of_its_own():
    first = np.random.default_rng([5, 0, 0]).permutation(6).tolist()
    second = (6 + np.random.default_rng([5 + 2**31, 0, 0]).permutation(4)).tolist()
    order = make_order(make_rows([6, 4]), 4, 5, (1, 1))
    assert order.rows(2) == [first[2], second[2], first[3], second[3]]


@given(
    st.lists(st.tuples(st.integers(1, 9), st.sampled_from([0.5, 1, 3])), min_size=2, max_size=3), st.integers(1, 999)
)
def test_each_step_of_a_mixture_has_its_shares_and_each_source_its_epochs(sources, step):
    sizes, weights = zip(*sources, strict=True)
    rows = make_rows(sizes)
    drawn = make_order(rows, 24, 0, weights).rows(step)
    seen = Counter(make_order(rows, 50, step, weights).rows(1))
    for part, weight in zip(rows.read_parts, weights, strict=True):
        assert abs(sum(row in part for row in drawn) - 24 * weight / sum(weights)) < 2
        assert max(seen[row] for row in part) - min(seen[row] for row in part) <= 1


@given(SIZES, st.integers(1, 7), WEIGHTS, st.integers(1, 9), st.integers(0, 2))
def test_a_resume_without_changes_has_the_rows_and_seeds_of_an_uninterrupted_run(sizes, size, weights, stop, attempt):
    rows = make_rows(sizes)
    whole = make_order(rows, size, 3, weights, epochs=40)
    resumed = make_order(rows, size, 3, weights, epochs=40, position=whole.position(stop))
    assert resumed.steps == whole.steps
    for step in (1, stop, stop + 1, stop + 5, whole.steps):
        assert resumed.draws(resumed.slots(step), attempt) == whole.draws(whole.slots(step), attempt)
        assert resumed.step_of(resumed.slots(step).start) == (step, 0)


def train_with_lag(order, steps, random, trained, share_ahead=0.5):
    """Each step trains any of the rows that are under way, and the last all. Returns the position after them."""
    under_way = []
    last = min(order.steps_before + steps, order.steps)
    for step in range(order.steps_before + 1, last + 1):
        slots = order.slots(step)
        ahead = min(int(len(slots) * share_ahead), order.count_ahead(step))
        under_way += order.draws(range(slots.start + len(under_way), slots.stop + ahead))
        chosen = random.sample(under_way, len(slots))
        trained.extend(draw.row for draw in chosen)
        under_way = [draw for draw in under_way if draw not in chosen]
    return order.position(last, [draw.place for draw in under_way])


STARTS = st.lists(st.tuples(st.integers(1, 9), st.integers(0, 2), st.integers(1, 2)), min_size=1, max_size=4)


@given(STARTS, st.integers(1, 2), st.randoms(use_true_random=False))
def test_every_row_is_trained_once_an_epoch_whatever_becomes_of_the_size_and_the_seed(starts, epochs, random):
    rows = make_rows([60, 41])
    position = None
    trained = []
    for size, seed, steps in starts:
        position = train_with_lag(make_order(rows, size, seed, (), epochs, position), steps, random, trained)
    train_with_lag(make_order(rows, 23, 0, (), epochs, position), math.inf, random, trained)
    assert Counter(trained) == dict.fromkeys(range(101), epochs)


@given(WEIGHTS, WEIGHTS, st.integers(1, 4), st.integers(1, 7))
def test_with_other_weights_no_source_repeats_a_row_before_it_has_had_all(first, second, stop, size):
    rows = make_rows([16, 16])
    before = make_order(rows, 4, 0, first, 1)
    after = make_order(rows, size, 0, second, 1, before.position(stop))
    seen = Counter(row for step in range(1, stop + 1) for row in before.rows(step))
    seen.update(row for step in range(stop + 1, after.steps + 1) for row in after.rows(step))
    assert 32 <= seen.total() < 32 + size
    for part in rows.read_parts:
        assert max(seen[row] for row in part) - min(seen[row] for row in part) <= 1
    if not second:
        assert len(seen) == 32


@given(st.sets(st.integers(0, 19), max_size=6), st.sets(st.integers(0, 19), max_size=6))
def test_an_epoch_is_completed_over_the_rows_that_another_limit_on_length_keeps(dropped_before, dropped_after):
    before_rows = make_rows([20], dropped_before)
    after_rows = make_rows([20], dropped_after)
    before = make_order(before_rows, 7, epochs=1)
    after = make_order(after_rows, 1, epochs=1, position=before.position(1))
    seen = Counter(before_rows.numbers[before.rows(1)].tolist())
    seen.update(int(after_rows.numbers[after.rows(step)[0]]) for step in range(2, after.steps + 1))
    assert set(seen.values()) == {1}
    assert seen.keys() >= set(after_rows.numbers.tolist())


@given(st.integers(0, 9), st.integers(1, 2), st.randoms(use_true_random=False))
def test_rows_that_a_lifted_limit_brings_back_are_trained_though_draws_ahead_had_crossed_the_epoch(
    seed, epochs, random
):
    before_rows = make_rows([7], dropped={2, 4})
    before = make_order(before_rows, 2, seed)
    first_four = before.rows(1) + before.rows(2)
    trained = before_rows.numbers[first_four].tolist()
    position = before.position(2, under_way=[4, 5])  # the second is of the next epoch
    train_with_lag(make_order(make_rows([7]), 1, seed, (), epochs, position), math.inf, random, trained)
    assert Counter(trained) == dict.fromkeys(range(7), epochs)


@given(st.integers(0, 9), st.randoms(use_true_random=False))
def test_rows_that_would_only_fill_up_the_last_step_are_not_trained_before_it(seed, random):
    rows = make_rows([16])
    trained = []
    position = train_with_lag(make_order(rows, 5, seed, (), 1), 3, random, trained, share_ahead=1)
    train_with_lag(make_order(rows, 3, seed, (), 1, position), math.inf, random, trained)
    assert Counter(trained) == dict.fromkeys(range(16), 1)


@given(st.integers(0, 100))
def test_a_rehearsal_begins_with_the_longest_row_and_has_each_row_once(seed):
    rows = make_rows([6])
    rows.lengths = [3, 3, 3, 3, 9, 3]
    order = RowOrder(rows, SFTConfig(seed=seed, rehearse=True, data={"train": "a.jsonl"}, train={"batch_size": 3}))
    epoch = order.rows(1) + order.rows(2)
    assert epoch[0] == 4
    assert sorted(epoch) == list(range(6))
