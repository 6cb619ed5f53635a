"""This rank's use of memory, of its GPU and of the compiler."""

import statistics
import threading
from typing import Self

import psutil
import pynvml
import torch

from spmd_rl.batch import Metrics

_GIB = 2**30
_SECONDS_BETWEEN_READINGS = 0.1


class Resources:
    """Reads the GPU in the background while it is entered. The driver also sees memory that torch does not."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._readings: list[tuple[int, int]] = []  # bytes in use, percent busy
        self._graphs = 0
        self._stop = threading.Event()

    def __enter__(self) -> Self:
        if self._device.type == "cuda":
            threading.Thread(target=self._read_gpu, name="gpu-readings", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()

    def take(self) -> Metrics:
        """Peaks, means and counts since the last call."""
        metrics = {"memory/host_gib": psutil.Process().memory_info().rss / _GIB}
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        metrics["compilations"], self._graphs = graphs - self._graphs, graphs
        readings, self._readings = self._readings, []
        if readings:
            metrics["memory/gpu_peak_gib"] = max(used for used, _ in readings) / _GIB
            metrics["gpu/utilization"] = statistics.fmean(busy for _, busy in readings) / 100
        return metrics

    def _read_gpu(self) -> None:
        try:
            pynvml.nvmlInit()
            gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(self._device).uuid}")
            while not self._stop.wait(_SECONDS_BETWEEN_READINGS):
                used = pynvml.nvmlDeviceGetMemoryInfo(gpu, pynvml.nvmlMemory_v2).used
                self._readings.append((used, pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu))
        except pynvml.NVMLError as error:
            print(f"the driver gives no readings of the GPU: {error}")


def over_ranks(readings: list[Metrics]) -> Metrics:
    """Of each time and each peak the highest, since that rank holds up the others or runs out first."""
    values = {name: [own[name] for own in readings if name in own] for each in readings for name in each}
    return {name: statistics.fmean(x) if name == "gpu/utilization" else max(x) for name, x in values.items()}
