"""Times `--dry-run` on files of 100,000 and of 1,000,000 chats, and prints its peak memory.

    .venv/bin/python benchmarks/dry_run.py

GRPO's prompts have about 60 tokens, and SFT's rows add a reply of 10. It needs SmolLM2's tokenizer.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def measure(program: str, rows: int, folder: Path) -> None:
    with (path := folder / "rows.jsonl").open("w") as file:
        for i in range(rows):
            question = f"A shop sells {i} apples on Monday and {i % 97} more on Tuesday. How many is that in all?"
            asked, answer = {"role": "user", "content": question}, i + i % 97
            chat = {"messages": [asked, {"role": "assistant", "content": f"That is {answer} apples."}]}
            print(json.dumps(chat if program == "sft" else {"prompt": [asked], "answer": answer}), file=file)
    command, start = [sys.executable, "-m", f"spmd_rl.{program}", "--dry-run", "--data.train", path], time.time()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status or usage.ru_maxrss > 2 * 2**20:
        sys.exit("the dry run failed, or took more than 2 GiB")
    print(f"{program:4} {rows:9,} rows: {time.time() - start:.0f} s, {usage.ru_maxrss / 2**20:.2f} GiB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name, count in itertools.product(("grpo", "sft"), (100_000, 1_000_000)):
            measure(name, count, Path(scratch))
