"""The libraries' kernels for recurrent layers have hundreds of configurations, of which Triton finds the fastest.

It compiles one after another, and times each for an eighth of a second. That held up the first run of a delta net for
more than five minutes. Here a kernel's configurations compile side by side, and each is timed briefly.
"""

import functools
from concurrent.futures import ThreadPoolExecutor

from spmd_rl.system.forks import own_cores

_MILLISECONDS = {"warmup": 2, "rep": 10}


def apply() -> None:
    from triton import Config  # without a GPU, Triton must not be imported before it is told to interpret
    from triton.runtime import Autotuner, driver
    from triton.runtime._async_compile import AsyncCompileMode

    time_one = Autotuner._bench

    def compile_all_and_time_one(tuner: Autotuner, *args: object, config: Config, **options: object) -> list[float]:
        configs = tuner.prune_configs(options)
        if config == configs[0]:
            with ThreadPoolExecutor(own_cores()) as threads, AsyncCompileMode(threads, ignore_errors=True):
                for each in configs:  # one that fails raises again when it is timed
                    tuner.fn.run(*args, **options | each.all_kwargs() | {"warmup": True})
            if tuner._do_bench is None:
                tuner.do_bench = functools.partial(driver.active.get_benchmarker(), **_MILLISECONDS)
        return time_one(tuner, *args, config=config, **options)

    Autotuner._bench = compile_all_and_time_one
