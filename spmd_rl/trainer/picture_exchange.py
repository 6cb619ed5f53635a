"""A picture is often sampled on one rank and trained on another. Sending its rows is far quicker than the tower."""

from collections.abc import Iterable

import torch
import torch.distributed as dist

from spmd_rl.batch import Picture
from spmd_rl.model.tower import Tower


def fetch_rows(tower: Tower, pictures: Iterable[Picture], group: dist.ProcessGroup) -> None:
    """Collective over the group. Get the rows of those of the pictures that only another rank's tower has kept."""
    if group.size() == 1:
        return
    lacking = {picture.digest: picture for picture in tower.lacking(pictures)}
    kept = {picture.digest: picture for picture in tower.kept}
    reports: list[tuple[list[str], list[str]]] = [([], [])] * group.size()
    dist.all_gather_object(reports, (list(lacking), list(kept)), group)
    holders = {digest: rank for rank, (_, held) in enumerate(reports) for digest in held}
    if not any(digest in holders for wanted, _ in reports for digest in wanted):
        return

    outgoing = [[kept[digest] for digest in wanted if holders.get(digest) == group.rank()] for wanted, _ in reports]
    incoming: list[list[Picture]] = [[] for _ in reports]
    for digest, picture in lacking.items():
        if digest in holders:
            incoming[holders[digest]].append(picture)

    sent = torch.cat([tower.rows_at([]), *(tower.rows(picture) for part in outgoing for picture in part)])
    received = sent.new_empty(sum(_count_tokens(incoming)), *sent.shape[1:])
    dist.all_to_all_single(received, sent, _count_tokens(incoming), _count_tokens(outgoing), group)
    tower.keep([picture for part in incoming for picture in part], received)


def _count_tokens(pictures_by_rank: list[list[Picture]]) -> list[int]:
    return [sum(picture.tokens for picture in pictures) for pictures in pictures_by_rank]
