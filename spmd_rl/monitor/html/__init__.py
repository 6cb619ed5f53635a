"""The report: one HTML file that loads nothing else.
It is drawn from the files of a run's folder, so it needs no model."""

import base64
import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import jinja2

from spmd_rl.config.secrets import keywords_for_sharing
from spmd_rl.monitor.html.charts import line_charts, phase_bars
from spmd_rl.monitor.html.hints import hints
from spmd_rl.monitor.html.history import KEYWORDS, History
from spmd_rl.monitor.html.paired import Comparison, comparisons
from spmd_rl.storage.files import replace_file
from spmd_rl.system.terminal import printable

_HERE = Path(__file__).parent
_COLOURS = ("#2563eb", "#ea580c", "#16a34a", "#9333ea", "#db2777", "#0891b2", "#a16207", "#64748b")


@dataclass(frozen=True)
class _RunOnPage:
    name: str
    colour: str
    history: History
    hints: list[str]


def write_report(folders: Iterable[Path | str], file: Path | str | None = None) -> Path:
    """Write one page for these runs, by default into the first one's folder, and return its file.

    Raises `UsageError` for a folder that holds no run.
    """
    return write_page([History.read(Path(folder)) for folder in folders], file)


def compare_runs(runs: list[History]) -> list[Comparison]:
    """Return the paired comparisons that these runs' page has."""
    return list(comparisons(runs, _name_runs(runs)))


def write_page(runs: list[History], file: Path | str | None = None, is_live: bool = False) -> Path:
    """Do as `write_report` does, for runs that have been read. A live page reloads itself."""
    script = ""
    if is_live:
        script += (_HERE / "live.js").read_text("utf-8")
    if any(run.samples for run in runs):
        script += (_HERE / "browser.js").read_text("utf-8")
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_without_control_characters,
    )
    page = templates.get_template("page.html").render(
        runs=_label_runs(runs),
        charts=list(line_charts(runs)),
        results=_compare_results(runs),
        comparisons=compare_runs(runs),
        is_live=is_live,
        phases=phase_bars(runs),
        differing=_compare_options(runs),
        samples=[run.samples for run in runs],
        thumbnails={key: url for run in runs for key, url in run.thumbnails.items()},
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    path = Path(file or runs[0].path / "report.html")
    replace_file(path, page)
    return path


def _without_control_characters(value: object) -> object:
    if type(value) is str:  # and not Jinja's `Markup`, which must keep its type
        return printable(value)
    return value


def _label_runs(runs: list[History]) -> list[_RunOnPage]:
    labels = zip(runs, _name_runs(runs), itertools.cycle(_COLOURS))
    return [_RunOnPage(name, colour, run, list(hints(run))) for run, name, colour in labels]


def _name_runs(runs: list[History]) -> list[str]:
    """Name each run by its folder, or by its path where two folders have the same name."""
    name_counts = Counter(run.path.resolve().name for run in runs)
    names = []
    for run in runs:
        name = run.path.resolve().name
        if name_counts[name] > 1:
            name = str(run.path)
        names.append(name)
    return names


def _compare_results(runs: list[History]) -> dict[str, list[str]]:
    """Return a table with a row for each result of an evaluation, and a column for each run."""
    results_by_run = [run.results for run in runs]
    table = {}
    for name in itertools.chain.from_iterable(results_by_run):
        table[name] = [results.get(name, "") for results in results_by_run]
    return table


def _compare_options(runs: list[History]) -> dict[str, list[object]]:
    """Return a table with a row for each option in which the runs differ, and a column for each run."""
    table = {}
    for flag in itertools.chain.from_iterable(run.options for run in runs):
        distinct = {str(run.options[flag]) for run in runs if flag in run.options}
        if len(distinct) > 1 and flag != "--output-dir":
            table[flag] = [run.options.get(flag, "") for run in runs]
    for flag in table.keys() & KEYWORDS:
        table[flag] = [keywords_for_sharing(run.options.get(flag, ())) for run in runs]
    return table
