"""Rewrites an operator that was captured under `vmap`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .._core.operator import Shape
from .._ir.ir import real_type, result_of
from .._ir.mapped import Mapped
from .._ops.elementwise import Binary
from .._ops.matmul import Dense
from .._ops.shape import Reshape
from .exact import MAX_UNROLLED, Exact, Inexpressible


def unmapped(steps: Exact, mapped: Mapped, inputs: Sequence[int], out: Any, rewrite: Callable[..., int]) -> int:
    """`rewrite` takes an unmapped operator with its operands and `out`."""
    op, is_mapped = mapped.op, [axis is not None for axis in mapped.in_axes]
    inputs = [x if axis is None else _moved(steps, x, axis, 0) for x, axis in zip(inputs, mapped.in_axes)]
    size = steps.shape(inputs[is_mapped.index(True)])[0]
    shapes = [steps.shape(x)[leading:] for x, leading in zip(inputs, is_mapped)]

    def shape_of(shapes: Sequence[Shape]) -> Shape | None:
        types = tuple(real_type(steps.builder.tensors[x], shape) for x, shape in zip(inputs, shapes))
        try:
            return result_of(op, types).shape
        except (ValueError, TypeError):
            return None

    one: Any = shape_of(shapes)
    # The examples one after another along the leading axis, if the operator treats that as a batch.
    stacked = [
        (size * shape[0], *shape[1:]) if leading and shape else shape for shape, leading in zip(shapes, is_mapped)
    ]
    leads = all(len(shape) > 0 and shape[:1] == one[:1] for shape, leading in zip(shapes, is_mapped) if leading)
    if isinstance(op, Reshape):
        y = inputs[0]
    elif isinstance(op, Dense) and not any(is_mapped[1:]):
        y = rewrite(op, inputs, out)
    elif isinstance(op, Binary):
        ranked = [
            steps.reshaped(x, (size, *[1] * (len(one) - len(shape)), *shape)) if leading else x
            for x, shape, leading in zip(inputs, shapes, is_mapped)
        ]
        y = rewrite(op, ranked, out)
    elif (
        leads
        and not isinstance(op, Mapped)
        and (sum(is_mapped) == 1 or all(is_mapped))
        and shape_of(stacked) == (size * one[0], *one[1:])
        and not op.mixes_examples(*stacked)
    ):
        y = rewrite(op, [steps.reshaped(x, shape) for x, shape in zip(inputs, stacked)], out)
    elif size <= MAX_UNROLLED:
        examples = (
            [steps.example(x, at) if leading else x for x, leading in zip(inputs, is_mapped)] for at in range(size)
        )
        y = steps.stacked([steps.signed(rewrite(op, example, out)) for example in examples])
    else:
        raise Inexpressible(f"it maps {op.name} over {size} examples, too many to unroll. Write it without vmap.")
    return _moved(steps, steps.reshaped(y, (size, *one)), 0, mapped.out_axis)


def _moved(steps: Exact, x: int, source: int, destination: int) -> int:
    axes = [axis for axis in range(len(steps.shape(x))) if axis != source]
    axes.insert(destination, source)
    return steps.transposed(steps.signed(x), axes)
