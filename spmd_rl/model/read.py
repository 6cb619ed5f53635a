"""Stored weights by name, each read from the disk when it is asked for."""

import functools
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from pickle import UnpicklingError

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.distributed import checkpoint as dcp

from spmd_rl.errors import UsageError
from spmd_rl.storage.lfs import refuse_lfs_pointer

type Tensors = Iterable[tuple[str, Tensor]]

_STACKED_MODULES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_EXPERT = re.compile(r"(?P<path>.+\.experts)\.(?P<expert>\d+)\.(?P<projection>\w+)\.weight")


def cast(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a weight to the type. A router's bias stays fp32: it decides between experts that nearly tie."""
    if name.endswith(".e_score_correction_bias"):
        return weight.to(torch.float32)
    converted = weight.to(dtype)
    if dtype == torch.float16 and weight.dtype != dtype and converted.isinf().any():
        raise UsageError(f"the weight {name} exceeds fp16's largest number, 65,504; use the type bf16")
    return converted


@dataclass(frozen=True)
class Wrapping:
    """How a text model lies within a larger one. Everywhere but in such a model's files, we use its own names."""

    prefixes: dict[str, str] = field(default_factory=dict)  # how its names begin, and what the files have for that
    trunk: str = "model"  # among transformers' modules


def with_prefix(name: str, prefixes: Mapping[str, str]) -> str:
    """Replace the first of the prefixes that the name begins with."""
    for old, new in prefixes.items():
        if name.startswith(old):
            return new + name.removeprefix(old)
    return name


def stack_experts(tensors: Tensors, experts: int) -> Iterator[tuple[str, Tensor]]:
    """Undo `StoredWeights.unstacked`. Each stack is yielded as soon as all of its matrices have come."""
    incomplete_stacks: dict[str, dict[tuple[int, str], Tensor]] = defaultdict(dict)
    for name, tensor in tensors:
        match = _EXPERT.fullmatch(name)
        if match is None:
            yield name, tensor
            continue
        leaf = "down_proj" if match["projection"] == "down_proj" else "gate_up_proj"
        modules = _STACKED_MODULES[leaf]
        stack_name = f"{match['path']}.{leaf}"
        parts = incomplete_stacks[stack_name]
        parts[int(match["expert"]), match["projection"]] = tensor.cpu()
        if len(parts) == experts * len(modules):
            matrices = [torch.cat([parts.pop((expert, module)) for module in modules]) for expert in range(experts)]
            yield stack_name, torch.stack(matrices)


class StoredWeights(Mapping[str, Tensor]):
    """A mapping that reads each tensor when it is asked for. Opening and reading raise OSError for a damaged file."""

    def __init__(self, readers: dict[str, Callable[[], Tensor]]) -> None:
        self._readers = readers

    @classmethod
    def of_files(cls, files: list[Path]) -> "StoredWeights":
        """Open Hugging Face's safetensors or .bin files."""
        readers: dict[str, Callable[[], Tensor]] = {}
        for file in files:
            try:
                refuse_lfs_pointer(file)
                if file.suffix == ".bin":
                    tensors = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
                    readers |= {name: functools.partial(tensors.get, name) for name in tensors}
                else:
                    opened = safe_open(file, "pt")
                    readers |= {name: functools.partial(opened.get_tensor, name) for name in opened.keys()}  # noqa: SIM118
            except (OSError, RuntimeError, SafetensorError, UnpicklingError) as error:
                raise OSError(f"cannot read {file}: {error}") from None
        return cls(readers)

    @classmethod
    def of_checkpoint(cls, state: Path, kind: str = "weight") -> "StoredWeights":
        """Open the full fp32 tensors of one of our checkpoints: the weights, or one of Adam's moments."""
        reader = dcp.FileSystemReader(state)
        try:
            metadata = reader.read_metadata()
        except (OSError, EOFError, UnpicklingError) as error:
            raise OSError(f"{state} is damaged ({error})") from None
        # Otherwise each tensor would cost a read of all the others' entries.
        reader.read_metadata = lambda *_, **__: metadata  # type: ignore[method-assign]

        def read(key: str) -> Tensor:
            entry = metadata.state_dict_metadata[key]
            assert isinstance(entry, dcp.TensorStorageMetadata)
            tensors = {key: torch.empty(entry.size, dtype=entry.properties.dtype)}
            try:
                with warnings.catch_warnings(action="ignore"):  # that there is no process group
                    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
                    dcp.load(tensors, storage_reader=reader, planner=planner, no_dist=True)
            except dcp.CheckpointException as error:
                cause, _ = error.failures[0]
                raise OSError(f"{state} is damaged ({cause})") from None
            return tensors[key]

        keys = sorted(key for key in metadata.state_dict_metadata if key.startswith(f"{kind}/"))
        return cls({key.removeprefix(f"{kind}/"): functools.partial(read, key) for key in keys})

    def renamed(self, rename: Callable[[str], str]) -> "StoredWeights":
        return StoredWeights({rename(name): reader for name, reader in self._readers.items()})

    def chosen(self, is_wanted: Callable[[str], bool]) -> "StoredWeights":
        return StoredWeights({name: reader for name, reader in self._readers.items() if is_wanted(name)})

    def transformed(self, transform: Callable[[str, Tensor], Tensor]) -> "StoredWeights":
        """Return weights that pass through `transform`, with their names, as they are read."""

        def read(name: str) -> Tensor:
            return transform(name, self[name])

        return StoredWeights({name: functools.partial(read, name) for name in self._readers})

    def unstacked(self, experts: int) -> "StoredWeights":
        """Return weights with each expert's matrices by themselves, where the files stack a layer's in one tensor."""
        read_stack = functools.lru_cache(2)(self.__getitem__)  # a layer has two

        def read(name: str, expert: int, part: int, parts: int) -> Tensor:
            return read_stack(name)[expert].chunk(parts)[part]

        readers = dict(self._readers)
        for name in self._readers:
            path, _, leaf = name.rpartition(".")
            if not path.endswith(".experts") or leaf not in _STACKED_MODULES:
                continue
            del readers[name]
            modules = _STACKED_MODULES[leaf]
            for expert in range(experts):
                for part, module in enumerate(modules):
                    reader = functools.partial(read, name, expert, part, len(modules))
                    readers[f"{path}.{expert}.{module}.weight"] = reader
        return StoredWeights(readers)

    def __or__(self, other: "StoredWeights") -> "StoredWeights":
        return StoredWeights(self._readers | other._readers)

    def __getitem__(self, name: str) -> Tensor:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)
