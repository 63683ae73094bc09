"""Tiled kernels for TPUs and NVIDIA GPUs. Pallas itself is imported only when one is asked for."""

from . import linear, pool

__all__ = ["linear", "pool"]
