"""The patches that shorten the start on a GPU, as far as a CPU can run them."""

import gc
import subprocess
import sys

import pytest

from spmd_rl.system.distributed import join

from support.ranks import on_ranks
from support.runs import new_generator
from support.training import new_trainer


def build_a_runner_and_capture(folder):
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    from spmd_rl.compat.vllm import quick_start

    originals = dict(vars(GPUModelRunner))
    with join() as mesh:
        generator = new_generator(folder, new_trainer(folder, mesh), mesh)
        runner = generator._vllm.engine_core.engine_core.model_executor.driver_worker.model_runner  # noqa: SLF001
        sampled = []
        runner.sampler = lambda *_: sampled.append(True)
        runner.profile_run()
        found = {"samples_without_the_patch": bool(sampled)}

        sampled.clear()
        given = []
        gc.freeze()
        with quick_start.applied(print, given.append):
            runner.profile_run()
            found["graph_bytes"] = GPUModelRunner.capture_model(runner)
            gc.unfreeze()
            found["stays_frozen"] = gc.get_freeze_count() > 0
        gc.unfreeze()
        found["samples"] = bool(sampled)
        found["was_given_the_runner"] = given == [runner]
        found["is_undone"] = dict(vars(GPUModelRunner)) == originals and gc.get_freeze_count() == 0
        return found


def test_an_engine_starts_without_trying_its_sampler_and_hands_over_its_runner_when_it_captures(checkpoint):
    (found,) = on_ranks(1, build_a_runner_and_capture, checkpoint("llama"))
    assert found == {
        "samples_without_the_patch": True,
        "samples": False,
        "graph_bytes": 0,
        "was_given_the_runner": True,
        "stays_frozen": True,
        "is_undone": True,
    }


# Triton's compiler needs no GPU, only the name of one. A launch would fail, since this driver has nothing else.
COMPILE_WITHOUT_A_GPU = """
import threading, types
import torch, triton
from triton.backends.compiler import GPUTarget
from spmd_rl.compat.triton_compiles_ahead import compiling_only
from spmd_rl.kernels import gated_units

triton.runtime.driver.set_active(types.SimpleNamespace(
    get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: GPUTarget("cuda", 90, 32)
))
compilers = []
triton.knobs.compilation.listener = lambda **_: compilers.append(threading.current_thread())
run = triton.JITFunction.run
with compiling_only():
    output = gated_units.gated_unit(torch.zeros(4, 32, requires_grad=True))
    backward = threading.Thread(target=output.backward, args=[torch.zeros(4, 16)])
    backward.start()
    backward.join()
kernels = list(gated_units._gated_unit.device_caches[0][0].values())
assert [len(kernel.asm["cubin"]) > 0 for kernel in kernels] == [True, True]
assert len(compilers) == 2 and not {threading.main_thread(), backward} & set(compilers)
assert triton.JITFunction.run is run
"""


@pytest.mark.slow
def test_the_kernels_of_both_passes_compile_in_other_threads_and_are_not_launched(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    subprocess.run([sys.executable, "-c", COMPILE_WITHOUT_A_GPU], check=True)


TUNE_WITHOUT_A_GPU = """
import threading, types
import torch, triton
from triton.backends.compiler import GPUTarget
from spmd_rl.compat import triton_tunes_at_once
from spmd_rl.kernels import int8_weights

compiled = []
timed = []

def time_it(call, quantiles, warmup, rep):
    timed.append((len(compiled), rep))
    return [-len(timed)] * 3

triton.runtime.driver.set_active(types.SimpleNamespace(
    get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: GPUTarget("cuda", 90, 32),
    get_benchmarker=lambda: time_it,
))
triton.knobs.compilation.listener = lambda **_: compiled.append(threading.current_thread())
triton_tunes_at_once.apply()
tuner = triton.autotune([triton.Config({"ROWS": rows}) for rows in (2, 3, 4)], [])(int8_weights._round)
weight = torch.zeros(8, 32)
tuner.run(*int8_weights.empty_int8_like(weight), weight, 8, 32, HALF=16, grid=(1,), warmup=True)
assert timed == [(2, 10)] * 3, timed  # three rows cannot be compiled
assert threading.main_thread() not in compiled
assert tuner.best_config.kwargs == {"ROWS": 4}
"""


@pytest.mark.slow
def test_all_configurations_of_a_tuned_kernel_compile_in_threads_before_one_is_timed(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    subprocess.run([sys.executable, "-c", TUNE_WITHOUT_A_GPU], check=True)
