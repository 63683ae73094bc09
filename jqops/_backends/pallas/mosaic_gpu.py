"""What the two Mosaic GPU kernels share."""

import inspect
from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from .platforms import UnsupportedError

# The kernels state their register layouts, and the default semantics differs between JAX versions.
COMPILER_PARAMS = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
# jax 0.10 has no `store`, and its `load` requires an index.
_WHOLE = {"idx": ()} if "idx" in inspect.signature(plgpu.load).parameters else {}


def load(ref: Any, layout: Any) -> jax.Array:
    """Reads global memory straight into registers."""
    return plgpu.load(ref, layout=layout, optimized=False, **_WHOLE)


def store(ref: Any, values: jax.Array) -> None:
    """Writes registers straight to global memory, however few bytes each thread holds."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, values, optimized=False)
    else:
        ref[...] = values


def capability() -> tuple[int, ...]:
    """The compute capability of this machine's NVIDIA GPU. With none, Mosaic GPU lowers for Hopper."""
    parts = str(getattr(jax.devices()[0], "compute_capability", "")).split(".")
    return tuple(map(int, parts)) if all(map(str.isdigit, parts)) else (9, 0)


def unsupported_gpu(need: str) -> UnsupportedError:
    return UnsupportedError(f"{need}, but this machine has {jax.devices()[0].device_kind}. Drop implementation=.")
