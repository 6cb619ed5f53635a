"""Which rows a step trains on. They follow from the seed, the step, and the position from which the run was resumed.

A run draws rows one after another, and the index of a draw is its place. Under lag, some rows are drawn before their
step and trained out of turn, so a checkpoint may have rows that are drawn but still waiting to be trained.

A resumed run starts those waiting rows first. So steps count their rows in slots: the first slots of a resumed run
hold the rows that were waiting, and every later slot n holds the draw at place n.
"""

import bisect
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from spmd_rl.batch import Ints
from spmd_rl.config import GRPOConfig, RunConfig
from spmd_rl.config.training import round_up
from spmd_rl.storage import migration
from spmd_rl.storage.checkpoints import Checkpoint
from spmd_rl.storage.position import FILE as POSITION_FILE
from spmd_rl.storage.position import Position, Waiting, read_position

_PATTERN_LENGTH = 10_000  # about how many draws a mixture's pattern has before it repeats


class Rows(Protocol):
    """What an order needs to know of the training rows."""

    @property
    def lengths(self) -> Sequence[int]:
        """The tokens of each kept row."""

    @property
    def numbers(self) -> Ints:
        """[kept rows] each one's number among all that were read, in rising order."""

    @property
    def read_parts(self) -> list[range]:
        """The numbers that were read from each source."""


class Draw(NamedTuple):
    place: int
    row: int  # among those that are kept


class RowOrder:
    """The rows of a run's steps. Each epoch has every row once, and a batch runs on into the next epoch."""

    def __init__(self, rows: Rows, config: RunConfig, position: Position | None = None) -> None:
        self._rows = rows
        self._config = config
        self._start = _put_back_early_draws(position or _initial_position(rows), rows, config.data.weights)
        self._draws = _Draws(rows, config.seed, config.data.weights, self._start)
        self._waiting = list(_still_kept(self._start.waiting, rows.numbers))
        self._first_slot = self._start.draw_count - len(self._waiting)
        self._rows_left = self._count_rows_left()
        self._chosen: dict[int, int] = {}  # by place, the rows that a curriculum has put there
        self._is_resized = self._start.is_resized or self.rows_before != self._start.step * config.rows_per_step
        self._swapped: dict[int, int] = {}
        if config.rehearse:  # its untimed first step takes the longest row, to show the run's peak of memory
            first = self._draws.row_at(0)
            longest = int(np.argmax(rows.lengths))
            self._swapped = {first: longest, longest: first}

    @classmethod
    def after(cls, checkpoint: Checkpoint | None, rows: Rows, config: RunConfig) -> "RowOrder":
        """Make the order of a run that resumes from this checkpoint, if it has one."""
        if checkpoint is None:
            return cls(rows, config)
        if (checkpoint.state / POSITION_FILE).exists():
            return cls(rows, config, read_position(checkpoint.state))
        assert checkpoint.settings is not None
        history = migration.read_draw_history(checkpoint.state, checkpoint.step, checkpoint.settings)
        return cls(rows, config, _replay(rows, checkpoint.step, history))

    @property
    def steps_before(self) -> int:
        """The steps that were done when this order began."""
        return self._start.step

    @property
    def rows_before(self) -> int:
        """The number of rows that were trained before this order began, as far as they count towards the epochs."""
        return self._draws.progress - len(self._waiting)

    @property
    def steps(self) -> int:
        """The number of steps in the run. With --epochs: steps_before + ceil(rows left / rows in a step)."""
        if self._rows_left is None:
            return self._config.steps
        return self._start.step + math.ceil(self._rows_left / self._config.rows_per_step)

    def slots(self, step: int) -> range:
        """Return the slots that a step trains if there is no lag. Steps count from 1.

        Once the steps have changed their size, the last one of --epochs takes only the rows that are left.
        """
        size = self._config.rows_per_step
        first = self._first_slot + (step - 1 - self._start.step) * size
        if self._rows_left is not None and step == self.steps and self._is_resized:
            rows_left = self._first_slot + self._rows_left - first
            size = min(size, max(rows_left, _fewest_rows(self._config)))
        return range(first, first + size)

    def count_ahead(self, step: int) -> int:
        """Count the rows of the next step that this one may start under lag.

        The rows that only fill up the last step of --epochs wait for it, since a resumed run may not need them.
        """
        if step >= self.steps:
            return 0
        slots = self.slots(step + 1)
        if self._rows_left is None:
            return len(slots)
        return min(len(slots), self._first_slot + self._rows_left - slots.start)

    def slots_after(self, step: int) -> int:
        """Return the first slot that the steps up to this one have not trained."""
        if step <= self._start.step:
            return self._first_slot
        return self.slots(step).stop

    def draws(self, slots: Iterable[int], attempt: int = 0) -> list[Draw]:
        """Return the draw in each slot. Each `attempt` above 0 is an independent shuffle, for dynamic sampling."""
        draws = []
        for slot in slots:
            if not attempt and self._first_slot <= slot < self._start.draw_count:
                draws.append(self._waiting[slot - self._first_slot])
            else:
                row = self._draws.row_at(slot, attempt)
                draws.append(Draw(slot, self._swapped.get(row, row)))
        return draws

    def choose(self, draws: list[Draw], attempt: int, choose_rows: Callable[[list[int]], list[int]]) -> list[Draw]:
        """Give the draws the rows that a curriculum chooses for theirs. Those that were waiting keep their rows."""
        waiting = [draw for draw in draws if not attempt and draw.place < self._start.draw_count]
        new = draws[len(waiting) :]
        if not new:
            return draws
        rows = choose_rows([draw.row for draw in new])
        chosen = [Draw(draw.place, row) for draw, row in zip(new, rows, strict=True)]
        if not attempt:
            self._chosen.update(chosen)
        return waiting + chosen

    def rows(self, step: int) -> list[int]:
        """Return the rows that a step trains if there is no lag."""
        return [draw.row for draw in self.draws(self.slots(step))]

    def step_of(self, place: int) -> tuple[int, int]:
        """Return the step that has this place if there is no lag, and its index in that step. They give its seeds."""
        steps, index = divmod(place - self._first_slot, self._config.rows_per_step)
        step = self._start.step + 1 + steps
        if step < 1:  # the steps have become smaller while it waited, so it gets a number that no run reaches
            return 2**31 - step, index
        return step, index

    def position(self, step: int, under_way: Iterable[int] = ()) -> Position:
        """Return the position after this step. The places `under_way` have been started and are not trained."""
        waiting_at_start = {draw.place: draw for draw in self._waiting}
        waiting = []
        for place in under_way:
            if place in waiting_at_start:
                waiting.append(waiting_at_start[place])
            elif place in self._chosen:
                waiting.append(Draw(place, self._chosen[place]))
            else:
                waiting.append(Draw(place, self._draws.row_at(place)))
        next_slot = self.slots_after(step) + len(waiting)
        waiting += self.draws(range(next_slot, self._start.draw_count))
        position = self._draws.position(step, max(next_slot, self._start.draw_count), waiting)
        return replace(position, is_resized=self._is_resized)

    def _count_rows_left(self) -> int | None:
        """Count the rows that --epochs has left to train. The count is negative if the run has trained more."""
        if not self._config.epochs:
            return None
        wanted = max(round_up(self._config.epochs * len(self._rows.numbers)), 1)
        undrawn = wanted - self._draws.progress
        end = self._start.draw_count + undrawn  # the first place beyond the epochs
        rows_left = max(undrawn, 0) + sum(draw.place < end for draw in self._waiting)
        return rows_left or wanted - self.rows_before


