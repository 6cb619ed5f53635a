"""A rehearsal's instruments: a clock that also takes each phase's peak memory and exchanges, and ballast."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch

from spmd_rl.monitor.clock import Clock
from spmd_rl.system.mirror import MirroredMesh, Traffic

OTHER = "other"  # what lies outside all named phases


class PhaseMeter(Clock):
    """Whatever happens counts for the innermost phase."""

    def __init__(self, mesh: MirroredMesh) -> None:
        super().__init__(mesh.device)
        self._ledger = mesh.ledger
        self._open = [OTHER]
        self.peaks = defaultdict[str, int](int)  # in bytes
        self.traffic = defaultdict[str, Traffic](Traffic)
        self._take_peak = _GpuPeak(mesh.device).take if mesh.device.type == "cuda" else _take_process_peak
        self._take_peak()

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._record()
        self._open.append(OTHER if name == "step" else name)
        try:
            with super().phase(name):
                yield
            self._record()
        finally:
            self._open.pop()

    def _record(self) -> None:
        name = self._open[-1]
        self.peaks[name] = max(self.peaks[name], self._take_peak())
        self.traffic[name].add(self._ledger.traffic)
        self._ledger.traffic = Traffic()


class _GpuPeak:
    """The driver's count of a GPU's memory at its highest, of which torch has followed its own part."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._beside_torch = 0  # at the last call. A sleeping engine makes it less, since torch counts its cache

    def take(self) -> int:
        """Return the most bytes that were in use since the last call.

        torch's peak never meets a cache that has woken or gone to sleep since: it gives way before, or grows after.
        """
        free, total = torch.cuda.mem_get_info(self._device)
        beside_torch = total - free - torch.cuda.memory_reserved(self._device)
        at_torchs_peak = torch.cuda.max_memory_reserved(self._device) + min(beside_torch, self._beside_torch)
        torch.cuda.reset_peak_memory_stats(self._device)
        self._beside_torch = beside_torch
        return max(total - free, at_torchs_peak)


def _take_process_peak() -> int:
    """Return the most bytes that this process has held since the last call."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    with contextlib.suppress(OSError):  # where the kernel does not let it start anew, it is the peak so far
        Path("/proc/self/clear_refs").write_text("5")
    return int(kibibytes) * 1024


class Ballast:
    """Takes up a GPU's memory in the place of what is absent. On a CPU it takes nothing."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tensors: list[torch.Tensor] = []
        self.size = 0

    def add(self, size: int) -> None:
        if self._device.type == "cuda" and size > 0:
            self._tensors.append(torch.empty(size, dtype=torch.uint8, device=self._device))
            self.size += size
