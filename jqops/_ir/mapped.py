"""An operator that was captured under `vmap`."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np

from .._arrays.qarray import QArray, assemble
from .._arrays.qparams import QParams
from .._core.backend import compute
from .._core.operator import Codes, Context, Shape, Wrapper


@dataclasses.dataclass(frozen=True)
class Mapped(Wrapper):
    """`op` over one more axis of some operands."""

    in_axes: tuple[int | None, ...]
    out_axis: int
    name = "vmap"
    per_channel = True
    dtypes = tuple(np.dtype(name) for name in ("int8", "uint8", "int16", "int32"))

    def __post_init__(self) -> None:
        super().__post_init__()
        self.__dict__.update(plain_operands=self.op.plain_operands)

    def meaning(self, *operands: Any) -> jax.Array:
        return jax.vmap(self.op.meaning, self.in_axes, self.out_axis)(*operands)

    def mixes_examples(self, *shapes: Shape | None) -> bool:
        over_examples = [axis == 0 for shape, axis in zip(shapes, self.in_axes) if shape is not None]
        if any(over_examples):
            return not all(over_examples)
        return self.op.mixes_examples(*(shape and _without(shape, axis) for shape, axis in zip(shapes, self.in_axes)))

    def check_codes(self, context: Context, *operands: Any) -> None:
        def one(x: Any, axis: int | None) -> Any:
            if axis is None:
                return x
            data = jax.ShapeDtypeStruct(_without(x.shape, axis), x.dtype)
            return assemble(data, x.qparams) if isinstance(x, QArray) else data

        self.op.check_codes(context, *map(one, operands, self.in_axes))

    def default_out(self, *operands: Any) -> QParams | None:
        return None

    def integer(self, context: Context, *operands: Any) -> Codes:
        def one(*data: Any) -> Codes:
            rebuilt = (
                whole if part is None else QArray(part, whole.qparams) if isinstance(whole, QArray) else part
                for whole, part in zip(operands, data)
            )
            return compute(self.op, context, *rebuilt)

        data = [None if axis is None else getattr(x, "codes", x) for x, axis in zip(operands, self.in_axes)]
        return jax.vmap(one, self.in_axes, self.out_axis)(*data)


def _without(shape: Shape, axis: int | None) -> Shape:
    return shape if axis is None else shape[:axis] + shape[axis + 1 :]
