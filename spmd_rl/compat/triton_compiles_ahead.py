"""Triton compiles each kernel at its first launch, one after another, and a run has about fifty.

It can compile in threads, but a launch then still waits for its kernel. So a caller first goes through its work with
the launches left out. The real launch later waits for whatever is left of its kernel's compilation.
"""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from triton.runtime import JITFunction
from triton.runtime._async_compile import AsyncCompileMode, active_mode

from spmd_rl.system.forks import own_cores


@contextlib.contextmanager
def compiling_only(package: str = "spmd_rl.kernels.") -> Iterator[None]:
    """Inside this block, a launch of a kernel of that package only starts its compilation, and writes no output."""
    threads = ThreadPoolExecutor(own_cores())
    mode = AsyncCompileMode(threads)
    run = JITFunction.run

    def run_unless_ours(kernel: JITFunction, *args: object, warmup: bool, **options: object) -> object:
        if not kernel.fn.__module__.startswith(package):
            return run(kernel, *args, warmup=warmup, **options)
        token = active_mode.set(mode)  # each time, since a backward pass runs in another thread
        try:
            return run(kernel, *args, warmup=True, **options)
        finally:
            active_mode.reset(token)

    JITFunction.run = run_unless_ours
    try:
        yield
    finally:
        JITFunction.run = run
        threads.shutdown(wait=False)
