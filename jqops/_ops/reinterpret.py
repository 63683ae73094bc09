"""The same codes under other parameters: what a device does where a kernel never looks at the scales."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from .._arrays.qarray import QArray
from .._arrays.qparams import CODE_DTYPES, QParams
from .._core.operator import Codes, Context, Operator


@dataclasses.dataclass(frozen=True)
class Reinterpret(Operator):
    """Its float meaning is what the change does to the real values: gain · x + offset."""

    gain: float
    offset: float
    name = "reinterpret"
    dtypes = CODE_DTYPES
    rounds = False

    @staticmethod
    def between(old: QParams, new: QParams) -> Reinterpret:
        steps = int(old.zero_point) - int(new.zero_point)
        return Reinterpret(float(new.scale) / float(old.scale), steps * float(new.scale))

    def meaning(self, x: jax.Array) -> jax.Array:
        return x * self.gain + self.offset

    def integer(self, context: Context, x: QArray) -> Codes:
        return Codes(jnp.asarray(x.codes))
