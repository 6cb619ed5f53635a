"""What `launch/run PROGRAM [flags]` does once the environment exists: check the options, then start torchrun.

Options before the program's name go to torchrun, to join several nodes. `--status` there starts nothing, and
prints whether the run is `finished` or `unfinished`.
"""

import importlib
import itertools
import logging
import os
import signal
import sys

import psutil

from spmd_rl import export, report
from spmd_rl.config import EvalConfig, RunConfig
from spmd_rl.errors import UsageError
from spmd_rl.run import cli
from spmd_rl.storage.run_folder import RunFolder

_PROGRAMS = ("grpo", "sft", "dpo", "distill", "eval", "export", "report")
_USAGE = f"usage: launch/run [--TORCHRUN-OPTION=VALUE ...] {{{','.join(_PROGRAMS)}}} [--help] [flags]"


def main(args: list[str]) -> None:
    if args[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return
    own = list(itertools.takewhile(lambda word: word.startswith("-"), args))
    name, *flags = args[len(own) :] or [None]  # type: ignore[list-item]
    if name not in _PROGRAMS:
        raise UsageError(f"{f'there is no program {name!r}' if name else 'name a program'}\n{_USAGE}")
    if name == "report":
        report.main(flags)
        return
    if name == "export":
        export.export(export.options(flags))
        return
    program = importlib.import_module(module := f"spmd_rl.{name}")
    config = program.options(flags)  # before importing torch, which alone takes seconds
    if "--status" in own:
        is_done = name == "eval" or config.dry_run or RunFolder(config.output_dir).is_finished(config.steps)
        print("finished" if is_done else "unfinished")
    elif config.dry_run:
        (program.evaluate if name == "eval" else program.train)(config)
    else:
        _torchrun(own, ["-m", module, *flags], config)


def _torchrun(options: list[str], command: list[str], config: RunConfig | EvalConfig) -> None:
    # torchrun itself would die of SIGUSR1, and kill the ranks 30 s after a SIGTERM, saved or not.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, _pass_to_ranks)

    import torch
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    alone = not any(option.startswith(("--nnodes", "--rdzv", "--master")) for option in options)
    ranks = torch.cuda.device_count() or (config.fewest_ranks if alone else 1)
    defaults = [f"--nproc-per-node={ranks}", "--signals-to-handle=SIGINT,SIGHUP,SIGQUIT"]
    defaults += ["--standalone", "--local-addr=127.0.0.1"] if alone else []
    defaults += [f"--node-rank={os.environ['SLURM_NODEID']}"] if not alone and "SLURM_NODEID" in os.environ else []
    for name in ("torch.distributed.run", "torch.distributed.elastic"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        torchrun.main([*defaults, *options, *command])
    except SignalException as stop:
        sys.exit(128 + stop.sigval)
    except ChildFailedError as error:  # the rank has said why, and torchrun's own traceback would bury that
        rank, failure = error.get_first_failure()
        if failure.exitcode < 0:
            sys.exit(
                f"rank {rank} was killed by {failure.signal_name()}; see the logs in {config.output_dir or 'runs/eval'}"
            )
        sys.exit(failure.exitcode)


def _pass_to_ranks(number: int, _: object) -> None:
    if not (ranks := psutil.Process().children()):
        os._exit(0)  # nothing has started, so there is nothing to save
    for rank in ranks:
        os.kill(rank.pid, number)


def command() -> None:
    """`spmd-rl`, which stands for `launch/run` where the package is installed."""
    cli.run(lambda: main(sys.argv[1:]))


if __name__ == "__main__":
    command()
