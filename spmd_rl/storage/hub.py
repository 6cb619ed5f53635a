"""Sends a run's final model to the Hugging Face Hub."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import HfApi

from spmd_rl.config import HubConfig
from spmd_rl.errors import RunError, UsageError
from spmd_rl.system.terminal import say


def make_repository(config: HubConfig) -> str:
    """Its full name. Before the run, so that a missing login costs no training."""
    with _explained(UsageError, f"--hub.push {config.push}", "log in with `hf auth login`, or set HF_TOKEN"):
        return HfApi().create_repo(config.push or "", private=config.private, exist_ok=True).repo_id


def push(config: HubConfig, run: Path) -> None:
    """The model at the top, and any adapter in adapter/."""
    name = make_repository(config)
    with _explained(RunError, f"could not push to {name}", f"the model is in {run}, and the same command tries again"):
        for folder, target in {"hf": None, "adapter": "adapter"}.items():
            if (run / folder).is_dir():
                HfApi().upload_folder(repo_id=name, folder_path=run / folder, path_in_repo=target)
    say(f"pushed    {name}")


@contextlib.contextmanager
def _explained(kind: type[Exception], what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub client raises its own, its HTTP library's and the system's
        raise kind(f"{what}: {error}; {remedy}") from None