def rows_of_step(step: int, batch_size: int, row_count: int, seed: int) -> list[int]:
    """Return the rows of a step in a run with one source, which has not been resumed."""
    rows = []
    for place in range((step - 1) * batch_size, step * batch_size):
        epoch, offset = divmod(place, row_count)
        rows.append(int(_shuffle(row_count, seed, epoch, 0)[offset]))
    return rows


class _Stream:
    """Epoch after epoch of one source's rows, or of all rows if the sources are pooled."""

    def __init__(self, numbers: Ints, read: range, seed: int, draws_by_row: Ints) -> None:
        """Take the kept rows whose numbers are in `read`, and go on from how often each has been drawn."""
        self._read = read
        self._first_row = int(np.searchsorted(numbers, read.start))
        self._numbers = numbers[self._first_row : np.searchsorted(numbers, read.stop)]
        self._seed = seed
        counts = draws_by_row[self._numbers]
        self._first_epoch = int(counts.min())
        # In the current epoch, the rows already drawn come first. With an unchanged seed, that is its plain shuffle.
        shuffled = _shuffle(len(counts), seed, self._first_epoch, 0)
        is_drawn = counts[shuffled] > self._first_epoch
        self._first_shuffle = np.concatenate([shuffled[is_drawn], shuffled[~is_drawn]])
        self.start = self._first_epoch * len(counts) + int(is_drawn.sum())  # the offset of its next row

    def row_at(self, offset: int, attempt: int) -> int:
        epoch, index = divmod(offset, len(self._numbers))
        return self._first_row + int(self._order(max(epoch, 0), attempt)[index])

    def count_draws(self, offset: int, draws_by_row: Ints, waiting_by_row: Ints) -> None:
        """Write how often each row is drawn before this offset.

        A dropped row counts as drawn in the epochs that have been trained to their end.
        """
        epoch, index = divmod(offset, len(self._numbers))
        draws_by_row[self._numbers] = epoch
        draws_by_row[self._numbers[self._order(epoch, 0)[:index]]] += 1
        trained_epochs = (draws_by_row - waiting_by_row)[self._numbers].min()
        read = slice(self._read.start, self._read.stop)
        draws_by_row[read] = np.maximum(draws_by_row[read], trained_epochs)

    def _order(self, epoch: int, attempt: int) -> Ints:
        if epoch == self._first_epoch and not attempt:
            return self._first_shuffle
        return _shuffle(len(self._numbers), self._seed, epoch, attempt)


