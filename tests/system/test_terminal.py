import io
import os
import pty

import pytest

from spmd_rl.system import terminal


@pytest.fixture(autouse=True)
def without_waiting(monkeypatch):
    monkeypatch.setattr(terminal, "_SECONDS_TO_BAR", 0)
    monkeypatch.setattr(terminal, "_SECONDS_BETWEEN_LINES", 30)


def test_a_long_phase_logs_plain_lines_with_an_estimate_and_a_short_one_nothing(monkeypatch):
    times = iter([0, 10, 40, 50, 90])
    monkeypatch.setattr(terminal, "_errors", log := io.StringIO())
    monkeypatch.setattr(terminal.time, "monotonic", lambda: next(times))
    assert list(terminal.counted("abcd", "working")) == list("abcd")
    assert log.getvalue() == "working: 25% after 0:40, about 2:00 left\nworking: 75% after 1:30, about 0:30 left\n"


def test_a_terminal_gets_a_bar_that_is_wiped_at_the_end(monkeypatch):
    screen, device = pty.openpty()
    pty.tty.tcsetwinsize(device, (24, 80))
    with os.fdopen(device, "w") as file:
        monkeypatch.setattr(terminal, "_errors", file)
        with terminal.progress("working") as report:
            terminal.time.sleep(0.2)
            report(0.5)
        file.flush()
        *_, bar, wiped, end = os.read(screen, 4096).decode().split("\r")
    os.close(screen)
    assert bar.startswith("working  50% |") and bar.endswith(" left")
    assert (wiped.strip(), end) == ("", "")
