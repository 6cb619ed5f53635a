"""What a job of several ranks checks before it loads a model: its cards, its exchanges, and that its inputs agree."""

import os
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from spmd_rl.errors import RunError, UsageError
from spmd_rl.system.distributed import Mesh
from spmd_rl.system.roll_call import describe_by_node
from spmd_rl.system.terminal import note, say

_MOST_SECONDS = 300.0  # NCCL may take minutes to connect a large job
_TIMED_BYTES = {"cuda": 2**26, "cpu": 2**18}
_SECONDS_BETWEEN_LOOKS = 0.5
_FAILED = "spmd_rl/first_exchange_failed"  # a key in the store


@dataclass(frozen=True)
class Place:
    """Where a rank runs."""

    node: str
    card: str | None  # its GPU's UUID
    nccl_host: str | None  # NCCL takes ranks with different values for different nodes, and lets those share a card


@dataclass
class _Trial:
    """How a rank's exchanges have gone."""

    seconds: float | None = None  # of the timed one, once it is done
    error: str | None = None


def check_cluster(mesh: Mesh) -> None:
    """Collective. Raise an error that names the nodes at fault, or print how fast the ranks exchange."""
    if mesh.size == 1:
        return
    places = mesh.gather_objects(_find_place(mesh.device))
    check_cards(places)
    trial = _Trial()
    patience = min(mesh.parallel.timeout, _MOST_SECONDS)
    # A thread, since an exchange that hangs cannot be interrupted.
    thread = threading.Thread(target=_try_exchanges, args=(mesh, trial), name="cluster-check", daemon=True)
    store = mesh.store.clone()  # NCCL may hold the first connection while it waits
    thread.start()
    _wait_for_trial(store, thread, patience)
    trials = mesh.gather_objects(trial)
    _check_trials(trials, places, patience)

    seconds = max(trial.seconds or 0.0 for trial in trials)
    sent = 2 * _TIMED_BYTES[mesh.device.type] * (mesh.size - 1) / mesh.size
    nodes = len({place.node for place in places})
    note(
        f"cluster   {mesh.size} ranks on {nodes} node(s); in an all-reduce, each sends {sent / seconds / 1e9:.3g} GB/s"
    )


def check_cards(places: list[Place]) -> None:
    """Refuse ranks that share a GPU. Where the user has arranged that with NCCL, only warn."""
    ranks_by_card = defaultdict(list)
    for rank, place in enumerate(places):
        if place.card is not None:
            ranks_by_card[place.card].append(rank)
    for card, ranks in ranks_by_card.items():
        if len(ranks) == 1:
            continue
        message = f"{_describe_ranks(ranks, places)} have the same GPU, {card}"
        if len({places[rank].nccl_host for rank in ranks}) < len(ranks):
            raise UsageError(f"{message}; start one torchrun on each node, and let it see all that node's GPUs")
        say(f"warning: {message}")


def check_same_inputs(mesh: Mesh, rows: dict[str, str], fingerprint_files: Callable[[], dict[str, str]]) -> None:
    """Collective. Refuse rows that differ between ranks, and files that differ between nodes.

    Fingerprints are by their subject. Those of files take long, so only the first rank of each node makes them.
    """
    nodes = mesh.gather_objects(socket.gethostname())
    difference = _find_difference(dict(enumerate(mesh.gather_objects(rows))), nodes)
    if difference is not None:
        subject, ranks = difference
        raise UsageError(
            f"the ranks have different rows for {subject}: those of {ranks} are not the first one's. "
            "All must have the same, in the same order"
        )

    firsts = [rank for rank, local in enumerate(mesh.gather_objects(os.environ["LOCAL_RANK"])) if local == "0"]
    if len(firsts) < 2:
        return
    files = mesh.gather_objects(fingerprint_files() if mesh.rank in firsts else {})
    difference = _find_difference({rank: files[rank] for rank in firsts}, nodes)
    if difference is not None:
        subject, ranks = difference
        raise UsageError(
            f"the nodes differ in {subject}: {ranks} has not read the same as rank 0 on {nodes[0]}. "
            "Copy the files anew, or keep them on a file system that all nodes share"
        )


def _find_difference(fingerprints: dict[int, dict[str, str]], nodes: list[str]) -> tuple[str, str] | None:
    """Return the first subject on which the ranks disagree, and in words the ranks that are unlike rank 0."""
    for subject, first in fingerprints[0].items():
        unlike = {rank: nodes[rank] for rank, own in fingerprints.items() if own.get(subject) != first}
        if unlike:
            return subject, describe_by_node(unlike)
    return None


def _find_place(device: torch.device) -> Place:
    card = None
    if device.type == "cuda":
        card = str(torch.cuda.get_device_properties(device).uuid)
    return Place(socket.gethostname(), card, os.environ.get("NCCL_HOSTID"))


def _try_exchanges(mesh: Mesh, trial: _Trial) -> None:
    """Add up the ranks' numbers twice: once to connect, and once against the clock."""
    try:
        if mesh.device.type == "cuda":
            torch.cuda.set_device(mesh.device)  # each thread has its own
        values = torch.empty(_TIMED_BYTES[mesh.device.type] // 8, dtype=torch.int64, device=mesh.device)
        for _ in range(2):
            values.fill_(mesh.rank + 1)
            torch.get_device_module(mesh.device).synchronize()
            start = time.perf_counter()
            dist.all_reduce(values)
            torch.get_device_module(mesh.device).synchronize()
            seconds = time.perf_counter() - start
            if (values != mesh.size * (mesh.size + 1) // 2).any():
                trial.error = "it gave a wrong sum"
        del values
        torch.cuda.empty_cache()  # the memory plan comes later
        trial.seconds = seconds
    except RuntimeError as error:
        trial.error = str(error)
        mesh.store.set(_FAILED, "")


def _wait_for_trial(store: dist.Store, thread: threading.Thread, patience: float) -> None:
    """Wait until this rank's trial ends, or another's has failed: then this one may be waiting for it."""
    deadline = time.monotonic() + patience
    while thread.is_alive() and time.monotonic() < deadline:
        thread.join(_SECONDS_BETWEEN_LOOKS)
        if thread.is_alive() and store.check([_FAILED]):
            return


def _check_trials(trials: list[_Trial], places: list[Place], patience: float) -> None:
    failed = [rank for rank, trial in enumerate(trials) if trial.error is not None]
    if failed:
        raise RunError(f"the first exchange failed for {_describe_ranks(failed, places)}: {trials[failed[0]].error}")
    waiting = [rank for rank, trial in enumerate(trials) if trial.seconds is None]
    if waiting:
        advice = "on GPUs, NCCL_DEBUG=INFO shows which network has been chosen"
        ranks = _describe_ranks(waiting, places)
        raise RunError(f"the first exchange did not end within {patience:g} s for {ranks}; {advice}")


def _describe_ranks(ranks: Iterable[int], places: list[Place]) -> str:
    return describe_by_node({rank: places[rank].node for rank in ranks})