class _Draws:
    """The row at each place. The sources of a mixture take evenly spaced turns, and each has epochs of its own."""

    def __init__(self, rows: Rows, seed: int, weights: tuple[float, ...], start: Position) -> None:
        parts = _list_stream_parts(rows, weights)
        self._numbers = rows.numbers
        self._start = start
        self._pattern = _make_pattern(tuple(weights) or (1.0,))
        self._streams = [
            _Stream(self._numbers, part, seed + 2**31 * source, start.draws_by_row) for source, part in enumerate(parts)
        ]
        self.progress = sum(stream.start for stream in self._streams)  # the draws so far that count towards epochs

    def row_at(self, place: int, attempt: int = 0) -> int:
        source = self._pattern.source_at(place)
        return self._streams[source].row_at(self._offset(source, place), attempt)

    def position(self, step: int, draw_count: int, waiting: list[Draw]) -> Position:
        draws_by_row = self._start.draws_by_row.copy()
        stored_waiting = [Waiting(draw.place, int(self._numbers[draw.row])) for draw in waiting]
        waiting_numbers = np.array([draw.number for draw in stored_waiting], np.int64)
        waiting_by_row = np.bincount(waiting_numbers, minlength=len(draws_by_row))
        for source, stream in enumerate(self._streams):
            stream.count_draws(self._offset(source, draw_count), draws_by_row, waiting_by_row)
        return Position(step, draw_count, draws_by_row, stored_waiting)

    def _offset(self, source: int, place: int) -> int:
        turns = self._pattern.turns_before(source, place) - self._pattern.turns_before(source, self._start.draw_count)
        return self._streams[source].start + turns


@dataclass(frozen=True)
class _Pattern:
    """The turns of a mixture's sources, which repeat."""

    sources: list[int]  # by turn
    turns: list[list[int]]  # by source

    def source_at(self, place: int) -> int:
        return self.sources[place % len(self.sources)]

    def turns_before(self, source: int, place: int) -> int:
        cycles, turn = divmod(place, len(self.sources))
        return cycles * len(self.turns[source]) + bisect.bisect_left(self.turns[source], turn)


@functools.cache
def _make_pattern(weights: tuple[float, ...]) -> _Pattern:
    quotas = [max(round(_PATTERN_LENGTH * weight / sum(weights)), 1) for weight in weights]
    timed = []  # a source with a quota of q has its turns at the times (0.5, 1.5, ...) / q
    for source, quota in enumerate(quotas):
        timed += [((turn + 0.5) / quota, source) for turn in range(quota)]
    timed.sort()
    turns: list[list[int]] = [[] for _ in quotas]
    for turn, (_, source) in enumerate(timed):
        turns[source].append(turn)
    return _Pattern([source for _, source in timed], turns)


@functools.lru_cache(maxsize=256)
def _shuffle(row_count: int, seed: int, epoch: int, attempt: int) -> Ints:
    return np.random.default_rng([seed, epoch, attempt]).permutation(row_count)


def _initial_position(rows: Rows) -> Position:
    return Position(0, 0, np.zeros(rows.read_parts[-1].stop, np.int64), [])


def _replay(rows: Rows, step: int, history: migration.DrawHistory) -> Position:
    """Compute the position of a run that has had one seed and the same weights from its first step."""
    draws = _Draws(rows, history.seed, history.weights, _initial_position(rows))
    waiting = [Draw(place, draws.row_at(place)) for place in history.waiting_places]
    return draws.position(step, history.draw_count, waiting)


def _list_stream_parts(rows: Rows, weights: tuple[float, ...]) -> list[range]:
    """List the numbers of the rows that go through epochs together. Without weights, the sources are pooled."""
    if weights:
        return rows.read_parts
    return [range(rows.read_parts[-1].stop)]


def _put_back_early_draws(position: Position, rows: Rows, weights: tuple[float, ...]) -> Position:
    """Undo the waiting draws of a later epoch, if rows that were dropped have come back and reopen an earlier one."""
    draws_by_row = position.draws_by_row.copy()
    early = set()
    for part in _list_stream_parts(rows, weights):
        kept = rows.numbers[(part.start <= rows.numbers) & (rows.numbers < part.stop)]
        epoch = draws_by_row[kept].min()
        for draw in reversed(position.waiting):
            if draw.number in part and draws_by_row[draw.number] > epoch + 1:
                draws_by_row[draw.number] -= 1
                early.add(draw)
    waiting = [draw for draw in position.waiting if draw not in early]
    return replace(position, draws_by_row=draws_by_row, waiting=waiting)


def _still_kept(waiting: list[Waiting], numbers: Ints) -> Iterable[Draw]:
    """Yield the waiting rows that are still kept. A new length limit may have dropped one since it was drawn."""
    for place, number in waiting:
        row = int(np.searchsorted(numbers, number))
        if row < len(numbers) and numbers[row] == number:
            yield Draw(place, row)


def _fewest_rows(config: RunConfig) -> int:
    """Return the fewest rows that a step can have: it needs a sample for each of its updates."""
    if isinstance(config, GRPOConfig):
        return math.ceil(config.updates_per_step / config.rollout.samples_per_prompt)
    return 1
