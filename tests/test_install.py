"""The README's steps for an environment of one's own, outside the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, tiny

UV = shutil.which("uv", path=f"{ROOT / '.tools/bin'}:{os.environ['PATH']}:{Path.home() / '.local/bin'}")


@pytest.mark.slow
@pytest.mark.timeout(2400)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_the_quick_start_by_its_named_recipe(tmp_path, source):
    """The wheel goes in by pip, and the committed state of the checkout by uv."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    environment |= {"PATH": f"{tmp_path / 'env/bin'}:{os.environ['PATH']}", "VIRTUAL_ENV": str(tmp_path / "env")}

    def run(*command):
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)

    run(sys.executable, "-m", "venv", "env")
    if source == "wheel":
        run(UV, "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT)
    package = str(next(tmp_path.glob("*.whl"))) if source == "wheel" else f"git+{ROOT.as_uri()}"
    (steps,) = re.findall(r"```sh\n(pip install .*?)```", (ROOT / "README.md").read_text(), re.S)
    for words in map(shlex.split, steps.splitlines()):
        run(*[UV] * (words[0] == "pip" and source == "git"), *(package if word == "." else word for word in words))

    start, *_, end = tiny.read_lines(tmp_path / "runs" / "grpo" / "metrics.jsonl")
    assert end["val/reward"] >= start["val/reward"] + 0.3
    assert (tmp_path / "runs" / "grpo" / "report.html").exists()
    shutil.rmtree(tmp_path / "env")
