"""Reading NHWC data between its pixels, and the operator that does so along a grid.

Positions are float32, by the same steps in the float meaning and the integer forward, so that both pick the
same pixels. The data is blended in integers, as *fine* values: code − zero_point with added fraction bits.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arithmetic.double import Double
from .._arithmetic.fixed_point import Multiplier, rescale
from .._arithmetic.floats import to_int32, unfused
from .._arithmetic.wide import multiply_high
from .._arrays.qarray import QArray, assemble, centered
from .._arrays.qparams import QParams
from .._core.apply import apply
from .._core.operator import Codes, Context, Operand, Operator, Shape, as_operand
from .._targets import DEFAULT_TARGET, TargetLike
from .quantization import dequantize
from .resize import check_image
from .shape import transpose

FINE_BOUND = 2**27
# The weight that stands for 1. The upper word of its product with 4x is x.
UNIT_WEIGHT = 2**30
# A position whose neighbours are both outside the image.
OUTSIDE = -2


def fraction_bits(x: QArray) -> int:
    """As many as keep fine values within FINE_BOUND."""
    return 27 - 8 * x.dtype.itemsize


def as_floats(x: jax.Array) -> jax.Array:
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32)


def fine_to_codes(context: Context, x: QArray, fine: jax.Array) -> Codes:
    ratio = Double.of(x.qparams.scale).over(context.out.scale).scaled(-fraction_bits(x))
    rounding = context.target.rounding
    return context.saturate(rescale(fine, Multiplier.of(ratio), rounding, bound=2 * FINE_BOUND, limit=context.limit))


def pixels(x: Operand, images: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Floats, or the fine values of a QArray, at whole positions; zero outside the data.

    The indices have rank 4 and broadcast. Their last axis is 1, or else gives each channel its own.
    """
    data, inside, indices = jnp.asarray(x.codes if isinstance(x, QArray) else x), True, []
    for index, size in zip((images, rows, columns), x.shape):
        inside = inside & (index >= 0) & (index < size)
        indices.append(jnp.clip(index, 0, max(size - 1, 0)))
    if all(index.shape[3] == 1 for index in indices):
        values = data[tuple(index[..., 0] for index in indices)]
    else:
        values = data[(*indices, np.arange(x.shape[3], dtype=np.int32).reshape(1, 1, 1, -1))]
    if isinstance(x, QArray):
        values = centered(assemble(values, x.qparams)) << fraction_bits(x)
    return jnp.where(inside, values, 0)


def whole_index(whole: jax.Array) -> jax.Array:
    return to_int32(jnp.where(jnp.isnan(whole), OUTSIDE, whole).astype(jnp.float32))


