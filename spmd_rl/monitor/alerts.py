"""Tells the terminal of the troubles that the report would name, each once, while the run can still be mended."""

import re
from collections import deque
from pathlib import Path

from spmd_rl.batch import Metrics
from spmd_rl.monitor.html.hints import learning_hints
from spmd_rl.monitor.html.history import History
from spmd_rl.storage.run_folder import RunFolder
from spmd_rl.system.terminal import say

_FEWEST_STEPS, _STEPS_KEPT = 5, 200


class Alerts:
    """A tracker, as those for W&B and TensorBoard are."""

    def __init__(self, folder: Path, steps: int) -> None:
        self._folder, self._steps, self._said = folder, steps, set[str]()
        self._description = RunFolder(str(folder)).description()
        self._lines: deque[Metrics] = deque(maxlen=_STEPS_KEPT)

    def __call__(self, step: int, metrics: Metrics) -> None:
        self._lines.append({"step": step, **metrics})
        if len(self._lines) < _FEWEST_STEPS and step < self._steps and metrics.get("lr") != 0:
            return
        for hint in learning_hints(History(self._folder, *self._description, list(self._lines), [], 0, 0)):
            if (kind := re.sub(r"[^a-zA-Z]|e[-+]", "", hint)) not in self._said:
                self._said.add(kind)
                say(f"warning: {hint}")
