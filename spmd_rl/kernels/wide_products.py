"""A layer's projections for 64 to 512 tokens, in the shapes for which they are faster than torch's products.

As in `narrow_products`, the activation is computed on the way, and a product that ends a block comes in parts.
Hopper's copy engine reads the factors. It fills in zeros beyond their ends, but slowly, so the tokens fill their tiles.
"""

from typing import Literal, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from spmd_rl.kernels.chaining import announce, chaining_options, count_processors, has_tiled_copies, take_over
from spmd_rl.kernels.low_rank import add_second_product, begin_addition, prefetch_second
from spmd_rl.kernels.plain import LowRank

type Kind = Literal["plain", "gated", "in parts"]

_MOST_PARTS = 4
_LEAST_BUSY = 0.7  # the share of the processors that must have a block of threads, in the last wave of those


class Tiling(NamedTuple):
    rows: int  # tokens, in one block of threads
    columns: int  # of the result
    step: int  # of the depth, at one time
    stages: int
    warps: int
    parts: int = 1


# By the number of tokens. Tuned on an H100, for models of 0.6 to 8 billion parameters.
_TILINGS: dict[Kind, dict[int, Tiling]] = {
    "plain": {64: Tiling(64, 32, 128, 8, 4), 128: Tiling(64, 64, 128, 6, 4), 256: Tiling(128, 64, 128, 4, 4)},
    "gated": {
        64: Tiling(64, 32, 128, 3, 4),
        128: Tiling(128, 64, 64, 6, 8),
        256: Tiling(256, 64, 64, 4, 8),
        512: Tiling(256, 64, 64, 4, 8),
    },
    "in parts": {
        64: Tiling(64, 64, 128, 6, 4),
        128: Tiling(128, 64, 128, 4, 4),
        256: Tiling(128, 128, 64, 6, 8),
        512: Tiling(128, 128, 64, 6, 8),
    },
}


def find_tiling(kind: Kind, inputs: Tensor, weight: Tensor, is_adapted: bool = False) -> Tiling | None:
    """Return the tiling with which `multiply` serves this product, or None if torch is to compute it."""
    if not has_tiled_copies(inputs, weight):
        return None
    return choose_tiling(kind, len(inputs), len(weight), inputs.shape[1], count_processors(inputs.device), is_adapted)


def choose_tiling(
    kind: Kind, count: int, weight_rows: int, depth: int, processors: int, is_adapted: bool = False
) -> Tiling | None:
    """Return None where the blocks of threads would leave many processors idle."""
    tiling = _TILINGS[kind].get(count)
    if tiling is None:
        return None
    width = weight_rows // 2 if kind == "gated" else weight_rows
    blocks = count // tiling.rows * triton.cdiv(width, tiling.columns)
    enough = _LEAST_BUSY * processors
    waits_for_weights = count <= 128
    if kind == "plain":
        pays = enough <= blocks <= processors
    elif kind == "gated":
        pays = waits_for_weights or (blocks - 1) % processors + 1 >= enough
    else:
        tiling = tiling._replace(parts=min(processors // blocks, _MOST_PARTS))
        pays = tiling.parts == _MOST_PARTS or blocks * tiling.parts >= enough
        # With many tokens, adding up the parts takes time. A deep product makes up for that, and so does an adapter,
        # for which torch would need a further kernel.
        if not waits_for_weights and not is_adapted:
            pays = pays and tiling.parts > 1 and depth > 2 * width
    return tiling if pays else None


def multiply(inputs: Tensor, weight: Tensor, is_gated: bool, tiling: Tiling, low_rank: LowRank | None) -> Tensor:
    """Return [parts, tokens, width], whose sum is `inputs @ weight.T`. If `is_gated`, the one part is its SwiGLU."""
    count, depth = inputs.shape
    halves = 2 if is_gated else 1
    width = len(weight) // halves
    output = inputs.new_empty(tiling.parts, count, width)
    left = TensorDescriptor.from_tensor(inputs, [tiling.rows, tiling.step])
    right = TensorDescriptor.from_tensor(weight.view(halves, width, depth), [halves, tiling.columns, tiling.step])
    share = triton.cdiv(depth, tiling.parts * tiling.step) * tiling.step
    sizes = halves, tiling.rows, tiling.columns, tiling.step, tiling.stages
    addition = begin_addition(inputs, low_rank, tiling.parts)
    chaining = chaining_options(inputs.device)
    _product[triton.cdiv(count, tiling.rows), triton.cdiv(width, tiling.columns), tiling.parts](
        output, left, right, count, width, share, *addition, *sizes, num_warps=tiling.warps, **chaining
    )
    return output


@triton.jit(do_not_specialize=["count"])
def _product(
    output: tl.tensor,
    inputs: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    count: tl.int32,
    width: tl.int32,
    share: tl.int32,
    adapter_inner: tl.tensor,
    adapter_second: tl.tensor,
    INNER: tl.constexpr,
    INNER_STEP: tl.constexpr,
    HALVES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    IS_CHAINED: tl.constexpr,
) -> None:
    """A part has a `share` of the depth."""
    first_row = tl.program_id(0) * ROWS
    first_column = tl.program_id(1) * COLUMNS
    part = tl.program_id(2)
    place = tl.arange(0, HALVES * COLUMNS)
    source = tl.minimum(first_column + place % COLUMNS, width - 1) + place // COLUMNS * width  # the weight's rows
    if adapter_inner is None:
        take_over(IS_CHAINED, "later")
    elif IS_CHAINED:
        prefetch_second(adapter_second, source, INNER)
    total = tl.zeros([ROWS, HALVES * COLUMNS], tl.float32)
    for start in tl.range(part * share, part * share + share, STEP, num_stages=STAGES):
        right = weight.load([0, first_column, start]).reshape(HALVES * COLUMNS, STEP)
        total = tl.dot(inputs.load([first_row, start]), right.T, total)
    row = first_row + tl.arange(0, ROWS)[:, None]
    if adapter_inner is not None:
        take_over(IS_CHAINED, "after")
        parts = tl.num_programs(2)
        total = add_second_product(
            total, adapter_inner, adapter_second, row, source, count, part, parts, INNER, INNER_STEP, False
        )
    announce(IS_CHAINED)

    result = total
    if HALVES == 2:
        gate, up = total.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
        result = gate * tl.sigmoid(gate) * up
    column = first_column + tl.arange(0, COLUMNS)[None, :]
    tl.store(output + (part * count + row) * width + column, result, (row < count) & (column < width))
