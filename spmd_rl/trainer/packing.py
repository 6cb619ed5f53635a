"""Bin packing and load balancing over plain sizes. Results are lists of indices into the sizes."""

import bisect
import heapq
from collections.abc import Sequence


def pack(sizes: Sequence[int], budget: int) -> list[list[int]]:
    """First-fit decreasing: few bins of at most `budget` each. An item above the budget gets a bin to itself."""
    left, bins = sorted(range(len(sizes)), key=lambda i: (sizes[i], -i)), []
    while left:  # filling one bin after another with the largest item that fits comes to the same
        contents = [left.pop()]
        room = budget - sizes[contents[0]]
        while fitting := bisect.bisect_right(left, room, key=sizes.__getitem__):
            contents.append(left.pop(fitting - 1))
            room -= sizes[contents[-1]]
        bins.append(contents)
    return bins


def pack_for_ranks(sizes: Sequence[int], budget: int, ranks: int, multiple: int = 1) -> list[list[list[int]]]:
    """Each rank's bins: equally many on every rank, since ranks step together, and about equal in total.

    Their number is a multiple of `multiple`. A bin is empty only on a rank that has fewer items than bins.
    """
    shares = [
        [[share[i] for i in contents] for contents in pack([sizes[i] for i in share], budget)]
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
