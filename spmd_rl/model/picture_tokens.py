"""Where pictures lie among token ids, and what follows from that for positions and attention. All is on the host."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from spmd_rl.batch import FIRST_PICTURE_ID, Ints, Picture


@dataclass(frozen=True, eq=False)
class Placement:
    """One picture's tokens within a row of ids, which may hold a part of it, or hold it several times."""

    picture: Picture
    places: Ints  # in the row, ascending
    indices: Ints  # which of the picture's tokens is at each

    def within(self, start: int, end: int, new_start: int = 0) -> "Placement":
        """Return what lies in the places [start, end), as if those began at `new_start`."""
        first, last = np.searchsorted(self.places, (start, end))
        return Placement(self.picture, self.places[first:last] - start + new_start, self.indices[first:last])


def place_pictures(tokens: Ints, pictures: Iterable[Picture]) -> list[Placement]:
    """Find those of the pictures that the tokens have. Raises `ValueError` for an id that belongs to none of them."""
    places = np.flatnonzero(tokens >= FIRST_PICTURE_ID)
    ids = tokens[places]
    placements = []
    for picture in dict.fromkeys(pictures):
        indices = ids - picture.first_id
        is_own = (indices >= 0) & (indices < picture.tokens)
        if is_own.any():
            placements.append(Placement(picture, places[is_own], indices[is_own]))
    if sum(len(placement.places) for placement in placements) != len(places):
        raise ValueError("the tokens have the ids of a picture that is not among their `pictures`")
    return placements


def grid_offsets(length: int, placements: list[Placement]) -> tuple[Ints, Ints]:
    """Say how positions with three axes differ from a plain count of the tokens.

    A picture's tokens all have the time of its first, and add their row and their column on the other two axes. The
    text after it goes on as if the picture had been as long as its longer side. Returns `shifts` [length + 1], which
    the pictures before each place cause, and `turns` [length, 3], which a picture adds to that for its own tokens.
    """
    steps = np.zeros(length + 1, np.int64)
    turns = np.zeros((length, 3), np.int64)
    for placement in placements:
        picture = placement.picture
        assert picture.grid is not None
        row, column = np.divmod(placement.indices, picture.grid[1])
        turns[placement.places] = np.stack([np.zeros_like(row), row, column], 1) - placement.indices[:, None]
        last_places = placement.places[placement.indices == picture.tokens - 1]
        steps[last_places + 1] = max(picture.grid) - picture.tokens
    return steps.cumsum(), turns


def picture_runs(tokens: Ints) -> list[tuple[int, int]]:
    """Return the start and the end of each unbroken run of pictures' tokens."""
    edges = np.flatnonzero(np.diff(tokens >= FIRST_PICTURE_ID, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
