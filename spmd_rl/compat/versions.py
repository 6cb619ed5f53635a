"""The version guard of the patches, which reach into their libraries and hold for one release only."""

from importlib.metadata import PackageNotFoundError, version

from spmd_rl.errors import UsageError

PATCHED = {"megatron-bridge": "0.6.2", "megatron-core": "0.19.2", "vllm": "0.26.0"}


def require(package: str) -> None:
    """Refuse to go on unless `package` is installed in the version that we patch."""
    try:
        found = version(package)
    except PackageNotFoundError:
        found = None
    if found is None or found.partition("+")[0] != PATCHED[package]:
        # Bridge's own dependency list conflicts with vLLM's, so it is installed without it.
        command = f"pip install {'--no-deps ' * (package == 'megatron-bridge')}{package}=={PATCHED[package]}"
        raise UsageError(f"{package} {f'is at version {found}' if found else 'is not installed'}; run `{command}`")
