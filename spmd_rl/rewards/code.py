"""The built-in `code` reward: the share of a row's tests that a completion's Python passes.

The limits keep accidents from costing a run. They are no security boundary: the code has all of the user's rights.
"""

import contextlib
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

COLUMNS = ("tests", "test_list", "test_cases", "test", "verification_info")
_FILE_BYTES = 2**20
_BLOCK = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *```", re.S | re.M)
# The mark is written last, so a program that exits early has passed nothing.
_RUNNER = """
import os, resource, sys
memory, size, name, mark = sys.argv[1:]
del sys.argv[1:]
for limit, most in ((resource.RLIMIT_AS, memory), (resource.RLIMIT_FSIZE, size), (resource.RLIMIT_CORE, 0)):
    resource.setrlimit(limit, (int(most), int(most)))
sources, mark = [open(file, "rb").read() for file in ("program.py", "test.py")], os.path.abspath(mark)
sys.modules[name] = module = type(sys)(name)
for source in sources:
    exec(source, vars(module))
os.mkdir(mark)
"""


@dataclass(frozen=True)
class Test:
    """Statements that must run through after the program, or else an input and its output."""

    statements: str = ""
    input: str = ""
    output: str | None = None


def tests_of(fields: Mapping[str, Any]) -> list[Test]:
    """None, unless all can be read."""
    given = next((fields[name] for name in COLUMNS if fields.get(name)), None)
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        given = json.loads(given)  # type: ignore[arg-type]
    if isinstance(given, dict) and given.get("language", "python") == "python":
        given = given.get("test_cases")
    given = [given] if isinstance(given, str) else given if isinstance(given, list) else []
    if all(isinstance(each, str) for each in given):
        setup, entry = fields.get("test_setup_code") or "", fields.get("entry_point")
        return [Test(f"{setup}\n{x}\n" + f"check({entry})" * bool(entry and "def check(" in x)) for x in given]
    if all(isinstance(x, dict) and all(isinstance(x.get(key), str) for key in ("input", "output")) for x in given):
        return [Test("", each["input"], each["output"]) for each in given]
    return []


def share_passed(completion: str, tests: list[Test], seconds: float, mib: int) -> float:
    """Of its last block of Python, or without one of all of it. Once a test runs out of time, the rest fail too."""
    reply, passed = completion.rpartition("</think>")[2], 0
    blocks = [text for language, text in _BLOCK.findall(reply) if language.lower() in ("", "py", "python", "python3")]
    with contextlib.suppress(subprocess.TimeoutExpired):
        for test in tests if "<think>" not in reply else ():
            passed += _passes(blocks[-1] if blocks else reply, test, seconds, mib)
    return passed / len(tests)


def _passes(program: str, test: Test, seconds: float, mib: int) -> bool:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, tempfile.TemporaryFile() as printed:
        folder, mark, name = Path(scratch), secrets.token_hex(), "solution" if test.output is None else "__main__"
        for file, text in {"program.py": program, "test.py": test.statements, "input": test.input}.items():
            (folder / file).write_text(text, "utf-8", "replace")
        command = [sys.executable, "-I", "-X", "utf8", "-c", _RUNNER, str(mib * 2**20), str(_FILE_BYTES), name, mark]
        environment = {"PATH": os.defpath, "HOME": scratch, "TMPDIR": scratch, "OMP_NUM_THREADS": "1"}
        with (folder / "input").open() as given:
            streams: Any = {"stdin": given, "stdout": printed, "stderr": subprocess.DEVNULL}
            process = subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **streams)
        try:
            process.wait(seconds)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if test.output is None:
            return (folder / mark).exists()
        printed.seek(0)
        return process.returncode == 0 and _lines(printed.read().decode(errors="replace")) == _lines(test.output)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.strip().splitlines()]
