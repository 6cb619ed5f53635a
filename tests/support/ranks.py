"""Runs a function on fresh ranks. CPU ranks are forks of one process that has imported Megatron and vLLM.

The tests' own process imports neither, so the Hugging Face oracle runs on an unpatched torch.
"""

import fcntl
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import torch

# Kept in the environment for pytest's own worker processes, which inherit the emptied variable.
_VISIBLE = os.environ.setdefault("GPUS_FOR_TESTS", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
HAS_GPU = bool(
    _VISIBLE
    and shutil.which("nvidia-smi")
    and b"GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout
)

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [f"spmd_rl.{name}" for name in ("colocation", "grpo", "loop", "rollout")]
    + ["vllm.v1.worker.cpu_worker", "pytest", "hypothesis.strategies"]
)


def on_ranks(count, function, *args, **kwargs):
    """Every rank's result. An exception on any rank is raised here."""
    return _run(_FORKS, count, {}, (function, args, kwargs))


def on_gpu(function, *args, alone=False):
    """Tests share the GPU, but for one that must be `alone` on it."""
    environment = {"CUDA_VISIBLE_DEVICES": _VISIBLE}
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        return _run(multiprocessing.get_context("spawn"), 1, environment, (function, args, {}))[0]


def _run(context, count, environment, job):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        processes = [
            context.Process(target=_rank, args=(rank, environment, pickle.dumps(job), folder)) for rank in range(count)
        ]
        try:
            for process in processes:
                process.start()
            running = {process.sentinel: rank for rank, process in enumerate(processes)}
            while running:
                rank = running.pop(multiprocessing.connection.wait(running)[0])
                processes[rank].join()
                if processes[rank].exitcode:
                    print((folder / f"{rank}.log").read_text()[-6000:])
                    errors = sorted(folder.glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
                    assert errors, f"rank {rank} died with status {processes[rank].exitcode}"
                    raise pickle.loads(errors[0].read_bytes())
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
        return [torch.load(folder / f"{rank}.result", weights_only=False) for rank in range(count)]


def _rank(rank, environment, job, folder):
    gc.freeze()  # or a collection would walk, and so copy, all that was imported
    os.environ.update({name: str(value) for name, value in (environment | {"RANK": rank, "LOCAL_RANK": rank}).items()})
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
        (folder / f"{rank}.error").write_bytes(stored)
    finally:
        sys.stdout.flush()
        os._exit(status)
