"""The range of an activation, and the quantization parameters that follow from it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import errors, nnx
from jax.typing import DTypeLike

from .._arithmetic.floats import unfused
from .._arithmetic.staging import Value, array_module, is_traced, staged
from .._arrays.qparams import QParams

RangeMode: TypeAlias = Literal["moving", "elastic", "learned", "fixed"]
MODES = get_args(RangeMode)
# An elastic bound that a batch reaches less than half of keeps this much of itself.
_ELASTIC_SHRINK = np.float32(0.8)
_LEAST_GAIN = np.float32(1 / 64)


class RangeStat(nnx.BatchStat):
    """A measured bound or count: state that training updates without a gradient."""


class Averaging(nnx.Module):
    """A module whose statistics follow the data in train mode."""

    def __init__(self) -> None:
        self.use_running_average = False  # set by `train()` and `eval()`

    def set_view(self, use_running_average: bool | None = None) -> None:
        """Follows `nnx.view`.

        Args:
            use_running_average: whether to hold the statistics still.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average


class Range(Averaging):
    """Tracks an activation's range in train mode, and holds it still in eval mode.

    Args:
        mode: "moving" averages each batch's minimum and maximum. "elastic" widens at once for a batch that does
            not fit, and narrows gradually while batches fill less than half of it. "fixed" keeps the first range it
            gets. "learned" starts likewise, and then stretches the scale by its gradient.
        initial: (low, high) to start from, instead of the first batch.
        dtype: the type of the codes. int16 is symmetric, as devices want.
        bits: a narrower range of codes.
        momentum: the weight of the past in the moving average. Early batches count equally, so the
            average has no memory of where it started. A batch with NaN or infinity is skipped.
    """

    def __init__(
        self,
        mode: RangeMode = "moving",
        *,
        initial: tuple[Any, Any] | None = None,
        dtype: DTypeLike = jnp.int8,
        bits: int | None = None,
        momentum: float = 0.95,
    ) -> None:
        super().__init__()
        if mode not in MODES:
            raise ValueError(f"Range: unknown mode {mode!r}. Choose one of {MODES}.")
        if not 0 <= momentum <= 1:
            raise ValueError(f"Range: got momentum={momentum!r}. Expected a number from 0 to 1.")
        low, high = (0.0, 0.0) if initial is None else initial
        QParams.from_range(low, high, dtype=dtype, bits=bits)  # fails now, not at the first step
        self.mode, self.dtype, self.bits, self.momentum = mode, np.dtype(dtype), bits, momentum
        self.frozen_range = False
        self.low, self.high = RangeStat(jnp.array(low, jnp.float32)), RangeStat(jnp.array(high, jnp.float32))
        self.batches = RangeStat(jnp.array(initial is not None, jnp.float32))
        # Relative to the measured scale, so that one learning rate suits all layers and decay is harmless.
        self.stretch = nnx.Param(jnp.zeros((), jnp.float32)) if mode == "learned" else nnx.data(None)
        self.measures = mode in ("moving", "elastic") or initial is None

    @property
    def observing(self) -> bool:
        """Whether `observe` has any use for values now."""
        return self.measures and not (self.use_running_average or self.frozen_range)

    def observe(self, values: jax.Array) -> QParams:
        """Takes in a batch of real values if `observing`, and gives the parameters to quantize it with."""
        if self.observing and values.size:
            values = jax.lax.stop_gradient(jnp.asarray(values, jnp.float32))
            batches = self.batches[...]
            weight = averaging_weight(batches, self.momentum) if self.mode == "moving" else batches == 0
            bounds = values.min(), values.max()
            if self.mode == "elastic":
                weight, bounds = jnp.ones(()), _elastic(self.low[...], self.high[...], *bounds)
            update_average((self.low, self.high), bounds, self.batches, jnp.asarray(weight, jnp.float32))
        return self.qparams

    @property
    def qparams(self) -> QParams:
        """The parameters of the current range."""
        low, high, batches = (staged(stat.get_value()) for stat in (self.low, self.high, self.batches))
        if not (self.observing or is_traced(batches) or batches > 0):
            raise ValueError(
                "Range: no data has been seen yet. Call the model on a batch in train mode before eval mode or "
                "capture, or give the range with initial=(low, high)."
            )
        qparams = QParams.from_range(low, high, dtype=self.dtype, symmetric=self.dtype == np.int16, bits=self.bits)
        if self.stretch is None:
            return qparams
        stretch = staged(self.stretch.get_value())
        gain = unfused(array_module(stretch).maximum(stretch + np.float32(1), _LEAST_GAIN))
        return qparams.replace(scale=unfused(qparams.scale * gain))


def _elastic(low: jax.Array, high: jax.Array, least: jax.Array, most: jax.Array) -> tuple[jax.Array, jax.Array]:
    def extent(old: jax.Array, wanted: jax.Array) -> jax.Array:
        return jnp.maximum(wanted, jnp.minimum(jnp.maximum(2 * wanted, _ELASTIC_SHRINK * old), old))

    blank = (least == 0) & (most == 0)  # says nothing of the size of other batches
    return jnp.where(blank, low, -extent(-low, -least)), jnp.where(blank, high, extent(high, most))


def averaging_weight(batches: Value, momentum: float) -> jax.Array:
    return jnp.maximum(1 / (batches + 1), 1 - momentum)


@contextlib.contextmanager
def changing_state() -> Iterator[None]:
    """Explains Flax's error for a change of state inside a trace that does not carry it."""
    try:
        yield
    except errors.TraceContextError as error:
        raise ValueError(
            "the model is in train mode, where its state follows the data, and neither `capture` nor JAX's own "
            "transformations can keep that state. Call model.eval() first; or, to train, use nnx.jit and nnx.grad."
        ) from error


@changing_state()
def update_average(
    averages: tuple[nnx.Variable, ...],
    values: tuple[jax.Array, ...],
    batches: nnx.Variable,
    weight: jax.Array,
) -> None:
    """Moves each average toward its value, unless any value is NaN or infinite."""
    finite = jnp.stack([jnp.isfinite(value).all() for value in values]).all()
    for average, value in zip(averages, values):
        old = average[...]
        average[...] = jnp.where(finite, jnp.where(weight == 1, value, old + unfused(weight * (value - old))), old)
    batches[...] = batches[...] + finite.astype(jnp.float32)
