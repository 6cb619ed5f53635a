"""Bin packing and load balancing over plain sizes. Results are lists of indices into the sizes."""

import bisect
import heapq
from collections.abc import Sequence
from typing import Literal

type Method = Literal["mffd", "ffd"]


def pack(sizes: Sequence[int], budget: int, method: Method = "mffd") -> list[list[int]]:
    """Few bins of at most `budget` each. An item above the budget gets a bin to itself."""
    items = _Items(sizes)
    bins = _bins_around_large_items(items, budget) if method == "mffd" else []
    # Filling one bin after another with the largest item that fits is first-fit decreasing.
    for contents in bins:
        items.fill(contents, budget)
    while items.left:
        bins.append([items.left.pop()])
        items.fill(bins[-1], budget)
    return bins


def pack_for_ranks(
    sizes: Sequence[int], budget: int, ranks: int, method: Method = "mffd", multiple: int = 1
) -> list[list[list[int]]]:
    """Each rank's bins: equally many on every rank, since ranks step together, and about equal in total.

    Their number is a multiple of `multiple`. A bin is empty only on a rank that has fewer items than bins.
    """
    shares = [
        [[share[i] for i in contents] for contents in pack([sizes[i] for i in share], budget, method)]
        for share in balance(sizes, ranks)
    ]
    count = -(-max(map(len, shares)) // multiple) * multiple
    for bins in shares:
        while len(bins) < count:
            fullest = max(bins, key=len, default=[])
            bins.append(fullest[1::2])
            del fullest[1::2]
    return shares


def balance(sizes: Sequence[int], parts: int) -> list[list[int]]:
    """Deal the items, largest first, each to the lightest part. Totals differ by at most one item."""
    shares: list[list[int]] = [[] for _ in range(parts)]
    loads = [(0, part) for part in range(parts)]
    for item in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        load, part = loads[0]
        shares[part].append(item)
        heapq.heapreplace(loads, (load + sizes[item], part))
    return shares


class _Items:
    """The items not yet in a bin, smallest first."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = sizes
        self.left = sorted(range(len(sizes)), key=lambda i: (sizes[i], -i))

    def count_up_to(self, size: float) -> int:
        return bisect.bisect_right(self.left, size, key=self.sizes.__getitem__)

    def take_largest(self, at_most: float, above: float = -1) -> list[int]:
        """The largest item in this range of sizes, as a list of one or none."""
        end = self.count_up_to(at_most)
        return [self.left.pop(end - 1)] if end > self.count_up_to(above) else []

    def total(self, contents: list[int]) -> int:
        return sum(self.sizes[i] for i in contents)

    def fill(self, contents: list[int], budget: int) -> None:
        room = budget - self.total(contents)
        while item := self.take_largest(room):
            contents += item
            room -= self.total(item)


def _bins_around_large_items(items: _Items, budget: int) -> list[list[int]]:
    """Johnson and Garey's modification: each item over half a bin gets a medium one, or else two small ones."""
    bins = []
    while large := items.take_largest(float("inf"), above=budget / 2):
        bins.append(large)
    for contents in bins:
        contents += items.take_largest(budget - items.total(contents), above=budget / 3)
    for contents in reversed(bins):
        first_small = items.count_up_to(budget / 6)
        pair = items.left[first_small : items.count_up_to(budget / 3)][:2]
        if len(contents) == 1 and len(pair) == 2 and items.total(contents + pair) <= budget:
            contents.append(items.left.pop(first_small))
            contents += items.take_largest(min(budget - items.total(contents), budget / 3), above=budget / 6)
    return bins
