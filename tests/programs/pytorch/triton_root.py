"""A Triton kernel that takes eight square roots. Triton looks a kernel's names up among its module's globals."""

import triton
import triton.language as tl


@triton.jit
def kernel(source, target):
    tl.store(target + tl.arange(0, 8), tl.sqrt(tl.load(source + tl.arange(0, 8))))
