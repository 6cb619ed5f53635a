"""What `launch/run ALGORITHM [flags]` does once the environment exists: check the options, then start torchrun."""

import importlib
import logging
import sys

from spmd_rl import cli
from spmd_rl.errors import UsageError

_ALGORITHMS = ("grpo",)


def main(args: list[str]) -> None:
    usage = f"usage: launch/run {{{','.join(_ALGORITHMS)}}} [--help] [flags]"
    if args[:1] in (["-h"], ["--help"]):
        print(usage)
        return
    if not args or args[0] not in _ALGORITHMS:
        raise UsageError(f"{f'there is no program {args[0]!r}' if args else 'name a program'}\n{usage}")
    module, flags = f"spmd_rl.{args[0]}", args[1:]
    program = importlib.import_module(module)
    config = program.options(flags)  # before importing torch, which alone takes seconds
    if config.dry_run:
        program.train(config)
        return

    import torch
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    ranks = torch.cuda.device_count() or config.parallel.tp
    for name in ("torch.distributed.run", "torch.distributed.elastic"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        torchrun.main(["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", "-m", module, *flags])
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    except ChildFailedError as error:  # the rank has said why, and torchrun's own traceback would bury that
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            sys.exit(f"rank {rank} was killed by {failure.signal_name()}; see {config.output_dir}/logs")
        sys.exit(failure.exitcode)


if __name__ == "__main__":
    cli.run(lambda: main(sys.argv[1:]))
