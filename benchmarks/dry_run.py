"""Times `--dry-run` on files of 100,000 and of 1,000,000 chat prompts, and prints its peak memory.

    .venv/bin/python benchmarks/dry_run.py

The prompts have about 60 tokens. It needs SmolLM2's tokenizer.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def measure(rows: int, folder: Path) -> None:
    with (path := folder / "rows.jsonl").open("w") as file:
        for i in range(rows):
            question = f"A shop sells {i} apples on Monday and {i % 97} more on Tuesday. How many is that in all?"
            print(json.dumps({"prompt": [{"role": "user", "content": question}], "answer": i + i % 97}), file=file)
    command, start = [sys.executable, "-m", "spmd_rl.grpo", "--dry-run", "--data.train", path], time.time()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status or usage.ru_maxrss > 2 * 2**20:
        sys.exit("the dry run failed, or took more than 2 GiB")
    print(f"{rows:9,} rows: {time.time() - start:.0f} s, {usage.ru_maxrss / 2**20:.2f} GiB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for count in (100_000, 1_000_000):
            measure(count, Path(scratch))
