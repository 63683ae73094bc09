"""Builtins that change the height and width of an image."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._arrays.window import pair
from ..._ops.resize import DepthToSpace, Resize, ResizeBilinear, ResizeNearest
from ..._ops.shape import Transpose
from ..._passes.exact import INT8, INT16, UINT8, Inexpressible
from .._forms import Forms
from .._reader import Reader
from .._writer import Builtin, Writer
from ..unpack import check_size
from .family import Family
from .joining import padded, read_widths
from .shapes import with_shape
from .slicing import sliced


def read_resize(reader: Reader, kind: type[Resize]) -> int:
    x = reader.reinterpreted(reader.quantized(0, rank=4), reader.out())
    size = pair("resize", "size", reader.result.shape[1:3] if reader.known(1) is None else reader.integers(1))
    batch, height, width, channels = reader.shape(x)
    check_size("its result", (batch, max(size[0], height), max(size[1], width), channels))
    for length in size:  # each has a table of positions
        check_size("its result", (length, 256))
    op = kind(size, bool(reader.option("alignCorners")), bool(reader.option("halfPixelCenters")))
    return reader.add(op, [x])


def read_depth_to_space(reader: Reader) -> int:
    return reader.add(DepthToSpace(reader.option("blockSize")), [reader.copied(0)])


def read_space_to_depth(reader: Reader) -> int:
    x, (block, _) = reader.copied(0, rank=4), pair("SPACE_TO_DEPTH", "block_size", reader.option("blockSize"))
    batch, height, width, channels = reader.shape(x)
    rows = with_shape(reader, x, (batch * (height // block), block, width // block, block * channels))
    rows = reader.add(Transpose((0, 2, 1, 3)), [rows])
    return with_shape(reader, rows, (batch, height // block, width // block, block * block * channels))


def _blocks(reader: Reader) -> tuple[int, list[int], list[tuple[int, int]]]:
    block = reader.integers(1)
    if len(block) not in (1, 2) or min(block) < 1:
        raise ValueError(f"it has block shape {block[:16]}. Expected one or two positive sizes.")
    return reader.copied(0, rank=len(block) + 2), block, read_widths(reader, 2, len(block))


def read_space_to_batch(reader: Reader) -> int:
    x, block, widths = _blocks(reader)
    x = padded(reader, x, [(0, 0), *widths, (0, 0)])
    batch, *extent, channels = reader.shape(x)
    extent = [length // size for length, size in zip(extent, block)]
    x = with_shape(reader, x, (batch, *itertools.chain(*zip(extent, block)), channels))
    last = 2 * len(block) + 1
    x = reader.add(Transpose((*range(2, last, 2), 0, *range(1, last, 2), last)), [x])
    return reader.reshaped(x, (batch * math.prod(block), *extent, channels))


def read_batch_to_space(reader: Reader) -> int:
    x, block, crops = _blocks(reader)
    batch, *extent, channels = reader.shape(x)
    batch, count = batch // math.prod(block), len(block)
    x = with_shape(reader, x, (*block, batch, *extent, channels))
    pairs = itertools.chain(*((count + 1 + at, at) for at in range(count)))
    x = reader.add(Transpose((count, *pairs, 2 * count + 1)), [x])
    x = reader.reshaped(x, (batch, *(length * size for length, size in zip(extent, block)), channels))
    return sliced(reader, x, [slice(None), *(slice(before, -after or None) for before, after in crops)])


def rewrite_resize_nearest(forms: Forms, op: ResizeNearest, inputs: Sequence[int], out: Any) -> int:
    x = forms.signed(inputs[0])
    forms.require(x, INT8, UINT8, INT16)
    return forms.add(op, [x])


def rewrite_resize_bilinear(forms: Forms, op: ResizeBilinear, inputs: Sequence[int], out: Any) -> int:
    (x,) = inputs
    # Ties round away from code 0, so uint8 cannot be shifted.
    forms.require(x, *map(np.dtype, forms.runtime.bilinear_types))
    if forms.dtype(x) != UINT8 and op.drifts_outside(forms.shape(x)):
        raise Inexpressible(
            f"from shape {forms.shape(x)} to size {op.size}, TFLite's rounded step would read past the image. "
            "Resize in two steps, or by a power of two."
        )
    return forms.add(op, [x])


def rewrite_depth_to_space(forms: Forms, op: DepthToSpace, inputs: Sequence[int], out: Any) -> int:
    x, block = forms.signed(inputs[0]), op.block_size
    if forms.dtype(x).itemsize == 1:
        return forms.add(op, [x])
    batch, height, width, channels = forms.shape(x)
    rows = forms.reshaped(x, (batch * height, width, block, channels // block))
    rows = forms.transposed(rows, (0, 2, 1, 3))
    return forms.reshaped(rows, (batch, height * block, width * block, channels // block**2))


def write_resize(writer: Writer, op: Resize) -> None:
    corners, centers = op.align_corners, op.half_pixel_centers
    if isinstance(op, ResizeBilinear):
        builtin, version = Builtin("RESIZE_BILINEAR", "ResizeBilinear", int16=4), 3 * centers
    else:
        builtin, version = (
            Builtin("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor", int16=4),
            3 * (centers or corners),
        )
    inputs = [writer.operand(0), writer.constant("size", op.size)]
    writer.write(builtin, inputs, version=version, alignCorners=corners, halfPixelCenters=centers)


def write_depth_to_space(writer: Writer, op: DepthToSpace) -> None:
    writer.write(Builtin("DEPTH_TO_SPACE", "DepthToSpace"), blockSize=op.block_size)


FAMILY = Family(
    read={
        "BATCH_TO_SPACE_ND": read_batch_to_space,
        "DEPTH_TO_SPACE": read_depth_to_space,
        "RESIZE_BILINEAR": functools.partial(read_resize, kind=ResizeBilinear),
        "RESIZE_NEAREST_NEIGHBOR": functools.partial(read_resize, kind=ResizeNearest),
        "SPACE_TO_BATCH_ND": read_space_to_batch,
        "SPACE_TO_DEPTH": read_space_to_depth,
    },
    save={
        DepthToSpace: (rewrite_depth_to_space, write_depth_to_space),
        ResizeBilinear: (rewrite_resize_bilinear, write_resize),
        ResizeNearest: (rewrite_resize_nearest, write_resize),
    },
)
