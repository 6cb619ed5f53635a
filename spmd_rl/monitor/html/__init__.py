"""The report: one HTML file that loads nothing else.
It is drawn from the files of a run's folder, so it needs no model."""

import base64
import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import jinja2

from spmd_rl.monitor.html.charts import line_charts, phase_bars
from spmd_rl.monitor.html.hints import hints
from spmd_rl.monitor.html.history import History
from spmd_rl.storage.files import replace_file
from spmd_rl.system.terminal import printable

_HERE = Path(__file__).parent
_COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#db2777", "#0891b2", "#a16207", "#64748b")


def write_report(folders: Sequence[Path | str], file: Path | str | None = None) -> Path:
    """Raises `UsageError` for a folder that holds no run."""
    runs = [History.read(Path(folder)) for folder in folders]
    short = Counter(run.path.resolve().name for run in runs)
    names = [name if short[name := run.path.resolve().name] == 1 else str(run.path) for run in runs]
    flags = dict.fromkeys(flag for run in runs for flag in run.options if flag != "--output-dir")
    differing = [flag for flag in flags if len({str(run.options[flag]) for run in runs if flag in run.options}) > 1]
    script = (_HERE / "browser.js").read_text("utf-8")

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    page = templates.get_template("page.html").render(
        runs=[
            {"name": name, "colour": _COLOURS[at % len(_COLOURS)], "history": run, "hints": list(hints(run))}
            for at, (name, run) in enumerate(zip(names, runs, strict=True))
        ],
        charts=list(line_charts(runs)),
        results={name: [run.results.get(name, "") for run in runs] for each in runs for name in each.results},
        phases=phase_bars(runs),
        differing={flag: [run.options.get(flag, "") for run in runs] for flag in differing},
        samples=[run.samples for run in runs],
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    replace_file(file := Path(file or runs[0].path / "report.html"), page)
    return file
