"""Pooling boxes of any size and position to a fixed size."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arithmetic.floats import INT32_MIN, divide, to_int32, unfused
from .._arithmetic.staging import Value, is_traced
from .._arithmetic.wide import Wide
from .._arrays.qarray import QArray
from .._arrays.qparams import QParams
from .._arrays.window import Pair, Sizes, pair
from .._core.apply import apply
from .._core.operator import Codes, Context, Operand, Operator, Shape, as_operand
from .._targets import DEFAULT_TARGET, TargetLike
from .resize import check_image
from .sampling import OUTSIDE, UNIT_WEIGHT, as_floats, check_choice, fine_to_codes, interpolate, whole_index
from .shape import transpose


class _Samples(NamedTuple):
    """Where each bin samples one axis. The arrays broadcast against the result, (boxes, height, width, 1).

    Of samples outside the image, which are all zero, only the nearest are visited; so a huge box costs no
    more than the image does.
    """

    size: int
    start: jax.Array  # of the bin
    step: jax.Array
    total: jax.Array  # samples in the bin, at least 1
    first: Value  # the first sample to visit
    visits: jax.Array
    # The most visits of any bin, and a static bound on that.
    longest: Value
    bound: int

    def position(self, visit: Value) -> jax.Array:
        """Clamped to the pixels, or OUTSIDE for a sample that counts as zero."""
        position = self.start + unfused((self.first + (jnp.asarray(visit, jnp.float32) + 0.5)) * self.step)
        counts = (position >= -1) & (position <= self.size) & (visit < self.visits)
        return jnp.where(counts, jnp.clip(position, 0, self.size - 1), OUTSIDE)

    def fold(self, combine: Callable[[Any, jax.Array], Any], initial: Any) -> Any:
        """Combines the positions of all visits. A bin that has run out repeats its last."""
        last = jnp.maximum(self.visits - 1, 0)
        return self.loop(lambda visit, held: combine(held, self.position(jnp.minimum(visit, last))), initial)

    def loop(self, body: Callable[[jax.Array, Any], Any], initial: Any) -> Any:
        return lax.fori_loop(0, self.longest, lambda visit, held: body(jnp.int32(visit), held), initial)

    def mean(self, read: Callable[[jax.Array], jax.Array], zeros: jax.Array) -> jax.Array:
        """The mean over each bin of the floats or fine values that `read` gives for a position."""
        if zeros.dtype != np.int32:
            total = self.loop(lambda visit, total: total + read(self.position(visit)), zeros)
            return total / self.total.astype(zeros.dtype)
        count = jnp.maximum(to_int32(self.total), 1)
        weight = (UNIT_WEIGHT + (count >> 1)) // count

        def add(visit: jax.Array, total: Wide) -> Wide:
            return total.plus(Wide.product(*jnp.broadcast_arrays(read(self.position(visit)) << 2, weight)))

        # Starting from one half rounds the upper word.
        return self.loop(add, Wide(zeros, zeros + np.int32(INT32_MIN))).high

    def weights(self, dtype: np.dtype) -> jax.Array:
        """Each pixel's share in each bin's mean: (boxes, bins, size)."""
        positions = self.position(np.arange(self.bound, dtype=np.int32).reshape(1, 1, 1, -1))
        boxes, bins = self.start.shape[0], math.prod(self.start.shape[1:])
        distances = (
            positions.reshape(boxes, bins, self.bound, 1) - np.arange(self.size, dtype=np.float32)[None, None, None]
        )
        shares = jnp.maximum(1 - jnp.abs(distances), 0).astype(dtype)
        return shares.sum(2) / self.total.reshape(boxes, 1, 1).astype(dtype)


@dataclasses.dataclass(frozen=True)
class RoiAlign(Operator):
    output_size: Pair
    spatial_scale: float = 1.0
    # 0 for adaptive.
    sampling_ratio: int = 0
    mode: str = "average"
    aligned: bool = False
    name = "roi_align"
    plain_operands = (1,)
    keeps_qparams = True

    def __post_init__(self) -> None:
        check_choice(self, "mode", self.mode, ("average", "max"))

    def check_shapes(self, x: Shape, boxes: Shape) -> None:
        check_image(self, x, needs_pixels=True)
        if len(boxes) != 2 or boxes[1] != 5:
            raise self.error(f"got boxes of shape {boxes}. Expected rows of [image, x1, y1, x2, y2]: (K, 5).")
        if boxes[0] and not x[0]:
            raise self.error(f"got {boxes[0]} boxes but no image, in shape {x}. Pass at least one.")

    def mixes_examples(self, x: Shape | None, boxes: Shape | None) -> bool:
        return True

    def meaning(self, x: jax.Array, boxes: jax.Array) -> jax.Array:
        x, (images, rows, columns) = as_floats(x), self._geometry(x.shape, boxes)
        # A loop of traced length has no reverse mode, so two of the cases keep the data's gradient out of it.
        if self.mode == "max":
            return interpolate(x, images, *self._largest(lax.stop_gradient(x), images, rows, columns)[1:])
        if self.sampling_ratio:
            return self._average(x, images, rows, columns)
        chosen = (images[..., 0] == np.arange(x.shape[0], dtype=np.int32)[None, None]).astype(x.dtype)
        down = chosen[..., None] * rows.weights(x.dtype)[:, :, None]
        strips = jnp.einsum("kinh,nhwc->kiwc", down, x, precision="highest")
        return jnp.einsum("kjw,kiwc->kijc", columns.weights(x.dtype), strips, precision="highest")

    def integer(self, context: Context, x: QArray, boxes: jax.Array) -> Codes:
        geometry = self._geometry(x.shape, boxes)
        fine = self._largest(x, *geometry)[0] if self.mode == "max" else self._average(x, *geometry)
        return fine_to_codes(context, x, fine)

    def _zeros(self, x: Operand, images: jax.Array) -> jax.Array:
        dtype = jnp.int32 if isinstance(x, QArray) else x.dtype
        return jnp.zeros((len(images), *self.output_size, x.shape[3]), dtype)

    def _average(self, x: Operand, images: jax.Array, rows: _Samples, columns: _Samples) -> jax.Array:
        zeros = self._zeros(x, images)
        return rows.mean(lambda row: columns.mean(lambda at: interpolate(x, images, row, at), zeros), zeros)

    def _largest(self, x: Operand, images: jax.Array, rows: _Samples, columns: _Samples) -> list[jax.Array]:
        """The first largest sample of each bin and channel, its row and its column."""

        def keep_larger(held: list[jax.Array], row: jax.Array, column: jax.Array) -> list[jax.Array]:
            value = interpolate(x, images, row, column)
            wins = (value > held[0]) | jnp.isnan(value)
            return [jnp.where(wins, new, old) for new, old in zip((value, row, column), held)]

        zeros = self._zeros(x, images)
        lowest = jnp.full_like(zeros, INT32_MIN if isinstance(x, QArray) else -np.inf)
        nowhere = jnp.full(zeros.shape, OUTSIDE, jnp.float32)
        return rows.fold(
            lambda held, row: columns.fold(lambda held, column: keep_larger(held, row, column), held),
            [lowest, nowhere, nowhere],
        )

    def _geometry(self, shape: Shape, boxes: jax.Array) -> tuple[jax.Array, _Samples, _Samples]:
        boxes = lax.stop_gradient(jnp.asarray(boxes, jnp.float32)).T.reshape(5, len(boxes), 1, 1, 1)
        left, top, right, bottom = unfused(
            unfused(unfused(boxes[1:]) * self.spatial_scale) - (0.5 if self.aligned else 0.0)
        )
        return (
            whole_index(boxes[0]),
            self._samples(top, bottom, 1, shape),
            self._samples(left, right, 2, shape),
        )

    def _samples(self, low: jax.Array, high: jax.Array, axis: int, shape: Shape) -> _Samples:
        size, bins, ratio = shape[axis], self.output_size[axis - 1], self.sampling_ratio
        extent = high - low if self.aligned else jnp.maximum(high - low, 1)
        width = jnp.asarray(divide(extent, bins))
        numbers = np.arange(bins, dtype=np.float32).reshape([-1 if at == axis else 1 for at in range(4)])
        start = unfused(low + unfused(numbers * width))
        wanted = jnp.full_like(width, ratio) if ratio else jnp.ceil(width)
        total = jnp.where(wanted >= 1, wanted, 1)
        step = jnp.asarray(divide(width, total))
        if ratio:
            return _Samples(size, start, step, total, 0.0, to_int32(total), ratio, ratio)
        # Several adaptive samples are over half a pixel apart, which bounds how many meet the image.
        bound = 2 * size + 8
        first = jnp.clip(jnp.floor(divide(-1 - start, step)) - 2, 0, total - 1)
        last = jnp.clip(jnp.ceil(divide(size - start, step)) + 1, 0, total - 1)
        visits = jnp.where(wanted >= 1, jnp.clip(to_int32(last - first + 1), 0, bound), 0)
        return _Samples(size, start, step, total, first, visits, jnp.max(visits, initial=1), bound)


def roi_align(
    x: Operand,
    boxes: Any,
    output_size: Sizes,
    *,
    out: QParams | None = None,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    mode: str = "average",
    aligned: bool = False,
    channels_first: bool = False,
    target: TargetLike = DEFAULT_TARGET,
) -> Operand:
    """Pools each box to `output_size` bins of bilinear samples, giving (K, height, width, channels).

    The conventions are those of TVM's roi_align. A bin takes g samples along each axis, at (j + ½) / g of its
    extent. Samples outside [−1, size] are zero, and the others are clamped to the image. The arithmetic is
    that of `grid_sample`, within one code of the quantized float meaning. Only the data gets a gradient.

    Args:
        x: NHWC data, per-tensor.
        boxes: plain rows of [image, x1, y1, x2, y2], which may be traced. An image index out of range is an
            error if it is concrete, and gives zeros if it is traced, so −1 can mark an unused row.
        output_size: (height, width), or one size for both.
        out: by default, the input's parameters.
        spatial_scale: multiplies the corners, to bring them to pixels of `x`.
        sampling_ratio: g. If it is 0 or negative, each box takes g = ⌈bin extent⌉.
        mode: the "average" or the "max" of the samples. (ONNX's max is of weighted corners instead.)
        aligned: the half-pixel variant, which subtracts ½ from the corners. Without it, an extent below one
            pixel, or negative, counts as one; with it, extents stay as they are.
        channels_first: take NCHW data, and give (K, channels, height, width).

    >>> import jqops as jq
    >>> x = jq.QArray([[[[0], [8], [16]]]], jq.QParams(1.0))
    >>> jq.roi_align(x, [[0, 0, 0, 2, 0]], (1, 2)).codes.ravel()
    Array([ 4, 12], dtype=int8)
    """
    if not isinstance(spatial_scale, numbers.Real) or not 0 < spatial_scale < math.inf:
        raise ValueError(f"roi_align: got spatial_scale={spatial_scale!r}. Expected a positive, finite Python number.")
    if not isinstance(sampling_ratio, numbers.Integral):
        raise TypeError(f"roi_align: got sampling_ratio={sampling_ratio!r}. Expected an integer; 0 adapts to each box.")
    size = pair("roi_align", "output_size", output_size)
    op = RoiAlign(size, float(spatial_scale), max(int(sampling_ratio), 0), mode, bool(aligned))
    x, boxes = as_operand(op.name, x), as_operand(op.name, boxes)
    if channels_first:
        check_image(op, x.shape, "NCHW")
        x = transpose(x, (0, 2, 3, 1))
    op.check_shapes(x.shape, boxes.shape)
    if not isinstance(boxes, QArray) and not is_traced(boxes):
        _check_boxes(np.asarray(boxes, np.float64), x.shape[0])
    y = apply(op, x, boxes, out=out, target=target)
    return transpose(y, (0, 3, 1, 2)) if channels_first else y


def _check_boxes(boxes: np.ndarray, images: int) -> None:
    good = np.isfinite(boxes).all(1) & np.isin(boxes[:, 0], np.arange(images))
    if not good.all():
        raise ValueError(
            f"roi_align: box {np.argmin(good)} is {boxes[np.argmin(good)].tolist()}. Expected "
            f"[image, x1, y1, x2, y2], with a whole image index in [0, {images}) and finite corners."
        )
