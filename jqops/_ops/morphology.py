"""Grey-scale morphology."""

from __future__ import annotations

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from .._arithmetic.double import Double
from .._arithmetic.fixed_point import Multiplier, rescale
from .._arithmetic.staging import array_module, staged
from .._arrays.qarray import QArray, centered
from .._arrays.qparams import QParams
from .._arrays.window import Padding, Sizes, Window
from .._core.apply import apply, require_per_tensor
from .._core.operator import Codes, Context, Operand, Operator, Shape, as_operand
from .._targets import DEFAULT_TARGET, TargetLike
from .sampling import FINE_BOUND, as_floats, fraction_bits
from .shape import transpose


@dataclasses.dataclass(frozen=True)
class Dilation(Operator):
    window: Window
    name = "dilation2d"
    per_channel = True

    def check_shapes(self, x: Shape, kernel: Shape) -> None:
        if x[3] != kernel[2]:
            raise self.error(
                f"the input has {x[3]} channels and the kernel {kernel[2]}. Expected NHWC data and an HWC "
                "kernel, or NCHW and CHW with channels_first=True."
            )
        if not self.window.coverage(x[1:3]).all():
            raise self.error(
                f"with padding {self.window.padding}, a window spanning {self.window.span} can miss the "
                f"input of shape {x} altogether. Use less padding."
            )

    def check_codes(self, context: Context, x: QArray, kernel: QArray) -> None:
        require_per_tensor(self, "the input", x.qparams)
        require_per_tensor(self, "out", context.out)
        if kernel.qparams.axis not in (None, 2, -1):
            raise self.error(
                f"the kernel has parameters {kernel.qparams} along a spatial axis. Quantize it per tensor, "
                "or along its channels."
            )

    def meaning(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        x = as_floats(x)
        sums = self._sums(self.window.pad(x, -np.inf), kernel.astype(x.dtype))
        return functools.reduce(lambda a, b: jnp.where(jnp.isnan(b) | (b > a), b, a), sums)

    def integer(self, context: Context, x: QArray, kernel: QArray) -> Codes:
        # Both go to a fine common scale, where sums can be compared; only the winner is rescaled to `out`.
        bits, rounding = min(fraction_bits(x), fraction_bits(kernel)), context.target.rounding
        scales = [staged(operand.qparams.scale).reshape(1, 1, 1, -1) for operand in (x, kernel)]
        common = array_module(scales).maximum(*scales)
        data, weights = (
            rescale(
                steps << bits,
                Multiplier.of(Double.of(scale).over(common)),
                rounding,
                bound=FINE_BOUND,
                limit=FINE_BOUND,
            )
            for steps, scale in zip((centered(x), centered(kernel)[None]), scales)
        )
        sums = self._sums(self.window.pad(data, -4 * FINE_BOUND), weights[0])
        multiplier = Multiplier.of(Double.of(common).over(context.out.scale).scaled(-bits))
        largest = functools.reduce(jnp.maximum, sums)
        return context.saturate(rescale(largest, multiplier, rounding, bound=2 * FINE_BOUND, limit=context.limit))

    def _sums(self, padded: jax.Array, kernel: jax.Array) -> list[jax.Array]:
        return [tap + kernel[at].reshape(1, 1, 1, -1) for at, tap in self.window.taps(padded)]


def dilation2d(
    x: Operand,
    kernel: Operand,
    *,
    out: QParams | None = None,
    strides: Sizes = 1,
    padding: Padding = "SAME",
    dilation: Sizes = 1,
    channels_first: bool = False,
    target: TargetLike = DEFAULT_TARGET,
) -> Operand:
    """Grey-scale dilation: the largest x + kernel in each window, channel by channel.

    The kernel is not flipped, unlike SciPy's, and padding never wins; to have zeros take part, `pad` first.
    The first largest sum takes the gradient, for both operands. TFLite Micro has no such kernel; the result
    is within one code of the quantized float meaning.

    Args:
        x: NHWC data, per-tensor.
        kernel: (height, width, channels), per-tensor or per-channel along the channels.
        strides: as for `conv2d`; `padding` and `dilation` likewise.
        channels_first: take and give NCHW data, with a (channels, height, width) kernel.

    >>> import jqops as jq
    >>> x = jq.QArray([[[[1], [9], [2]]]], jq.QParams(1.0))
    >>> kernel = jq.QArray([[[0], [4]]], jq.QParams(0.5))
    >>> jq.dilation2d(x, kernel, out=jq.QParams(1.0)).codes.ravel()
    Array([11,  9,  2], dtype=int8)
    """
    x, kernel = as_operand("dilation2d", x), as_operand("dilation2d", kernel)
    if x.ndim != 4 or kernel.ndim != 3:
        raise ValueError(
            f"dilation2d: got an input of shape {x.shape} and a kernel of shape {kernel.shape}. Expected "
            "ranks 4 and 3: NHWC and HWC, or NCHW and CHW with channels_first=True."
        )
    if channels_first:
        x, kernel = transpose(x, (0, 2, 3, 1)), transpose(kernel, (1, 2, 0))
    window = Window.resolve("dilation2d", x.shape[1:3], kernel.shape[:2], strides, dilation, padding)
    y = apply(Dilation(window), x, kernel, out=out, target=target)
    return transpose(y, (0, 3, 1, 2)) if channels_first else y
