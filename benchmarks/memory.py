"""Runs GRPO in many settings with no memory flag, and holds each plan's estimated peak against the measured one.

    .venv/bin/python benchmarks/memory.py                 all settings, one after another
    .venv/bin/python benchmarks/memory.py 4b 1.7b-8k      some of them

It needs a GPU to itself, and for the 8B shape a host with 110 GiB. It fails if a run does, if one has to repeat a pass
for lack of memory, or if an estimate is more than 10% off.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from run import WORKLOADS, Workload, arguments

TOLERANCE = 0.1
A, C = WORKLOADS["A"], WORKLOADS["C"]


@dataclass(frozen=True)
class Setting:
    shape: str
    workload: Workload
    flags: str = ""
    ranks: int = 1
    resumed: bool = False


SETTINGS = {
    "1.7b": Setting("qwen3-1.7b", A),
    "1.7b-8k": Setting("qwen3-1.7b", C),
    "1.7b-32k": Setting("qwen3-1.7b", replace(C, prompts=8, new_tokens=32768)),
    "1.7b-resumed": Setting("qwen3-1.7b", A, "--checkpoint.keep 1", resumed=True),
    "1.7b-two-ranks": Setting("qwen3-1.7b", replace(A, prompts=16), ranks=2),
    "4b": Setting("qwen3-4b", A),
    "4b-reference": Setting("qwen3-4b", replace(C, prompts=16, new_tokens=2048), "--loss.kl-coef 0.01"),
    "8b": Setting("qwen3-8b", A),
    "8b-lora-4k": Setting("qwen3-8b", replace(C, prompts=8, new_tokens=4096), "--lora.rank 32"),
}


def measure(setting: Setting, launcher: list[str], sharing: bool, folder: Path) -> tuple[float, float] | None:
    """The estimated and the measured GiB on a card, over two steps. None if the run failed, or ran out of memory."""
    command = [sys.executable, *(launcher if setting.ranks > 1 else ())]
    command += [*arguments(setting.workload, setting.shape, 2, folder), *setting.flags.split()]
    for more in [["--steps", "1"]] * setting.resumed + [[]]:
        result = subprocess.run([*command, *more], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        print(result.stdout, flush=True)
        if result.returncode or "out of memory" in result.stdout:
            return None
    (estimate,) = re.findall(r"estimated peak ([\d.]+) GiB", result.stdout)
    lines = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
    return float(estimate) * (setting.ranks if sharing else 1), max(line["memory/gpu_peak_gib"] for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", choices=SETTINGS)
    parser.add_argument("--sharing", metavar="ARGS", help="Python's arguments that start two ranks on one card")
    args = parser.parse_args()
    launcher = shlex.split(args.sharing or "-m torch.distributed.run --standalone --nproc-per-node 2")

    results = {}
    for name in args.settings or SETTINGS:
        with tempfile.TemporaryDirectory() as scratch:
            results[name] = measure(SETTINGS[name], launcher, bool(args.sharing), Path(scratch))
    print(f"{'':16}{'estimated, GiB':>16}{'measured, GiB':>16}{'error':>8}")
    for name, x in results.items():
        print(f"{name:16}" + (f"{x[0]:16.1f}{x[1]:16.1f}{x[0] / x[1] - 1:8.1%}" if x else f"{'failed':>16}"))
    sys.exit(not all(x and abs(x[0] / x[1] - 1) <= TOLERANCE for x in results.values()))


if __name__ == "__main__":
    main()
