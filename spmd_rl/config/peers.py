"""What TRL's and verl's options are called here."""

import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import yaml

from spmd_rl.errors import UsageError


@dataclass(frozen=True)
class Counterpart:
    """Names are separated by spaces."""

    ours: str = ""
    trl: str = ""
    verl: str = ""
    nemo: str = ""
    values: str = ""

    def likeness(self, key: str) -> int:
        """The length of the name that is this key, or that it lies under."""
        key = key.removeprefix("actor_rollout_ref.")
        return max((len(x) for x in f"{self.trl} {self.verl}".split() if f"{key}.".startswith(f"{x}.")), default=0)


@functools.cache
def counterparts() -> list[Counterpart]:
    return [Counterpart(**each) for each in yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())]


def key_of(flag: str) -> str:
    return flag.lstrip("+-").replace("-", "_")


def refuse_peers(unknown: Iterable[str], keys: Collection[str], as_flags: bool) -> None:
    """Name ours for all that are a peer's, at once. `keys` are the program's."""
    advice = {name: _advice(key_of(name), keys, as_flags) for name in unknown}
    if any(advice.values()):
        lines = (f"  {name}: {words or 'no counterpart is known'}" for name, words in advice.items())
        raise UsageError("\n".join(["options of TRL or verl have other names here (docs/migrating.md):", *lines]))


def _advice(key: str, keys: Collection[str], as_flags: bool) -> str | None:
    def is_here(each: Counterpart) -> bool:
        return all(key_of(flag) in keys for flag in each.ours.split())

    best = max(counterparts(), key=lambda each: (each.likeness(key), is_here(each)))
    if not best.likeness(key):
        return None
    names = ", ".join(flag if as_flags else f"`{key_of(flag)}`" for flag in best.ours.split())
    action = "leave it out" if not names else f"use {names}" if is_here(best) else f"this program lacks {names}"
    return f"{action}. {best.values}" if best.values else action
