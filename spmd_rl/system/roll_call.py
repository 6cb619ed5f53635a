"""Waits for all ranks to reach their store, and names those that do not. torch would blame a rank that waits."""

import os
import socket
import time
from collections import defaultdict

import torch.distributed as dist

from spmd_rl.errors import RunError
from spmd_rl.system.terminal import note, speaking

_SECONDS_BEFORE_WARNING = 60.0  # a rank may be late for a good reason, such as a download
_SECONDS_BETWEEN_LOOKS = 0.05


def wait_for_all_ranks(store: dist.Store, rank: int, size: int, timeout: float) -> None:
    """Collective, before there is a process group."""
    keys = [f"spmd_rl/present/{number}" for number in range(size)]
    store.set(keys[rank], socket.gethostname())
    start = time.monotonic()
    next_report = min(_SECONDS_BEFORE_WARNING, timeout)
    while not store.check(keys):
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        if time.monotonic() - start < next_report:
            continue
        nodes = {number: store.get(key).decode() for number, key in enumerate(keys) if store.check([key])}
        if len(nodes) == size:
            return
        message = f"{_describe_absent(nodes, size)} did not join within {next_report:g} s"
        if next_report == timeout:
            raise RunError(f"{message} (--parallel.timeout)")
        if rank == min(nodes):  # the first rank may be the one that is missing
            with speaking(True):
                note(f"warning: {message}; the others wait for up to {timeout:g} s")
        next_report = timeout


def _describe_absent(nodes: dict[int, str], size: int) -> str:
    """`nodes` has the node of each rank that is present. One with no such rank is known only by torchrun's number."""
    ranks_on_a_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    names = {rank // ranks_on_a_node: node for rank, node in nodes.items()}
    absent = {}
    for rank in range(size):
        if rank not in nodes:
            number = rank // ranks_on_a_node
            absent[rank] = names.get(number, f"the node with --node-rank {number}")
    return describe_by_node(absent)


def describe_by_node(nodes: dict[int, str]) -> str:
    """Name some ranks together with their nodes. `nodes` has the node of each."""
    by_node = defaultdict(list)
    for rank, node in nodes.items():
        by_node[node].append(str(rank))
    return " and ".join(f"rank {', '.join(ranks)} on {node}" for node, ranks in by_node.items())
