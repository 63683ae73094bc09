"""An operator that was captured under `vmap`."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np

from .._ops.operator import Codes, Context, Operator, Shape
from .._qarray import QArray
from .._qparams import QParams


@dataclasses.dataclass(frozen=True)
class Mapped(Operator):
    """`op` over one more axis of some operands. Its checks ran when it was traced."""

    op: Operator
    in_axes: tuple[int | None, ...]
    out_axis: int
    name = "vmap"
    per_channel = True
    dtypes = tuple(np.dtype(name) for name in ("int8", "uint8", "int16", "int32"))

    def __post_init__(self) -> None:
        self.__dict__.update(plain_operands=self.op.plain_operands, gives=self.op.gives)

    def meaning(self, *operands: Any) -> jax.Array:
        return jax.vmap(self.op.meaning, self.in_axes, self.out_axis)(*operands)

    def mixes_examples(self, *shapes: Shape | None) -> bool:
        over_examples = [axis == 0 for shape, axis in zip(shapes, self.in_axes) if shape is not None]
        if any(over_examples):
            return not all(over_examples)
        inner = (s if s is None or axis is None else s[:axis] + s[axis + 1 :] for s, axis in zip(shapes, self.in_axes))
        return self.op.mixes_examples(*inner)

    def default_out(self, *operands: Any) -> QParams | None:
        return None

    def integer(self, context: Context, *operands: Any) -> Codes:
        def one(*data: Any) -> Codes:
            rebuilt = (
                whole if part is None else QArray(part, whole.qparams) if isinstance(whole, QArray) else part
                for whole, part in zip(operands, data)
            )
            return self.op.integer(context, *rebuilt)

        data = [None if axis is None else getattr(x, "codes", x) for x, axis in zip(operands, self.in_axes)]
        return jax.vmap(one, self.in_axes, self.out_axis)(*data)