def interpolate(x: Operand, images: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """Like `pixels`, bilinearly at float positions."""

    def blend(first: jax.Array, second: jax.Array, position: jax.Array) -> jax.Array:
        share = position - jnp.floor(position)
        if isinstance(x, QArray):
            return first + multiply_high((second - first) << 2, to_int32(jnp.floor(share * UNIT_WEIGHT)))
        return first + (second - first) * share.astype(first.dtype)

    top, left = whole_index(jnp.floor(rows)), whole_index(jnp.floor(columns))
    upper, lower = (
        blend(pixels(x, images, row, left), pixels(x, images, row, left + 1), columns) for row in (top, top + 1)
    )
    return blend(upper, lower, rows)


def check_choice(op: Operator, option: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise op.error(f"got {option}={value!r}. Choose one of {', '.join(map(repr, choices))}.")


@dataclasses.dataclass(frozen=True)
class GridSample(Operator):
    method: str = "bilinear"
    padding: str = "zeros"
    align_corners: bool = True
    name = "grid_sample"
    plain_operands = (1,)
    keeps_qparams = True

    def __post_init__(self) -> None:
        check_choice(self, "method", self.method, ("bilinear", "nearest"))
        check_choice(self, "padding", self.padding, ("zeros", "border", "reflection"))

    def check_shapes(self, x: Shape, grid: Shape) -> None:
        check_image(self, x, needs_pixels=True)
        if len(grid) != 4 or grid[3] != 2 or grid[0] != x[0]:
            raise self.error(
                f"got a grid of shape {grid} for NHWC data of shape {x}. Expected ({x[0]}, height, width, 2)."
            )

    def meaning(self, x: jax.Array, grid: jax.Array) -> jax.Array:
        grid = jnp.asarray(grid)
        return self._sample(as_floats(x), grid if grid.dtype == np.float64 else grid.astype(jnp.float32))

    def integer(self, context: Context, x: QArray, grid: jax.Array) -> Codes:
        return fine_to_codes(context, x, self._sample(x, jnp.asarray(grid, jnp.float32)))

    def _sample(self, x: Operand, grid: jax.Array) -> jax.Array:
        images = jnp.arange(x.shape[0], dtype=jnp.int32).reshape(-1, 1, 1, 1)
        rows, columns = self._positions(grid[..., 1:], x.shape[1]), self._positions(grid[..., :1], x.shape[2])
        if self.method == "bilinear":
            return interpolate(x, images, rows, columns)
        return pixels(x, images, whole_index(jnp.round(rows)), whole_index(jnp.round(columns)))

    def _positions(self, coordinates: jax.Array, size: int) -> jax.Array:
        """In pixels, after padding."""
        rounded = unfused if coordinates.dtype == np.float32 else jnp.asarray
        # `origin` is the position of coordinate −1, and `span` the distance from there to +1.
        origin, span = (0.0, size - 1) if self.align_corners else (-0.5, size)
        distance = rounded(rounded(rounded(coordinates) + 1) * (span / 2))
        if self.padding == "reflection" and span:
            distance = lax.rem(jnp.abs(distance), jnp.full_like(distance, 2 * span))
            distance = rounded(jnp.where(distance > span, 2 * span - distance, distance))
        positions = distance + origin
        low, high = (OUTSIDE, size + 1) if self.padding == "zeros" else (0, size - 1)
        return jnp.where(positions <= low, low, jnp.where(positions >= high, high, positions))


def grid_sample(
    x: Operand,
    grid: Operand,
    *,
    out: QParams | None = None,
    method: str = "bilinear",
    padding: str = "zeros",
    align_corners: bool = True,
    channels_first: bool = False,
    target: TargetLike = DEFAULT_TARGET,
) -> Operand:
    """Samples each image at the positions in its grid, as ONNX's GridSample and TVM's grid_sample.

    Positions are found in float32. Codes are blended in integers with 30-bit weights, and the result is
    within one code of the quantized float meaning; TFLite Micro has no such kernel. A NaN coordinate gives the
    zero point. The data and the grid get gradients; the grid's is zero for "nearest" and where it is clamped.

    Args:
        x: NHWC data, per-tensor.
        grid: (N, height, width, 2), floats or a QArray. The last axis is (x, y), and −1 to 1 spans the image.
        out: by default, the input's parameters.
        method: "bilinear", or "nearest" with ties to the even pixel.
        padding: outside the image, "zeros" reads real zeros, "border" clamps the position and "reflection"
            mirrors it.
        align_corners: ±1 are the centres of the outer pixels; otherwise their outer edges, which is ONNX's
            default.
        channels_first: take and give NCHW data, with a grid of shape (N, 2, height, width), as TVM does.

    >>> import jqops as jq
    >>> x = jq.QArray([[[[0], [8]]]], jq.QParams(1.0))
    >>> jq.grid_sample(x, [[[[-0.5, 0.0], [2.0, 0.0]]]]).codes.ravel()
    Array([2, 4], dtype=int8)
    """
    op = GridSample(method, padding, bool(align_corners))
    x, grid = as_operand(op.name, x), as_operand(op.name, grid)
    if channels_first:
        check_image(op, x.shape, "NCHW")
        if grid.ndim != 4 or grid.shape[:2] != (x.shape[0], 2):
            raise op.error(
                f"got a grid of shape {grid.shape} for NCHW data of shape {x.shape}. Expected "
                f"({x.shape[0]}, 2, height, width); transpose a grid whose coordinates come last."
            )
        x, grid = transpose(x, (0, 2, 3, 1)), transpose(grid, (0, 2, 3, 1))
    y = apply(op, x, dequantize(grid) if isinstance(grid, QArray) else grid, out=out, target=target)
    return transpose(y, (0, 3, 1, 2)) if channels_first else y
