"""Changes of scale, zero point or type."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np

from ..._arithmetic.tables import every_code
from ..._arrays.qarray import QArray
from ..._arrays.qparams import QParams
from ..._core.operator import Operator
from ..._ops.quantization import Dequantize, Quantize, Requantize, dequantize, quantize, requantize
from ..._ops.reinterpret import Reinterpret
from ..._ops.shape import Reshape
from ..._passes.exact import INT8, INT16, INT32, UINT8, Inexpressible, as_type
from .._forms import Forms
from .._reader import Reader
from .._writer import Builtin, Writer
from .elementwise import MAXIMUM
from .family import Family
from .shapes import write_reshape
from .tables import tabulated


def read_quantize(reader: Reader) -> int:
    if reader.declared(0).dtype == "float32":
        return reader.add(Quantize(), [reader.operand(0)], reader.out())
    return reader.add(Requantize(), [reader.quantized(0)], reader.out())


def read_dequantize(reader: Reader) -> int:
    return reader.add(Dequantize(), [reader.quantized(0)])


def rewrite_requantize(forms: Forms, op: Operator, inputs: Sequence[int], out: QParams) -> int:
    return forms.requantized(inputs[0], out)


def rewrite_quantize(forms: Forms, op: Quantize, inputs: Sequence[int], out: QParams) -> int:
    source = forms.builder.producers.get(inputs[0])
    if source is None and forms.dtype(inputs[0]) == np.float32 and out.dtype != INT32:
        return forms.add(op, inputs, as_type(out, INT8) if out.dtype == UINT8 else out)
    x = source.inputs[0] if source and isinstance(source.op, Dequantize) else inputs[0]
    own = forms.qparams(x)
    if own is None or own.axis is not None or INT32 in (own.dtype, out.dtype):
        raise Inexpressible(
            "it quantizes floats inside the model, and a saved file is all-integer. Use jq.requantize in the "
            "place of a dequantize and a quantize."
        )

    # Floats between a dequantize and a quantize round otherwise than a requantize, but only sometimes.
    def both(codes: jax.Array) -> list[jax.Array]:
        every = QArray(codes, own)
        return [y.codes for y in (quantize(dequantize(every), out), requantize(every, out, target=forms.target))]

    if own == out:
        return x
    table, rescaled = map(np.asarray, jax.jit(both)(every_code(own.dtype).astype(own.dtype)))
    return forms.requantized(x, out) if np.array_equal(table, rescaled) else tabulated(forms, x, table, out)


def rewrite_reinterpret(forms: Forms, op: Reinterpret, inputs: Sequence[int], out: QParams) -> int:
    x = forms.signed(inputs[0])
    return forms.broadcast(op, [x], as_type(out, forms.dtype(x)))


def write_quantize(writer: Writer, op: Operator) -> None:
    writer.write(Builtin("QUANTIZE", int8=1), version=1 + (writer.y.dtype == INT16))


def write_reinterpret(writer: Writer, op: Reinterpret) -> None:
    """RESHAPE and MAXIMUM both copy the codes, but Vela rejects a RESHAPE that changes the scale."""
    if op.gain == 1 and writer.x.dtype == INT16:
        write_reshape(writer, Reshape.to(writer.y.shape))
    else:
        writer.write(MAXIMUM, writer.operands() * 2)


FAMILY = Family(
    read={"DEQUANTIZE": read_dequantize, "QUANTIZE": read_quantize},
    save={
        Quantize: (rewrite_quantize, write_quantize),
        Reinterpret: (rewrite_reinterpret, write_reinterpret),
        Requantize: (rewrite_requantize, write_quantize),
    },
)
