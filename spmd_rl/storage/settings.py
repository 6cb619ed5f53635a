"""What a run was asked to do, and how that differs between two of its starts."""

import dataclasses
import hashlib
import json
import re
from dataclasses import dataclass

from spmd_rl.config import RunConfig
from spmd_rl.config.objects import CODE
from spmd_rl.config.secrets import with_variable, without_secrets
from spmd_rl.storage.files import Json, JsonObject

# These decide how long a run is, how fast, where it runs and what it records, and not what it computes.
# Every other option counts, so a new one or a user's own does too.
_HARMLESS = re.compile(
    r"--(steps|epochs|output-dir|dry-run|profile)"
    r"|--(log|hub|plan|memory|parallel|mismatch)\..*"
    r"|--checkpoint\.(every|keep|time-limit)"
    r"|--train\.(micro-batch-tokens|share-prompts|recompute|logprob-chunk-tokens|keep-logits|keep-fp8-weights)"
    r"|--rollout\.(cuda-graphs|tp|weights)"
    r"|--(reward|env)\.(workers|concurrency|retries)"
    r"|--env\.(episodes-per-process|python)"
    r"|--val\.batch-size|--teacher\.offload|--reward\.code-unconfined"
    r"|--model\.(trust-remote-code|tokenizer|revision|chat-template)"  # the run's identity has what these give
)
# The content behind these names has a fingerprint, so a new name for the same content changes nothing.
_NAMES = ("--model.name", "--teacher.name", "--reward.model", "--lora.adapter", "--quant.format", "--data.train")
_KEYWORD_FLAGS = ("--reward.kwargs", "--env.kwargs")
_READING_VARIABLES = (*_KEYWORD_FLAGS, "--env.gym")
_CODE_FLAGS = tuple(f"--{key}" for key in CODE)
_FOLDER_OF_A_FILE = re.compile(r".*/(?=[^/]*\.py(:|$))")


@dataclass(frozen=True)
class Settings:
    """All that may change when a run is resumed."""

    options: JsonObject  # by flag, without secrets
    files: dict[str, str] | None  # fingerprints of the user's code by path, or None if they were not recorded
    objects: dict[str, str]  # fingerprints of Python objects, validation rows and hidden values, by flag or in words


@dataclass(frozen=True)
class Change:
    subject: str  # a flag, a file or an object
    description: str
    affects_result: bool = True


def by_flag(options: JsonObject, prefix: str = "--") -> JsonObject:
    """Flatten nested options, so that `{"optim": {"min_lr": 0}}` becomes `{"--optim.min-lr": 0}`."""
    flags: JsonObject = {}
    for name, value in options.items():
        flag = prefix + name.replace("_", "-")
        if isinstance(value, dict):
            flags |= by_flag(value, flag + ".")
        elif isinstance(value, tuple):
            flags[flag] = list(value)
        else:
            flags[flag] = value
    return flags


def flatten_options(options: JsonObject) -> JsonObject:
    """Give nested options the form that is stored and compared: by flag, without secrets, in JSON's types."""
    return json.loads(json.dumps(by_flag(without_secrets(options)), default=str))


def digest_hidden_values(options: JsonObject, salt: str) -> dict[str, str]:
    """Digest each value that counts for the result but is not stored: a secret, or a variable's.

    The digest is salted and slow, so that it tells a change but is of little use in guessing the value.
    """
    stored = _by_subject(by_flag(without_secrets(options)))
    digests = {}
    for subject, value in _by_subject(by_flag(options)).items():
        if _HARMLESS.fullmatch(subject) or subject in (*_NAMES, "--data.val"):
            continue
        if subject.startswith(_READING_VARIABLES) and isinstance(value, str):
            value = with_variable(value)
        text = json.dumps(value, default=str)
        if text != json.dumps(stored.get(subject), default=str):
            digests[subject] = hashlib.scrypt(text.encode(), salt=salt.encode(), n=2**14, r=8, p=1, dklen=16).hex()
    return digests


def _by_subject(flags: JsonObject) -> JsonObject:
    """Give each keyword an entry of its own, so that a change can be told by its name."""
    subjects = dict(flags)
    for flag in _KEYWORD_FLAGS:
        for keyword in subjects.pop(flag, ()):
            subjects[f"{flag} {keyword.partition('=')[0]}"] = keyword
    return subjects


def find_changes(before: Settings, now: Settings, kind: type[RunConfig]) -> list[Change]:
    """List what differs. An option that the earlier settings lack counts as having had its default."""
    earlier = _default_options(kind) | before.options
    changes = []
    for flag, value in now.options.items():
        was = earlier.get(flag)
        if was != value:
            changes.append(Change(flag, f"{flag} from {was} to {value}", _affects_result(flag, was, before, now)))
    if before.files is not None and now.files is not None:
        for path, fingerprint in now.files.items():
            if fingerprint not in before.files.values():
                changes.append(Change(path, f"{path}, since this run last started"))
    for subject, fingerprint in now.objects.items():
        if before.objects.get(subject, fingerprint) != fingerprint:
            changes.append(Change(subject, f"the content of {subject}"))
    return changes


def _affects_result(flag: str, was: Json, before: Settings, now: Settings) -> bool:
    value = now.options[flag]
    if _HARMLESS.fullmatch(flag):
        return False
    if flag in _NAMES or (flag == "--data.val" and flag in before.objects):
        return not (was and value)
    if flag in _CODE_FLAGS and before.files is not None:
        return _without_folders(was) != _without_folders(value)
    if flag == "--optim.warmup-updates":  # a share decides it, from the run's length
        return not now.options["--optim.warmup-share"]
    return True


def _without_folders(specs: str | list[str] | None) -> list[str]:
    if isinstance(specs, str):
        specs = [specs]
    return [_FOLDER_OF_A_FILE.sub("", spec, count=1) for spec in specs or ()]


def _default_options(kind: type[RunConfig]) -> JsonObject:
    defaults: JsonObject = {}
    for option in dataclasses.fields(kind):
        default: object = option.default
        if dataclasses.is_dataclass(default) and not isinstance(default, type):
            defaults[option.name] = dataclasses.asdict(default)
        elif default is not dataclasses.MISSING:
            defaults[option.name] = default
    return flatten_options(defaults)
