import contextlib
import functools
import os
import sys

import pytest
import torch
from hypothesis import settings

from spmd_rl.config import secrets

from support import processes, ranks

# Tests run on CPU ranks wherever they are; only `on_gpu` and `on_gpus` see a GPU.
os.environ.update(
    CUDA_VISIBLE_DEVICES="", VLLM_HOST_IP="127.0.0.1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false"
)
torch.set_num_threads(1)
sys.modules["fla"] = None  # where it is installed, Hugging Face would call its GPU kernels on the CPU too
# Ranks outnumber the cores here. If a waking thread may preempt another, gloo's collectives take far longer.
with contextlib.suppress(OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ranks.GPUS:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def one_thread(request, monkeypatch):
    """The tests run side by side, and there a program's idle threads would spin on the others' cores."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def no_earlier_secrets(monkeypatch):
    """A process hides every secret that it has seen, and so would hide one test's in another's messages."""
    monkeypatch.setattr(secrets, "_known_secrets", set())


@pytest.fixture
def leaves_no_process(monkeypatch, tmp_path):
    """For a test that starts processes by itself, and not through `ranks`."""
    monkeypatch.setenv(processes.MARK, str(tmp_path))
    yield
    processes.assert_none_left(str(tmp_path))


@pytest.fixture
def untuned_mamba(monkeypatch):
    """mamba-ssm's kernels take one configuration, where tuning them would take minutes."""
    monkeypatch.setenv("MAMBA_DETERMINISTIC", "1")
    monkeypatch.setenv("TRITON_CACHE_AUTOTUNING", "0")


@pytest.fixture
def exact_triton(monkeypatch, untuned_mamba):
    """Triton's fp32 products are TF32 unless told otherwise."""
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a tiny model by its name in `support.tiny.MODELS`."""
    from support import tiny

    return functools.cache(lambda name: tiny.write_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def seeing_model(tmp_path_factory):
    """Gives the folder of a tiny model with a vision tower and a processor, by its name in `support.seeing.SEEING`."""
    from support import seeing

    return functools.cache(lambda name: seeing.write_seeing_model(name, tmp_path_factory.mktemp(name)))
