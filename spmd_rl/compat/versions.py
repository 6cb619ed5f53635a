"""The version guard of the patches, which reach into their libraries and hold for one release only."""

from importlib.metadata import PackageNotFoundError, version

from spmd_rl.errors import UsageError

PATCHED = {"megatron-bridge": "0.8.0", "megatron-core": "0.21.0", "nvidia-modelopt": "0.49.0", "vllm": "0.36.0"}
_OPTIONAL = {"mamba-ssm": "2.3.2.post1", "fla-core": "0.6.2"}
_VERSIONS = PATCHED | _OPTIONAL
_COMMANDS = {  # their own dependency lists conflict with vLLM's
    "megatron-bridge": "pip install --no-deps",
    "mamba-ssm": "MAMBA_SKIP_CUDA_BUILD=TRUE MAMBA_FORCE_BUILD=TRUE pip install --no-deps --no-build-isolation",
}


def install_command(package: str) -> str:
    return f"{_COMMANDS.get(package, 'pip install')} {package}=={_VERSIONS[package]}"


def require(*packages: str) -> None:
    """Refuse to go on unless each is installed in the version that we patch."""
    for package in packages:
        try:
            installed = version(package)
        except PackageNotFoundError:
            raise UsageError(f"{package} is not installed; run `{install_command(package)}`") from None
        if installed.partition("+")[0] != _VERSIONS[package]:
            raise UsageError(f"{package} is at version {installed}; run `{install_command(package)}`")
