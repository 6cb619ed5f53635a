"""Prints the host's peak memory with 10,000 and with 100,000 rows of pictures, and fails if they are 1 GiB apart.

    .venv/bin/python benchmarks/picture_rows.py [--train] [-- FLAGS]

Each row has a JPEG of its own, of about 30 kB, as bytes in a Parquet file with a single row group. It measures GRPO's
`--dry-run`, which reads and checks every row, or with `--train` two steps. The memory is the sum over all processes.
"""

import argparse
import contextlib
import io
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow
import pyarrow.parquet
from PIL import Image

GIB = 2**30
_BATCH_ROWS = 1000
_PICTURES = 16


def write_rows(count: int, path: Path) -> None:
    """A number after the end of each JPEG makes all files differ, which is quicker than to draw so many."""
    files = []
    for seed in range(_PICTURES):
        file = io.BytesIO()
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (224, 224, 3), np.uint8)).save(file, "JPEG")
        files.append(file.getvalue())
    batches = []
    for start in range(0, count, _BATCH_ROWS):
        rows = []
        for number in range(start, min(start + _BATCH_ROWS, count)):
            prompt = [{"role": "user", "content": "<image>How many circles are there?"}]
            image = {"bytes": files[number % _PICTURES] + str(number).encode()}
            rows.append({"prompt": prompt, "images": [image], "answer": str(number % 6)})
        batches.append(pyarrow.RecordBatch.from_pylist(rows))
    pyarrow.parquet.write_table(
        pyarrow.Table.from_batches(batches), path, row_group_size=count, compression="none", write_batch_size=64
    )


def peak_memory(command: list[str]) -> int:
    """Pages that several processes share count once."""
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(each.memory_full_info().pss for each in (process, *process.children(recursive=True))))
        time.sleep(0.2)
    if process.returncode:
        sys.exit("the run failed")
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", action="store_true", help="train two steps")
    parser.add_argument("--rows", type=int, nargs=2, default=[10_000, 100_000])
    parser.add_argument("flags", nargs="*", help="further flags of the run")
    options = parser.parse_args()
    peaks = []
    for count in options.rows:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "rows.parquet")
            write_rows(count, path)
            pyarrow.default_memory_pool().release_unused()
            command = [sys.executable, "-m", "spmd_rl.launch", "grpo", "--recipe", "pictures-quickstart"]
            command += ["--data.train", str(path), "--steps", "2", "--output-dir", f"{scratch}/run", *options.flags]
            if not options.train:
                command.append("--dry-run")
            start = time.time()
            peaks.append(peak_memory(command))
            size = path.stat().st_size / GIB
            print(
                f"{count:9,} rows in {size:.2f} GiB: {time.time() - start:.0f} s, {peaks[-1] / GIB:.2f} GiB", flush=True
            )
    if peaks[1] - peaks[0] > GIB:
        sys.exit("the memory has grown by more than 1 GiB")


if __name__ == "__main__":
    main()
