"""ModelOpt's quantizers for a scheme, and the ranges that they scale by. The trainer and the generator share them."""

import functools
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from spmd_rl.compat import modelopt_without_nvcc
from spmd_rl.errors import UsageError
from spmd_rl.model.architecture import Architecture
from spmd_rl.model.sites import Site, sites_of
from spmd_rl.quant.formats import NVFP4, Format
from spmd_rl.quant.scheme import Role, Scheme, size_of
from spmd_rl.storage.files import check_version, stamp

modelopt_without_nvcc.apply()

from modelopt.torch.quantization.config import QuantizerAttributeConfig  # noqa: E402
from modelopt.torch.quantization.nn import TensorQuantizer, register_quant_backend  # noqa: E402

FORMAT_VERSION = 1
E2M1_MAX, E4M3_MAX = 6.0, 448.0
_LEAST_RANGE = 1e-7  # a tensor of zeros must not have a scale of 0
_TORCH_NVFP4 = "spmd_rl_nvfp4"


class Quantizers:
    """Every rank has all of them, whichever layers it holds."""

    def __init__(self, scheme: Scheme, device: torch.device) -> None:
        self.scheme, self._device = scheme, device
        sizes = [size_of(site, role) for site, role in scheme.formats]
        self.all_ranges = torch.zeros(sum(sizes), device=device)
        self.ranges = dict(zip(scheme.formats, self.all_ranges.split(sizes), strict=True))  # largest magnitudes
        self.inputs: dict[Site, Any] = {}  # CUDA graphs hold their ranges' addresses
        self._by_stored_name = {name: (site, i) for site in scheme.sites("weight") for name, i in site.modules()}

    def fix_inputs(self) -> None:
        """Once their ranges are known."""
        self.inputs = {site: self._quantizer(site, "input", 0) for site in self.scheme.sites("input")}

    def rounded(self, site: Site, expert: int, weight: Tensor) -> Tensor:
        """Q(W), for the whole weight or for any rank's part."""
        return self._quantizer(site, "weight", expert)(weight)

    def rounded_if_due(self, name: str, weight: Tensor) -> Tensor:
        """The same for any tensor of a Hugging Face checkpoint."""
        return self.rounded(*found, weight) if (found := self.site_of(name)) else weight

    def site_of(self, name: str) -> tuple[Site, int] | None:
        """Of a stored weight that is quantized; with its expert's number."""
        return self._by_stored_name.get(name.removesuffix(".weight"))

    def range_of(self, site: Site, role: Role, expert: int = 0) -> Tensor:
        return self.ranges[site, role][expert].clamp(min=_LEAST_RANGE)

    def save(self, file: Path) -> None:
        entries = [
            {"layer": site.key, "role": role, **asdict(x), "amax": self.ranges[site, role].tolist()}
            for (site, role), x in self.scheme.formats.items()
        ]
        file.write_text(json.dumps(stamp(FORMAT_VERSION) | {"quantizers": entries}) + "\n")

    @classmethod
    def load(cls, file: Path, model: Architecture, device: torch.device) -> Self:
        sites = {site.key: site for site in sites_of(model)}
        try:
            check_version(file, stored := json.loads(file.read_bytes()), FORMAT_VERSION)
            entries = stored["quantizers"]
            own = cls(Scheme({(sites[x["layer"]], x["role"]): Format(x["kind"], x["block"]) for x in entries}), device)
            own.all_ranges.copy_(torch.tensor([value for entry in entries for value in entry["amax"]]))
        except (OSError, ValueError, LookupError, TypeError, RuntimeError) as error:
            raise UsageError(f"{file} is damaged, or belongs to another model ({error!r})") from None
        own.fix_inputs()
        return own

    def _quantizer(self, site: Site, role: Role, expert: int) -> Any:
        chosen = self.scheme.formats[site, role]
        # ModelOpt's own NVFP4 kernel needs Hopper, and rounds a few values otherwise than its export does.
        is_hopper = self._device.type == "cuda" and torch.cuda.get_device_capability() >= (9, 0)
        has_kernel = is_hopper and (role, chosen) == ("input", NVFP4)
        quantizer = TensorQuantizer(_attributes(chosen, has_kernel))
        if chosen.kind != "int4":  # which needs no range of the whole tensor
            quantizer.amax = self.range_of(site, role, expert)
        return quantizer


def nvfp4_scale(amax: Tensor) -> Tensor:
    """The second-level scale. A GPU would divide by a plain number less exactly than a CPU."""
    return amax / torch.full_like(amax, E2M1_MAX * E4M3_MAX)


@functools.cache
def _attributes(chosen: Format, has_kernel: bool) -> Any:
    if chosen.kind == "fp8":
        return QuantizerAttributeConfig(num_bits=(4, 3))
    if chosen.kind == "int4":
        return QuantizerAttributeConfig(num_bits=4, block_sizes={-1: chosen.block})
    blocks = {-1: chosen.block, "type": "dynamic", "scale_bits": (4, 3)}
    return QuantizerAttributeConfig(num_bits=(2, 1), block_sizes=blocks, backend=None if has_kernel else _TORCH_NVFP4)


def _nvfp4(values: Tensor, quantizer: Any) -> Tensor:
    """Four-bit floats, under an FP8 scale for each block and one fp32 scale. The gradient passes straight through."""
    blocks, outer = values.detach().float().unflatten(-1, (-1, quantizer.block_sizes[-1])), nvfp4_scale(quantizer.amax)
    inner = (blocks.abs().amax(-1, keepdim=True) / (E2M1_MAX * outer)).clamp(2**-9, E4M3_MAX)
    scale = inner.to(torch.float8_e4m3fn).float() * outer
    scaled = (blocks / scale).clamp(-E2M1_MAX, E2M1_MAX)
    spacing = torch.where(scaled.abs() < 2, 0.5, torch.where(scaled.abs() < 4, 1.0, 2.0))
    result = ((scaled / spacing).round() * spacing * scale).flatten(-2).to(values.dtype)
    return result + (values - values.detach()) if values.requires_grad else result


register_quant_backend(_TORCH_NVFP4, _nvfp4)
