"""Picks a kernel's back end when the function is lowered, not when it is traced."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import mlir


class UnsupportedError(ValueError):
    """A back end cannot run this case; the others may."""


def on_platform(who: str, tpu: Callable[..., Any], cuda: Callable[..., Any], results: Any) -> Any:
    """Runs `tpu` on a TPU, `cuda` on an NVIDIA GPU, and `tpu` in Pallas's interpreter on a CPU.

    Both take `interpret=`, and give arrays like `results`.
    """

    def on_cuda() -> Any:
        try:
            return cuda(interpret=None)
        except UnsupportedError as error:
            # Every branch is traced, so the error has to wait until this one is lowered.
            never = _refuse.bind(message=f"{who}: {error}")
            return [jnp.full(result.shape, never, result.dtype) for result in results]

    return lax.platform_dependent(cpu=lambda: tpu(interpret=True), tpu=lambda: tpu(interpret=False), cuda=on_cuda)


def _raise(_: Any, *, message: str) -> NoReturn:
    raise ValueError(message)


_refuse = core.Primitive("jqops_refuse")
_refuse.def_abstract_eval(lambda message: jax.core.ShapedArray((), np.int8))
mlir.register_lowering(_refuse, _raise)
