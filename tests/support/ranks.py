"""Runs a function on fresh ranks. CPU ranks are forks of one process that has imported Megatron and vLLM.

The tests' own process imports neither, so the Hugging Face oracle runs on an unpatched torch.
"""

import contextlib
import fcntl
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
import uuid
from pathlib import Path

import torch

from support.processes import MARK, assert_none_left


def _all_gpus():
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout if shutil.which("nvidia-smi") else b""
    return re.findall(r"^GPU (\d+):", listing.decode(), re.M)


# Kept in the environment for pytest's own worker processes, which inherit an emptied CUDA_VISIBLE_DEVICES.
if "GPUS_FOR_TESTS" not in os.environ:
    _present = ",".join(_all_gpus())
    os.environ["GPUS_FOR_TESTS"] = _present and os.environ.get("CUDA_VISIBLE_DEVICES", _present)
GPUS = [gpu for gpu in os.environ["GPUS_FOR_TESTS"].split(",") if gpu]

_printed = []
_OUR_SIGNAL = signal.SIGVTALRM  # ends a rank at once, and is told apart from the SIGKILL of a test
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [f"spmd_rl.{name}" for name in ("generator", "trainer.megatron", "quant.quantizers", "grpo")]
    + ["vllm.v1.worker.cpu_worker", "vllm.renderers.hf", "pytest", "hypothesis.strategies"]
)


def on_ranks(count, function, *args, **kwargs):
    """Every rank's result. An exception on any rank is raised here. No process may outlive the ranks."""
    return _run(_FORKS, [{}] * count, (function, args, kwargs))


def printed():
    """What the first of the latest ranks had on its terminal."""
    return "".join(_printed)


def on_gpus(count, function, *args, alone=False, **kwargs):
    """The same over NCCL. With too few GPUs the ranks take turns on the first, which shows nothing about speed."""
    if len(GPUS) >= count:
        return _on_gpus([{"CUDA_VISIBLE_DEVICES": ",".join(GPUS)}] * count, (function, args, kwargs), alone)
    # NCCL refuses two ranks on one GPU of one host. So each is a host of its own, and they talk over the loopback.
    node = {"CUDA_VISIBLE_DEVICES": GPUS[0], "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "GLOO_SOCKET_IFNAME": "lo"}
    node |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1, "NCCL_RAS_ENABLE": 0, "VLLM_ALLREDUCE_USE_SYMM_MEM": 0}
    nodes = [node | {"NCCL_HOSTID": uuid.uuid4().hex} for _ in range(count)]
    return _on_gpus(nodes, (_without_peers, (pickle.dumps((function, args, kwargs)),), {}), alone)


def on_gpu(function, *args, alone=False):
    """One rank's result. Tests share the GPU, but for one that must be `alone` on it."""
    return _on_gpus([{"CUDA_VISIBLE_DEVICES": GPUS[0]}], (function, args, {}), alone)[0]


def _on_gpus(environments, job, alone=False):
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        return _run(multiprocessing.get_context("spawn"), environments, job)


def _without_peers(job):
    """Before it uses its own all-reduce, vLLM asks whether device 0 can reach device 1, of which there is none."""
    importlib.import_module("spmd_rl.generator")
    reduction = importlib.import_module("vllm.distributed.device_communicators.custom_all_reduce")
    reduction._can_p2p = lambda *_: False  # noqa: SLF001
    function, args, kwargs = pickle.loads(job)
    return function(*args, **kwargs)


def _run(context, environments, job):
    with socket.socket() as holder, tempfile.TemporaryDirectory() as scratch:
        # Bound but not listening: the first rank can take the port, and no other test's connection is given it.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        count, common = len(environments), {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": holder.getsockname()[1]}
        common |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, MARK: scratch}
        folder = Path(scratch)
        processes = [
            context.Process(target=_rank, args=(rank, common | own, pickle.dumps(job), folder))
            for rank, own in enumerate(environments)
        ]
        try:
            for process in processes:
                process.start()
            failed = _first_to_fail(processes)
        finally:
            _end(processes)
        assert_none_left(scratch)
        _printed[:] = [(folder / "0.log").read_text()] if (folder / "0.log").exists() else []
        if failed is not None:
            raise_the_cause([process.exitcode for process in processes], failed, folder)
        return [torch.load(folder / f"{rank}.result", weights_only=False) for rank in range(count)]


def _first_to_fail(processes):
    running = {process.sentinel: rank for rank, process in enumerate(processes)}
    while running:
        rank = running.pop(multiprocessing.connection.wait(running)[0])
        processes[rank].join()
        if processes[rank].exitcode:
            return rank
    return None


def _end(processes):
    for process in (process for process in processes if process.is_alive()):
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, _OUR_SIGNAL)
        process.join()


def raise_the_cause(statuses, failed, folder):
    """A killed rank outranks every error: the others may report the lost connection before its status is in."""
    killed = [rank for rank, status in enumerate(statuses) if status < 0 and status != -_OUR_SIGNAL]
    errors = sorted(folder.glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
    rank = killed[0] if killed else int(errors[0].stem) if errors else failed
    print((folder / f"{rank}.log").read_text()[-6000:])
    assert errors and not killed, f"rank {rank} died with status {statuses[rank]}"
    raise pickle.loads(errors[0].read_bytes())


def _rank(rank, environment, job, folder):
    gc.freeze()  # or a collection would walk, and so copy, all that was imported
    os.environ.update({name: str(value) for name, value in ({"RANK": rank, "LOCAL_RANK": rank} | environment).items()})
    with (folder / f"{rank}.log").open("wb") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    torch.set_num_threads(1)
    status = 1
    try:
        function, args, kwargs = pickle.loads(job)
        torch.save(function(*args, **kwargs), folder / f"{rank}.result")  # a plain pickle would name Megatron
        status = 0
    except BaseException as error:
        traceback.print_exc()
        try:
            stored = pickle.dumps(error)
            pickle.loads(stored)
        except Exception:
            stored = pickle.dumps(RuntimeError(repr(error)))
        (partial := folder / f"{rank}.partial").write_bytes(stored)
        partial.rename(folder / f"{rank}.error")
    finally:
        sys.stdout.flush()
        os._exit(status)
