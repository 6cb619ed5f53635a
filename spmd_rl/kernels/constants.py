"""Numbers that several kernels use."""

import math

import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))  # a GPU's exponential is to the base 2
UNIT_EPS = tl.constexpr(1e-6)  # under the root, as a delta net scales its queries and keys to the length 1
