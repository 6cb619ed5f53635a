"""Integers of 8 bits as the kernels store them: with `BIAS` added, two in each int16.

Triton's own cast to 16 bits could not keep up with the memory. But fp16 has steps of 1 above 1,024, so a byte can be
put into that number's lowest bits, and the excess subtracted. bf16 has room for seven bits above 128, and the eighth
goes into what is subtracted. Each instruction serves two numbers.
"""

import triton
import triton.language as tl

BIAS = tl.constexpr(128)
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

_TO_FP16 = """{{
    .reg .b32 excess;
    mov.b32 excess, 0x64806480;
    prmt.b32 $0, $1, 0x64, {selection};
    sub.f16x2 $0, $0, excess;
}}"""
_TO_BF16 = """{{
    .reg .b32 bytes, low, excess, minus_one;
    mov.b32 minus_one, 0xBF80BF80;
    shr.u32 bytes, $1, {shift};
    lop3.b32 low, bytes, 0x007F007F, 0x43004300, 0xEA;
    lop3.b32 excess, bytes, 0x00800080, 0x43004300, 0xAE;
    fma.rn.bf16x2 $0, excess, minus_one, low;
}}"""
_LOW_TO_FP16 = tl.constexpr(_TO_FP16.format(selection="0x4240"))
_HIGH_TO_FP16 = tl.constexpr(_TO_FP16.format(selection="0x4341"))
_LOW_TO_BF16 = tl.constexpr(_TO_BF16.format(shift=0))
_HIGH_TO_BF16 = tl.constexpr(_TO_BF16.format(shift=8))


@triton.jit
def to_bytes(numbers: tl.tensor) -> tl.tensor:
    """Round numbers from -127 to 127."""
    return (numbers + (BIAS + 0.5)).to(tl.uint8)


@triton.jit
def widen(words: tl.tensor, BYTE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Return the integers in each int16's low byte, which is 0, or in its high byte."""
    if _IS_INTERPRETED:
        numbers = ((words >> 8 * BYTE & 0xFF) - BIAS).to(DTYPE)
    elif DTYPE.is_fp16():
        to_fp16: tl.constexpr = _HIGH_TO_FP16 if BYTE else _LOW_TO_FP16
        numbers = tl.inline_asm_elementwise(to_fp16, "=r,r", [words], tl.float16, is_pure=True, pack=2)
    else:
        to_bf16: tl.constexpr = _HIGH_TO_BF16 if BYTE else _LOW_TO_BF16
        numbers = tl.inline_asm_elementwise(to_bf16, "=r,r", [words], tl.bfloat16, is_pure=True, pack=2)
    return numbers
