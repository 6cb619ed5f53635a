"""benchmarks/run.py as a module. It is a script, and imports its neighbours by their bare names."""

import importlib
import sys
from unittest.mock import patch

from support import ROOT

with patch.object(sys, "path", [str(ROOT / "benchmarks"), *sys.path]):
    benchmark = importlib.import_module("run")
