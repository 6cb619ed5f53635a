"""An MLP's first product, which also applies SwiGLU to each tile while that is still in registers."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from spmd_rl.kernels import head_product
from spmd_rl.kernels.chaining import count_processors
from spmd_rl.kernels.constants import LOG2_E
from spmd_rl.kernels.head_product import place_in_bands

_TILE = 128  # tokens, and units
_DEPTH = 64


def is_usable(inputs: Tensor, weight: Tensor) -> bool:
    """Tell whether `project_gated` takes these. No tile may reach from the gates into the other half."""
    return len(weight) % (2 * _TILE) == 0 and head_product.is_usable(inputs, weight)


def project_gated(inputs: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return `inputs @ weight.T`, and the SiLU of its first half times its second."""
    count, width = inputs.shape
    units = len(weight) // 2
    mixed = inputs.new_empty(count, 2 * units)
    activated = inputs.new_empty(count, units)
    tiles = triton.cdiv(count, _TILE) * (units // _TILE)
    _project_gated[(min(tiles, count_processors(inputs.device)),)](
        TensorDescriptor.from_tensor(inputs, [_TILE, _DEPTH]),
        TensorDescriptor.from_tensor(weight.view(2, units, width), [2, _TILE, _DEPTH]),
        TensorDescriptor.from_tensor(mixed, [_TILE, _TILE]),
        TensorDescriptor.from_tensor(activated, [_TILE, _TILE]),
        count,
        units,
        width,
        _TILE,
        _DEPTH,
        num_warps=8,
        num_stages=4,
    )
    return mixed, activated


@triton.jit(do_not_specialize=["count"])
def _project_gated(
    inputs: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    mixed: tl.tensor_descriptor,
    activated: tl.tensor_descriptor,
    count: tl.int32,
    UNITS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    token_tiles = tl.cdiv(count, TILE)
    for tile in tl.range(tl.program_id(0), token_tiles * (UNITS // TILE), tl.num_programs(0), flatten=True):
        row, column = place_in_bands(tile, token_tiles, UNITS // TILE)
        top = row * TILE
        left = column * TILE
        sums = tl.zeros([TILE, 2 * TILE], tl.float32)
        for start in range(0, WIDTH, DEPTH):
            sums = tl.dot(inputs.load([top, start]), weight.load([0, left, start]).reshape(2 * TILE, DEPTH).T, sums)
        gate, up = sums.reshape(TILE, 2, TILE).permute(0, 2, 1).split()
        mixed.store([top, left], gate.to(mixed.dtype))
        output = gate * tl.fdiv(1.0, 1 + tl.exp2(gate * -LOG2_E)) * up
        mixed.store([top, UNITS + left], up.to(mixed.dtype))
        activated.store([top, left], output.to(mixed.dtype))
