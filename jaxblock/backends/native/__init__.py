"""Matmul and convolution in C++, for x86-64 CPUs. The sources are in kernel/."""

from jaxblock.backends.native.contraction import (
    Config,
    configure,
    run,
    weight_layout,
    why_not,
    why_not_im2col,
)

PLATFORM = "cpu"

__all__ = ["PLATFORM", "Config", "configure", "run", "weight_layout", "why_not", "why_not_im2col"]
