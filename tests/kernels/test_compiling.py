"""The attention kernels compile for each generation of GPUs, and fit into its shared memory. This needs no GPU."""

import json
import os
import subprocess
import sys

import pytest

from support import ROOT

SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227}  # of a block of threads, by compute capability, in NVIDIA's tables
HEADS = [(64, 8, "int8"), (128, 4, "int8"), (128, 16, "model"), (256, 4, "int8"), (256, 8, "model"), (512, 8, "model")]
CASES = [(capability, *heads) for capability in SHARED_KIB for heads in HEADS]
CASES += [(90, 128, 4, "fp8"), (90, 256, 4, "fp8"), (100, 128, 4, "fp8")]


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "size", "queries_per_key", "cache_type"), CASES)
def test_attention_fits_the_card(capability, size, queries_per_key, cache_type):
    script = ROOT / "tests" / "support" / "compiling.py"
    command = [sys.executable, "-P", script, str(capability), str(size), str(queries_per_key), cache_type]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    launches = json.loads(result.stdout)
    assert "spmd_rl.kernels.paged_attention._attend" in dict(launches)
    assert [(name, needed) for name, needed in launches if needed > SHARED_KIB[capability] * 1024] == []
