"""Runs GRPO in many settings with no memory flag, and holds each plan's estimated peak against the measured one.

    .venv/bin/python benchmarks/memory.py                 all settings, one after another
    .venv/bin/python benchmarks/memory.py 4b 32k          some of them

Each is a run as in `run.py`, and is timed too. It needs a GPU to itself, and for the 8B shape a host with 110 GiB.
It fails if a run does, if one has to repeat a pass for lack of memory, or if an estimate is more than 10% off.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from run import WORKLOADS, Workload, arguments, measure, print_table

TOLERANCE = 0.1
A, B, C = (WORKLOADS[name] for name in "ABC")


@dataclass(frozen=True)
class Setting:
    workload: Workload
    shape: str = "qwen3-1.7b"
    steps: int = 2
    flags: str = ""
    ranks: int = 1
    resumed: bool = False  # after its first step


SETTINGS = {
    "A": Setting(A, steps=4),
    "B": Setting(B, steps=4),
    "C": Setting(C, steps=4),
    "lora": Setting(A, steps=4, flags="--lora.rank 32"),
    "4b": Setting(A, "qwen3-4b"),
    "8b": Setting(A, "qwen3-8b"),
    "32k-reference": Setting(replace(C, prompts=4, new_tokens=32768), flags="--loss.kl-coef 0.01"),
    "resumed": Setting(A, resumed=True),
    "two-ranks": Setting(replace(A, prompts=8), ranks=2),
}


def try_out(setting: Setting, sharing: str | None, folder: Path) -> tuple[dict[str, str], bool] | None:
    """The figures, and whether the plan held. None if the run failed."""
    launcher = sharing or f"-m torch.distributed.run --standalone --nproc-per-node {setting.ranks}"
    given = shlex.split(launcher) if setting.ranks > 1 else []
    given += [*arguments(setting.workload, setting.shape, setting.steps, folder), *setting.flags.split()]
    first = [sys.executable, *given, "--steps", "1", "--checkpoint.keep", "1"]
    if (setting.resumed and subprocess.run(first).returncode) or not (
        found := measure(setting.workload, given, folder)
    ):
        return None
    estimate = float(found["estimated peak, GiB"]) * (setting.ranks if sharing else 1)  # the driver reads the card
    error = estimate / float(found["peak memory, GiB"]) - 1
    return found | {"error of the estimate": f"{error:+.1%}"}, abs(error) <= TOLERANCE and found[
        "passes repeated"
    ] == "0"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", choices=SETTINGS)
    parser.add_argument("--sharing", metavar="ARGS", help="Python's arguments that start two ranks on one card")
    args = parser.parse_args()

    missed = []
    for name in args.settings or SETTINGS:
        with tempfile.TemporaryDirectory() as scratch:
            figures, held = try_out(SETTINGS[name], args.sharing, Path(scratch)) or ({}, False)
        print_table(SETTINGS[name].shape, {name: figures})
        missed += [name] * (not held)
    if missed:
        sys.exit(f"the plan did not hold for {', '.join(missed)}")


if __name__ == "__main__":
    main()
