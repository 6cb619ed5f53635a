"""Reads checkpoints in block-scaled FP8, the form in which DeepSeek and Qwen publish theirs, as bf16."""

from collections.abc import Mapping

import torch
from torch import Tensor

from spmd_rl.errors import UsageError
from spmd_rl.model.read import StoredWeights

_SCALES = "_scale_inv"  # after the name of the tensor that they multiply


def block_shape(quantization: Mapping[str, object] | None) -> tuple[int, int] | None:
    """Return the rows and columns that share a scale, if this `quantization_config` is that of block-scaled FP8."""
    if not quantization or quantization.get("quant_method") != "fp8":
        return None
    if quantization.get("activation_scheme", "dynamic") != "dynamic":  # it would store the inputs' scales too
        return None
    match quantization.get("weight_block_size"):
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    return None


def unpacked(stored: StoredWeights, block: tuple[int, int], source: str) -> StoredWeights:
    """Return the weights with their scales applied. `source` names the model in errors."""

    def unpack(name: str, values: Tensor) -> Tensor:
        scales = _find_scales(stored, name, values, block, source)
        return values if scales is None else _apply_scales(values, scales, block)

    return stored.chosen(lambda name: not name.endswith(_SCALES)).transformed(unpack)


def check_scales(stored: StoredWeights, block: tuple[int, int], source: str) -> None:
    """Refuse missing, stray or misshapen scales. The files are mapped into memory, so no values are read."""
    for name in stored:
        if not name.endswith(_SCALES):
            _find_scales(stored, name, stored[name], block, source)
        elif name.removesuffix(_SCALES) not in stored:
            raise UsageError(f"{source}: {name.removesuffix(_SCALES)} is missing, though its scales are there")


def _find_scales(
    stored: StoredWeights, name: str, values: Tensor, block: tuple[int, int], source: str
) -> Tensor | None:
    """The blocks lie in the last two dimensions. Those at the edges may be cut short."""
    is_fp8 = values.is_floating_point() and values.itemsize == 1
    if name + _SCALES not in stored:
        if is_fp8:
            raise UsageError(f"{source}: {name} is in FP8, but {name}{_SCALES} is missing")
        return None
    if not is_fp8 or values.ndim < 2:
        raise UsageError(
            f"{source}: {name} has scales, but is no matrix in FP8. "
            f"If they have been applied already, remove the *{_SCALES} tensors from the files"
        )
    scales = stored[name + _SCALES]
    *stack, rows, columns = values.shape
    block_rows, block_columns = block
    expected = (*stack, -(-rows // block_rows), -(-columns // block_columns))
    if scales.shape != expected:
        raise UsageError(
            f"{source}: {name} has scales of shape {tuple(scales.shape)}, where its blocks need {expected}"
        )
    return scales


def _apply_scales(values: Tensor, scales: Tensor, block: tuple[int, int]) -> Tensor:
    block_rows, block_columns = block
    if scales.dtype == torch.uint8:  # bare exponents
        scales = scales.view(torch.float8_e8m0fnu)

    scales = scales.float().repeat_interleave(block_columns, -1)[..., : values.shape[-1]]
    result = torch.empty_like(values, dtype=torch.bfloat16)
    for number in range(scales.shape[-2]):  # a band at a time, so that no large tensor is ever in fp32
        band = slice(number * block_rows, (number + 1) * block_rows)
        result[..., band, :] = values[..., band, :].float() * scales[..., number, None, :]
    return result
