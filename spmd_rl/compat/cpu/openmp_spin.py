"""torch's OpenMP threads spin 300,000 rounds for each other after every operation.

Beside one busy process, the thread that they wait for has no core, and decoding on a CPU takes ten times as long.
The runtime reads its settings once, as torch is imported.
"""

import os


def apply() -> None:
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
