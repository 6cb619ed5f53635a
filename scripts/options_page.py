"""Writes the tables of docs/options.md and docs/migrating.md from the package. The text above them stays."""

import ast
import inspect
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import astuple, fields, is_dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from spmd_rl import config
from spmd_rl.config.peers import counterparts

PAGE = Path(__file__).resolve().parents[1] / "docs" / "options.md"
MIGRATION = PAGE.with_name("migrating.md")
PROGRAMS = {
    "grpo": config.GRPOConfig(),
    "ppo": config.PPOConfig(),
    "distill": config.DistillConfig(),
    "sft": config.SFTConfig(),
    "dpo": config.DPOConfig(),
    "eval": config.EvalConfig(),
}


def meaning(section: Any, name: str) -> str:
    """The docstring under a field, in the class that last declares it."""
    for kind in filter(is_dataclass, type(section).__mro__):
        for line, after in itertools.pairwise(ast.parse(inspect.getsource(kind)).body[0].body):
            if isinstance(line, ast.AnnAssign) and line.target.id == name:
                return after.value.value.replace("|", "\\|")
    raise LookupError(name)


def options(section: Any, prefix: str = "") -> Iterator[tuple[str, str, str]]:
    """Each option's key, default and meaning."""
    for option in fields(section):
        value, key = getattr(section, option.name), prefix + option.name.replace("_", "-")
        if is_dataclass(value):
            yield from options(value, f"{key}.")
            continue
        default = "unset" if value in (None, ()) else ("off", "on")[value] if isinstance(value, bool) else f"`{value}`"
        choices = f" Values: `{'`, `'.join(get_args(option.type))}`." if get_origin(option.type) is Literal else ""
        yield key, default, meaning(section, option.name) + choices


def page() -> str:
    sections: dict[str, dict[tuple[str, str], dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for program, defaults in PROGRAMS.items():
        for key, default, text in options(defaults):
            sections[key.rpartition(".")[0] or "The run"][key, text][program] = default
    lines = [PAGE.read_text().partition("\n## ")[0]]
    for title, rows in sections.items():
        lines += [f"## {title}", "", "| Flag | Programs | Default | Meaning |", "|---|---|---|---|"]
        for (key, text), defaults in rows.items():
            usual = next(iter(defaults.values()))
            shown = "; ".join([usual, *(f"{name}: {x}" for name, x in defaults.items() if x != usual)])
            names = "all" if len(defaults) == len(PROGRAMS) else ", ".join(defaults)
            lines.append(
                f"| `--{key}` | {'training' if [*defaults, 'eval'] == [*PROGRAMS] else names} | {shown} | {text} |"
            )
        lines.append("")
    return "\n".join(lines)


def migration_page() -> str:
    lines = ["## Options", "", "| spmd_rl | TRL | verl | NeMo-RL | Values |", "|---|---|---|---|---|"]
    for each in counterparts():
        names = (", ".join(f"`{name}`" for name in cell.split()) for cell in astuple(each)[:-1])
        lines.append(f"| {' | '.join([*names, each.values])} |")
    return "\n".join([MIGRATION.read_text().partition("\n## Options")[0], *lines, ""])


if __name__ == "__main__":
    PAGE.write_text(page())
    MIGRATION.write_text(migration_page())
