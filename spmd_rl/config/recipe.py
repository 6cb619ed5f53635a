"""YAML recipes: find one, follow its `extends`, and lay it over the default options."""

import contextlib
import difflib
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_origin

import yaml

from spmd_rl.config.limits import RECIPE_CHAIN, bounded_yaml
from spmd_rl.config.objects import SOURCES, Given, named
from spmd_rl.config.peers import key_of, refuse_peers
from spmd_rl.config.values import converted
from spmd_rl.errors import UsageError

# A wheel carries the named recipes inside the package; a checkout keeps them beside it.
_PACKAGE = Path(__file__).parents[1]
NAMED_RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"

_PAIRS = ("data.columns", "reward.kwargs")  # lists of NAME=VALUE, which a recipe may write as a mapping
_PREFIXES = ("sft", "dpo", "ppo", "distill")  # a named recipe is GRPO's unless it begins with one of these


def recipe_names(program: str | None = None) -> list[str]:
    return sorted(path.stem for path in NAMED_RECIPES.glob("*.yaml") if program in (None, program_of(path.stem)))


def program_of(recipe: str) -> str:
    return prefix if (prefix := recipe.partition("-")[0]) in _PREFIXES else "grpo"


def quick_start(program: str) -> str | None:
    return next((name for name in ("quickstart", f"{program}-quickstart") if name in recipe_names(program)), None)


def apply_recipe[C](config: C, name_or_file: str, borrowed: tuple[type, ...] = ()) -> C:
    """`config` with the values of a recipe, which override those of the recipes that it extends.

    Keys that only the `borrowed` kinds have are passed over, and so is the folder of such a run.
    """
    foreign = {key for kind in borrowed for key in keys_of(kind())} - (set(keys_of(config)) - {"output_dir"})
    for path, values in reversed(list(_lineage(name_or_file))):
        try:
            config = laid_over(config, values, "", foreign)
        except UsageError as error:
            is_named = path.parent == NAMED_RECIPES.resolve()
            raise UsageError(f"{path}{f' (a recipe for {program_of(path.stem)})' * is_named}: {error}") from None
    return config


def _lineage(name: str | None) -> Iterator[tuple[Path, dict[Any, Any]]]:
    seen: list[Path] = []
    while name is not None:
        path = _find(name, seen[-1].parent if seen else Path())
        if path in seen:
            raise UsageError("recipes extend each other in a circle: " + " -> ".join(map(str, [*seen, path])))
        if len(seen) == RECIPE_CHAIN:
            raise UsageError(f"{seen[0]} extends a chain of more than the limit of {RECIPE_CHAIN} recipes")
        seen.append(path)
        values = _read(path)
        name = values.pop("extends", None)
        if not isinstance(name, str | None):
            raise UsageError(f"{path}: `extends` takes one recipe name or file, not {name!r}")
        yield path, values


def _find(name: str, folder: Path) -> Path:
    for path in (folder / Path(name).expanduser(), NAMED_RECIPES / f"{name}.yaml"):
        if path.is_file():
            return path.resolve()
    raise UsageError(f"--recipe: {name!r} is neither a file nor a named recipe ({', '.join(recipe_names())})")


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for at, (key, _) in enumerate(node.value):
            if key.value in keys[:at]:
                raise yaml.YAMLError(f"`{key.value}` is given a second time on line {key.start_mark.line + 1}")
        return super().construct_mapping(node, deep)


def _read(path: Path) -> dict[Any, Any]:
    try:
        values = yaml.load(bounded_yaml(path), _Loader)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UsageError(f"{path}: {error}") from None
    if not isinstance(values, dict | None):
        raise UsageError(f"{path}: a recipe maps option names to values, but this is a {type(values).__name__}")
    return values or {}


def laid_over[C](section: C, values: Mapping[Any, Any], prefix: str = "", foreign: Collection[str] = ()) -> C:
    """`prefix` is the section's own key, with its dot."""
    keys = {prefix + key for key in keys_of(section)}
    refuse_peers(_unknown(values, prefix, {*keys, *foreign}), keys, as_flags=False)
    values = {"epochs": None, **values} if "steps" in values and "epochs" in keys else values  # the later one counts
    return _overridden(section, values, prefix, foreign)


def _unknown(values: Mapping[Any, Any], prefix: str, keys: Collection[str]) -> Iterator[str]:
    for name, value in values.items():
        key = key_of(f"{prefix}{name}")
        if isinstance(value, dict) and (key not in keys or any(each.startswith(f"{key}.") for each in keys)):
            yield from _unknown(value, f"{key}.", keys)
        elif key not in keys and key.rpartition(".")[0] not in _PAIRS:
            yield key


def _overridden(section: Any, values: Mapping[Any, Any], prefix: str, foreign: Collection[str]) -> Any:
    kinds = {option.name: option.type for option in fields(section)}
    for key, value in values.items():
        name, dot, rest = str(key).replace("-", "_").partition(".")
        if prefix + name in foreign:
            continue
        if name not in kinds:
            raise UsageError(f"unknown key `{prefix}{key}`; the nearest is `{prefix}{_nearest(name, section)}`")
        current, value = getattr(section, name), {rest: value} if dot else value
        if is_dataclass(current):
            if not isinstance(value, dict | None):
                raise UsageError(f"`{prefix}{name}` is a section, with the keys {', '.join(keys_of(current))}")
            value = _overridden(current, value or {}, f"{prefix}{name}.", foreign)
        else:
            value = _converted(value, kinds[name], prefix + name)
        section = replace(section, **{name: value})
    return section


def keys_of(section: Any) -> Iterator[str]:
    for option in fields(section):
        yield option.name
        if is_dataclass(inner := getattr(section, option.name, None)):
            yield from (f"{option.name}.{key}" for key in keys_of(inner))


def _nearest(name: str, section: Any) -> str:
    def likeness(key: str) -> float:
        last = key.rpartition(".")[2]
        spellings = [last, "learning_rate"] if last == "lr" else [last]
        return max(difflib.SequenceMatcher(None, name, spelling).ratio() for spelling in spellings)

    return max(keys_of(section), key=likeness)


def _converted(value: Any, kind: Any, key: str) -> Any:
    if key in _PAIRS and isinstance(value, dict):
        value = [f"{name}={x if isinstance(x, str) else json.dumps(x, default=str)}" for name, x in value.items()]
    if isinstance(value := named(value, key), Given) and get_origin(kind) is not tuple:
        return value
    if key in SOURCES:
        kind = tuple[str, ...] if isinstance(value, list) else str | None
    if get_origin(kind) is tuple:
        values = value if isinstance(value, list) else [value]
        return tuple(x if isinstance(x, Given) else _converted(x, get_args(kind)[0], key) for x in values)
    kinds = kind, *get_args(kind)
    with contextlib.suppress(ValueError):  # YAML 1.1 reads 1e3 as text
        if type(value) in (str, float) and (int in kinds or float in kinds):
            value = int(number) if (number := float(value)).is_integer() else number
    try:
        return converted(None if value == "None" and NoneType in kinds else value, kind)
    except ValueError as error:
        raise UsageError(f"`{key}` {error}") from None
