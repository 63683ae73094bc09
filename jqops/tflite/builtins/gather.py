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
from .._reader import Reader
from .._rewriter import INT8, INT16, INT32, Inexpressible, Rewriter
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


def rewrite_gather(rewriter: Rewriter, op: Gather, inputs: Sequence[int], out: Any) -> int:
    x, indices = rewriter.signed(inputs[0]), inputs[1]
    shape, positions = rewriter.shape(x), rewriter.data(indices)
    result = (*shape[: op.axis], *rewriter.shape(indices), *shape[op.axis + 1 :])
    if positions is not None:
        positions = (positions.astype(np.int64) % shape[op.axis]).astype(np.int32)
        indices = rewriter.constant("indices", positions)
    elif rewriter.dtype(indices) != INT32:
        raise Inexpressible(f"TFLite Micro gathers by int32 indices, not {rewriter.dtype(indices)}. Cast them.")
    if not 1 <= len(rewriter.shape(indices)) <= 4:
        indices = rewriter.reshaped(indices, [math.prod(rewriter.shape(indices))])
    if rewriter.dtype(x).itemsize == 1 or rewriter.runtime.gathers_any_type:
        return rewriter.reshaped(rewriter.add(op, [x, indices]), result)
    if positions is None:
        return rewriter.reshaped(_by_bytes(rewriter, op, x, indices), result)
    # Micro gathers only int8, but known positions are also slices.
    runs = np.split(positions.ravel(), np.flatnonzero(np.diff(positions.ravel()) != 1) + 1)
    whole = [None] * len(shape)
    parts = [rewriter.sliced(x, [*whole[: op.axis], range(run[0], run[-1] + 1), *whole[op.axis + 1 :]]) for run in runs]
    return rewriter.reshaped(rewriter.joined(parts, op.axis), result)


def _by_bytes(rewriter: Rewriter, op: Gather, table: int, indices: int) -> int:
    """From a constant int16 table, as the sum of its high and its low bytes."""
    codes, qparams = rewriter.data(table), rewriter.qparams(table)
    if codes is None or qparams is None or qparams.dtype != INT16:
        rewriter.require(table, INT8)
    rewriter.require_symmetric(qparams)
    halves = [
        rewriter.constant("high", codes >> 8, QParams(qparams.scale * 256)),
        rewriter.constant("low", (codes & 255) - 128, QParams(qparams.scale, -128)),
    ]
    parts = [rewriter.requantized(rewriter.add(op, [half, indices]), qparams) for half in halves]
    return rewriter.broadcast(Add(), parts, qparams)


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
