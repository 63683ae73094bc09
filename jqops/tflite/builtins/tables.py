"""Functions as tables of codes, and the builtins that TFLite Micro has only in float: EXP and GELU."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from ..._arithmetic.tables import every_code
from ..._arrays.qarray import QArray
from ..._arrays.qparams import QParams
from ..._core.operator import Operator
from ..._ops.activations import HardSwishTable
from ..._ops.lookup import Exp, Gelu, Interpolation, Lookup, Table
from .._forms import Forms
from .._reader import Reader, Tabulated
from .._writer import Builtin, Writer
from .elementwise import ADD, MUL
from .family import Family
from .gather import GATHER
from .integers import CAST


def as_lookup(reader: Reader, tabulated: Tabulated, out: QParams) -> int:
    table = QArray(tabulated.values, out)
    op = Lookup(Interpolation.of(reader.qparams(tabulated.source), table))
    return reader.add(op, [tabulated.source, reader.constant(f"{reader.name}/table", table.codes, out)], out)


def read_table(reader: Reader, op: Exp | Gelu) -> int:
    x, out = reader.quantized(0), reader.out()
    own = reader.qparams(x)
    if own.dtype.itemsize > 1 or out.dtype != own.dtype:
        raise ValueError(f"it is supported for 8-bit codes, not from {own.dtype} to {out.dtype}.")
    table = (vela_table if reader.runtime.vela_tables else litert_table)(op, own, out)
    return reader.add(op, [x, reader.constant(f"{reader.name}/table", table, out)], out)


def rewrite_table(forms: Forms, op: Table, inputs: Sequence[int], out: QParams) -> int:
    x, table = inputs
    return tabulated(forms, x, forms.data(table), out, op)


def tabulated(forms: Forms, x: int, codes: np.ndarray, out: QParams, op: Operator | None = None) -> int:
    """Shifting uint8 to int8 keeps the order of the codes, so the table holds."""
    x, table = forms.shifted(x), forms.shifted(forms.constant("table", codes, out))
    out, shape = forms.qparams(table), forms.shape(x)
    op = op or Lookup(Interpolation.of(forms.qparams(x), QArray(forms.data(table), out)))
    flat = x if len(shape) <= 4 else forms.reshaped(x, (shape[0], math.prod(shape[1:])))
    y = forms.add(op, [flat, table], out)
    forms.limits[y] = forms.code_range(table)
    return forms.reshaped(y, shape)


def write_table(writer: Writer, op: Table) -> None:
    """Gathers from the table by the codes. Micro gathers only bytes, so int16 results take two tables."""
    x, codes, own, out = writer.operand(0), writer.data(1), writer.x.qparams, writer.y.qparams
    assert own is not None and out is not None
    # Where Vela would make this very table for a builtin, that runs on the NPU, as GATHER cannot.
    if (
        writer.runtime.vela_tables
        and isinstance(op, Exp | Gelu)
        and own.dtype == out.dtype == np.int8
        and np.array_equal(vela_table(op, own, out), codes)
    ):
        if isinstance(op, Gelu):
            writer.write(Builtin("GELU", "Gelu"), [x], approximate=op.approximate)
        else:
            writer.write(Builtin("EXP"), [x])
        return
    step = functools.partial(writer.step, shape=writer.x.shape)
    positions = step(ADD, step(CAST, x), writer.constant("offset", -np.iinfo(own.dtype).min))
    if out.dtype == np.int8:
        writer.write(GATHER, [writer.operand(1), positions], axis=0)
        return
    high, low = (
        step(CAST, step(GATHER, writer.constant("table", half.astype(np.int8)), positions, dtype=np.int8))
        for half in (codes >> 8, (codes & 255) - 128)
    )
    total = step(ADD, step(MUL, high, writer.constant("radix", 256)), low)
    writer.write(CAST, [step(ADD, total, writer.constant("offset", 128))])


def litert_table(op: Exp | Gelu, own: QParams, out: QParams) -> np.ndarray:
    """In float32, with a product by the reciprocal of the scale."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = (every_code(own.dtype) - own.zero_point).astype(np.float32) * own.scale
        return _codes(_evaluate(op, values).astype(np.float32) * (1 / out.scale), out)


def vela_table(op: Exp | Gelu, own: QParams, out: QParams) -> np.ndarray:
    """In double, but for the exponential itself. The zero point is added before rounding."""
    values = (every_code(own.dtype) - own.zero_point) * float(own.scale)
    with np.errstate(over="ignore"):
        results = (
            _evaluate(op, values.astype(np.float32)).astype(np.float32)
            if isinstance(op, Exp)
            else _evaluate(op, values)
        )
    return _codes(results.astype(np.float64) / float(out.scale) + int(out.zero_point), out.replace(zero_point=0))


def _evaluate(op: Exp | Gelu, values: np.ndarray) -> np.ndarray:
    x = values.astype(np.float64)
    if isinstance(op, Exp):
        return np.exp(x)
    if op.approximate:
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2))


def _codes(steps: np.ndarray, out: QParams) -> np.ndarray:
    steps = np.nan_to_num(steps).clip(-512, 512).astype(np.float64)
    return (np.trunc(steps + np.copysign(0.5, steps)) + out.zero_point).clip(out.qmin, out.qmax).astype(out.dtype)


FAMILY = Family(
    read={
        "EXP": functools.partial(read_table, op=Exp()),
        "GELU": lambda reader: read_table(reader, Gelu(bool(reader.option("approximate")))),
    },
    save=dict.fromkeys((Exp, Gelu, HardSwishTable, Lookup), (rewrite_table, write_table)),
)
