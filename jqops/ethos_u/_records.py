"""The 80-bit record that gives each output channel its bias and its scale."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._arithmetic.fixed_point import Multiplier
from .._core.operator import Context
from .._graph.graph import Graph, parts
from .._ir.ir import naming
from .._ops.bias import HIGH_SHIFT
from .._ops.conv import Conv
from .._ops.matmul import Dense
from .._ops.rescaling import product_ratio
from ._output import TARGET

# Each field's name, bytes and range, in the order stored. All are little-endian.
_FIELDS = (("bias", 5, -(2**39), 2**39 - 1), ("multiplier", 4, 0, 2**32 - 1), ("shift", 1, 0, 63))


def encode_scale_bias(bias: Any, multiplier: Any, shift: Any) -> np.ndarray:
    """Records of 10 bytes, along a new last axis, for (accumulator + bias) · multiplier / 2^shift.

    Bits 0 to 39 hold the signed bias, 40 to 71 the unsigned multiplier, and 72 to 77 the shift. The three
    arguments are concrete integers, and broadcast.

    >>> from jqops import ethos_u
    >>> ethos_u.encode_scale_bias(-2, 2**30, 31).tobytes().hex()
    'feffffffff000000401f'
    """
    fields = []
    for values, (name, size, lowest, highest) in zip(np.broadcast_arrays(bias, multiplier, shift), _FIELDS):
        if values.dtype.kind not in "iu":
            raise TypeError(f"encode_scale_bias: got a {name} of dtype {values.dtype}. Expected integers.")
        if (wrong := values[(values < lowest) | (values > highest)]).size:
            raise ValueError(f"encode_scale_bias: the {name} {wrong[0]} is outside [{lowest}, {highest}].")
        fields.append(values.astype(np.int64)[..., None] >> 8 * np.arange(size))
    return np.concatenate(fields, -1).astype(np.uint8)


def decode_scale_bias(records: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The int64 bias, multiplier and shift of records given as bytes, or as uint8 of shape (..., 10).

    >>> from jqops import ethos_u
    >>> ethos_u.decode_scale_bias(bytes.fromhex("feffffffff000000401f"))
    (array([-2]), array([1073741824]), array([31]))
    """
    data = np.frombuffer(records, np.uint8) if isinstance(records, bytes | bytearray) else np.asarray(records)
    if isinstance(records, bytes | bytearray) and data.size % 10 == 0:
        data = data.reshape(-1, 10)
    if data.dtype != np.uint8 or data.shape[-1:] != (10,):
        raise ValueError(
            f"decode_scale_bias: got {data.dtype} of shape {data.shape}. Expected whole records of 10 bytes, as "
            "bytes or as uint8 of shape (..., 10)."
        )
    bias, multiplier, shift = (
        (field.astype(np.int64) << 8 * np.arange(field.shape[-1])).sum(-1) for field in np.split(data, [5, 9], -1)
    )
    return (bias << 24) >> 24, multiplier, shift & 63


def scale_bias_records(graph: Graph) -> dict[str, np.ndarray]:
    """The records of each convolution and dense node, by its name: uint8 of shape (channels, 10).

    They are the bytes that Vela stores beside the node's weights.
    """
    structure, constants = parts(graph)
    records = {}
    for node in structure.nodes:
        if not isinstance(node.op, Conv | Dense):
            continue
        x, kernel, y = (structure.tensors[index] for index in (*node.inputs[:2], node.output))
        if x.qparams is None or kernel.qparams is None or y.qparams is None:
            continue
        with naming(node.name):
            if not all(index in constants for index in node.inputs[2:]):
                raise ValueError("its bias depends on the input, and a record is constant. Add it with jq.add.")
            bias = np.zeros(kernel.shape[-1], np.int64)
            for position, index in enumerate(node.inputs[2:]):
                bias += np.asarray(constants[index], np.int64) << (HIGH_SHIFT * position)
            ratio = product_ratio(node.op.name, Context(y.qparams, TARGET), x.qparams.scale, kernel.qparams.scale)
            mantissa, exponent = Multiplier.of(ratio)
            if node.op.raw:
                mantissa, exponent = np.int32(2**30), np.int32(1)
            elif node.op.accumulator_bits == 64:
                mantissa, exponent = np.minimum(((mantissa >> 15) + 1) >> 1, 32767), exponent + 16
            records[node.name] = encode_scale_bias(bias, mantissa, 31 - exponent)
    return records
