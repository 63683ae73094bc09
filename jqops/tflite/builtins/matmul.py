"""FULLY_CONNECTED and BATCH_MATMUL."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from ..._arrays.qparams import QParams
from ..._arrays.window import Window
from ..._ops.conv import Conv
from ..._ops.matmul import BatchMatmul, Dense
from ..._passes.exact import INT8, INT16, Inexpressible
from ..._targets import Formula, Target
from .._forms import Forms
from .._reader import Reader
from .._writer import Builtin, Writer, fused
from .convolution import convolved
from .family import Family
from .weights import (
    bias_type,
    check_rescale,
    output_channels,
    read_kernel,
    read_linear,
    reshaped_kernel,
    rewrite_linear,
    with_codes,
    write_bias,
    write_kernel,
)


def read_fully_connected(reader: Reader) -> int:
    if reader.option("weightsFormat"):
        raise ValueError("its weights are shuffled, which is not supported. Export them in the default format.")
    x, kernel = reader.quantized(0), read_kernel(reader, (1, 0))
    shape, features = reader.shape(x), reader.shape(kernel)[0]
    if math.prod(shape) % features:
        raise ValueError(f"an input of shape {shape} does not divide into rows of {features} features.")
    if shape[-1:] != (features,):
        x = reader.reshaped(x, (math.prod(shape) // features, features))
    return read_linear(reader, Dense(), x, kernel, 2)


def read_batch_matmul(reader: Reader) -> int:
    a, b = reader.quantized(0), reader.quantized(1)
    bits = 64 if reader.qparams(a).dtype == np.int16 else 32
    op = BatchMatmul(
        transpose_a=bool(reader.option("adjX")), transpose_b=bool(reader.option("adjY")), accumulator_bits=bits
    )
    return reader.add(op, [a, b], reader.out())


def _dense(forms: Forms, op: Dense, x: int, weights: Sequence[int], out: QParams) -> int:
    (*batch, depth), (kernel, *bias) = forms.shape(x), weights
    rows, channels, per_channel = math.prod(batch), forms.shape(kernel)[1], forms.scale(kernel).size > 1
    # In int16, CMSIS-NN and ESP-NN take only one scale and a 64-bit bias.
    unsafe = out.dtype == INT16 and (per_channel or op.accumulator_bits == 32)
    # In 4 bits, they and the reference take only one scale.
    unsafe |= out.dtype == INT8 and per_channel and forms.name in forms.packed
    deep = out.dtype == INT8 and depth >= 2**16 and forms.data(kernel) is not None
    as_conv = _rescales_as_convolution(forms.target, per_channel)
    conv = Conv(window=Window((1, 1)), activation=op.activation, accumulator_bits=op.accumulator_bits)
    if deep and as_conv:  # ESP-NN counts features in 16 bits, so they become a row of shorter pixels
        taps = depth // 2**14
        more = -depth % taps
        image = forms.padded(forms.reshaped(x, (rows, depth)), ((0, 0), (0, more)))
        image = forms.reshaped(image, (1, rows, taps, (depth + more) // taps))
        codes = np.pad(forms.data(kernel), ((0, more), (0, 0))).reshape(1, taps, -1, channels)
        conv = dataclasses.replace(conv, window=Window((1, taps)))
        y = convolved(forms, conv, image, [with_codes(forms, kernel, codes), *bias], out)
    elif unsafe and as_conv:
        image = x if len(batch) == 3 and batch[0] == 1 else forms.reshaped(x, (1, rows, 1, depth))
        y = convolved(forms, conv, image, [reshaped_kernel(forms, kernel, (1, 1, depth, channels)), *bias], out)
    elif out.dtype == INT8 and channels >= 2**16:  # ESP-NN counts them in 16 bits
        bounds = np.linspace(0, channels, channels // 2**15 + 1).astype(int).tolist()
        parts = (
            [output_channels(forms, each, range(*ends)) for each in weights] for ends in itertools.pairwise(bounds)
        )
        y = forms.joined([_dense(forms, op, x, part, out) for part in parts], len(batch))
    elif len(batch) in (2, 3) and (per_channel or depth % 4 or out.dtype != INT8):
        y = forms.add(op, [x, *weights], out)
    else:  # CMSIS-NN stops at an assertion, unless there are two axes
        y = forms.add(op, [forms.reshaped(x, (rows, depth)), *weights], out)
    return forms.reshaped(y, (*batch, channels))


def _rescales_as_convolution(target: Target, per_channel: bool) -> bool:
    alike = (None, Formula.FLOAT32_PRODUCT_PER_TENSOR) if per_channel else (None,)
    return target._formula("dense", INT16) in alike


def rewrite_batch_matmul(forms: Forms, op: BatchMatmul, inputs: Sequence[int], out: QParams) -> int:
    def build(operands: list[int], out: QParams) -> int:
        if out.dtype == INT16 and op.accumulator_bits != 64:
            raise Inexpressible(
                "TFLite's int16 BATCH_MATMUL rounds a 64-bit accumulator, and this one has 32 bits. Make the "
                "first operand int16, or everything int8."
            )
        a, b = operands
        bound = forms.shape(a)[-1 - op.transpose_a] * forms.reach(a) * forms.reach(b)
        check_rescale(forms, op.accumulator_bits, bound, forms.scale(a) * forms.scale(b) / float(out.scale))
        return forms.broadcast(op, operands, out, inner=2)

    # There is no uint8 kernel, even in LiteRT.
    return forms.in_one_type([*map(forms.shifted, inputs)], out, build)


def write_dense(writer: Writer, op: Dense) -> None:
    takes_int4 = writer.runtime.per_channel_int4 or np.size(getattr(writer.declared(1).qparams, "scale", 1)) == 1
    inputs = [writer.operand(0), write_kernel(writer, (1, 0), takes_int4=takes_int4), write_bias(writer, op)]
    narrow, keeps = bias_type(writer, op), len(writer.x.shape) != 2
    builtin, version = (
        Builtin("FULLY_CONNECTED", "FullyConnected", int8=4, int16=7, int4=10),
        11 if narrow else 5 * keeps,
    )
    writer.write(builtin, inputs, version=version, keepNumDims=keeps, quantizedBiasType=narrow, **fused(op))


def write_batch_matmul(writer: Writer, op: BatchMatmul) -> None:
    writer.write(Builtin("BATCH_MATMUL", "BatchMatMul", int16=3), adjX=op.transpose_a, adjY=op.transpose_b)


FAMILY = Family(
    read={"BATCH_MATMUL": read_batch_matmul, "FULLY_CONNECTED": read_fully_connected},
    save={
        BatchMatmul: (rewrite_batch_matmul, write_batch_matmul),
        Dense: (functools.partial(rewrite_linear, _dense), write_dense),
    },
)
