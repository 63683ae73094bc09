"""GATHER and EMBEDDING_LOOKUP."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._arrays.qparams import QParams
from ..._ops.elementwise import Add
from ..._ops.slicing import Gather, one_axis
from ..._passes.exact import INT8, INT16, INT32, Inexpressible
from .._forms import Forms
from .._reader import Reader
from .._writer import Builtin, Writer
from .elementwise import ADD, MAXIMUM, MINIMUM, MUL
from .family import Family

GATHER = Builtin("GATHER", "Gather", int16=4)


def _gathered(reader: Reader, x: int, indices: int, axis: int) -> int:
    op = Gather(one_axis("axis", axis, len(reader.shape(x))))
    op.check_indices(reader.shape(x), reader.builder.tensors[indices].holding(reader.builder.constants.get(indices)))
    return reader.add(op, [x, indices])


def read_gather(reader: Reader) -> int:
    if reader.option("batchDims"):
        raise ValueError(f"it has batch_dims={reader.option('batchDims')}, and only 0 is supported.")
    return _gathered(reader, reader.copied(0), reader.operand(1), reader.option("axis"))


def read_embedding_lookup(reader: Reader) -> int:
    return _gathered(reader, reader.copied(1), reader.operand(0), 0)


def rewrite_gather(forms: Forms, op: Gather, inputs: Sequence[int], out: Any) -> int:
    x, indices = forms.signed(inputs[0]), inputs[1]
    shape, positions = forms.shape(x), forms.data(indices)
    result = (*shape[: op.axis], *forms.shape(indices), *shape[op.axis + 1 :])
    if positions is not None:
        positions = (positions.astype(np.int64) % shape[op.axis]).astype(np.int32)
        indices = forms.constant("indices", positions)
    elif forms.dtype(indices) != INT32:
        raise Inexpressible(f"TFLite Micro gathers by int32 indices, not {forms.dtype(indices)}. Cast them.")
    if not 1 <= len(forms.shape(indices)) <= 4:
        indices = forms.reshaped(indices, [math.prod(forms.shape(indices))])
    if forms.dtype(x).itemsize == 1 or forms.runtime.gathers_any_type:
        return forms.reshaped(forms.add(op, [x, indices]), result)
    if positions is None:
        return forms.reshaped(_by_bytes(forms, op, x, indices), result)
    # Micro gathers only int8, but known positions are also slices.
    runs = np.split(positions.ravel(), np.flatnonzero(np.diff(positions.ravel()) != 1) + 1)
    whole = [None] * len(shape)
    parts = [forms.sliced(x, [*whole[: op.axis], range(run[0], run[-1] + 1), *whole[op.axis + 1 :]]) for run in runs]
    return forms.reshaped(forms.joined(parts, op.axis), result)


def _by_bytes(forms: Forms, op: Gather, table: int, indices: int) -> int:
    """From a constant int16 table, as the sum of its high and its low bytes."""
    codes, qparams = forms.data(table), forms.qparams(table)
    if codes is None or qparams is None or qparams.dtype != INT16:
        forms.require(table, INT8)
    forms.require_symmetric(qparams)
    halves = [
        forms.constant("high", codes >> 8, QParams(qparams.scale * 256)),
        forms.constant("low", (codes & 255) - 128, QParams(qparams.scale, -128)),
    ]
    parts = [forms.requantized(forms.add(op, [half, indices]), qparams) for half in halves]
    return forms.broadcast(Add(), parts, qparams)


def write_gather(writer: Writer, op: Gather) -> None:
    """No runtime takes an index outside the axis, so negative ones are counted from the end and others clamped."""
    indices, size = writer.operand(1), writer.x.shape[op.axis]
    if writer.data(1) is None:
        step = functools.partial(writer.step, shape=writer.declared(1).shape)
        zero = writer.constant("zero", 0)
        sign = step(MAXIMUM, step(MINIMUM, indices, zero), writer.constant("minus_one", -1))
        indices = step(ADD, indices, step(MUL, sign, writer.constant("minus_size", -size)))
        indices = step(MINIMUM, step(MAXIMUM, indices, zero), writer.constant("last", size - 1))
    writer.write(GATHER, [writer.operand(0), indices], axis=op.axis)


FAMILY = Family(
    read={"EMBEDDING_LOOKUP": read_embedding_lookup, "GATHER": read_gather},
    save={Gather: (rewrite_gather, write_gather)},
)
