"""Measures every range on the float model, in one pass and in fixed memory."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from tqdm.auto import tqdm

from ..._sharding import automatically_sharded
from ..._targets import Target
from .execution import Run
from .masks import EXCLUDED
from .program import Converter, Program
from .steps import Step

METHODS = ("minmax", "percentile", "mse")
# A bin for each value of a float32's top 16 bits. They are 1/128 wide relative to their values, so they need
# no range beforehand, and the order of the batches cannot matter.
_BINS = 1 << 16
_MSE_FRACTIONS = 2.0 ** (-np.arange(160) / 16)
_LOOKS_LIKE_A_MASK = -1e8


def calibrate(
    converter: Converter,
    weights: Sequence[jax.Array],
    batches: Iterable[Any],
    *,
    target: Target,
    method: str,
    percentile: float,
    progress: bool | None,
) -> tuple[Program, dict[str, tuple[float, float]]]:
    """The program of the first batch, and the bounds of each of its ranges."""
    first, bounds, counts = None, {}, {}  # type: ignore[var-annotated]
    disable = None if progress is None else not progress
    for index, batch in enumerate(tqdm(batches, "Calibrating", unit="batch", disable=disable)):
        program, inputs = converter.prepare(batch if isinstance(batch, tuple | list) else (batch,))
        check_same_ranges(program, (first := first or program).ranges, inputs)
        if any(x.size == 0 for x in inputs):
            continue
        extremes, histograms, exact = jax.device_get(_measure(program, target, method != "minmax", weights, inputs))
        for step, is_exact in zip(program.integer_steps, exact):
            if not is_exact:
                raise _inexact(step, index)
        for name, step in reversed(program.ranges.items()):
            low, high = _checked(step, extremes[name], index, name in program.maskable_ranges)
            bounds[name] = min(low, bounds.get(name, (low,))[0]), max(high, bounds.get(name, (high,))[-1])
        for name, histogram in histograms.items():
            counts[name] = counts.get(name, 0) + histogram.astype(np.int64)
    if first is None or (first.ranges and not bounds):
        raise ValueError("quantize_model: calibration_batches held no examples. A generator can be read only once.")
    for name, histogram in counts.items():
        values, weight = _occupied(histogram, *bounds[name])
        if method == "percentile":
            bounds[name] = _percentiles(values, weight, percentile)
        else:
            bounds[name] = _least_squared_error(values, weight, first.ranges[name].dtype)
    return first, bounds


def check_same_ranges(program: Program, known: Iterable[str], inputs: Sequence[Any]) -> None:
    if different := sorted(set(known) ^ set(program.ranges)):
        raise ValueError(
            f"quantize_model: on inputs of shapes {[x.shape for x in inputs]} the model has other operators than on "
            f"the first calibration batch: see {different[:4]}. Use shapes and types that take the same path."
        )


def extremes_of(program: Program, run: Run) -> dict[str, jax.Array]:
    """(low, high) of all that each watched range has seen."""
    found = {}
    for name, arrays in run.seen.items():
        low = functools.reduce(jnp.minimum, (x.min(initial=np.inf) for x in arrays))
        high = functools.reduce(jnp.maximum, (x.max(initial=-np.inf) for x in arrays))
        bounds, is_input = jnp.stack([low, high]), program.ranges[name].op == "quantize"
        # XLA's minimum may skip a NaN.
        has_nan = functools.reduce(jnp.logical_or, (jnp.isnan(x).any() for x in arrays))
        found[name] = jnp.where(has_nan, np.float32("nan"), bounds if is_input else _coarse(bounds))
    return found


def _coarse(x: jax.Array) -> jax.Array:
    """Rounded away from zero to 11 bits. The last bits of a float sum depend on how the batch is sharded."""
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    return lax.bitcast_convert_type((bits + np.uint32(0x1FFF)) & np.uint32(0xFFFFE000), jnp.float32)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _measure(program: Program, target: Target, with_histograms: bool, weights: Any, inputs: Any) -> Any:
    def statistics(inputs: Any, weights: Any) -> Any:
        return [], _statistics(program, target, with_histograms, weights, inputs)

    return automatically_sharded(statistics, inputs, weights)[1]


def _statistics(program: Program, target: Target, with_histograms: bool, weights: Any, inputs: Any) -> Any:
    run = Run(weights, inputs, target, watched=frozenset(program.ranges))
    with jax.default_matmul_precision("highest"):
        run.execute(program.steps)
    clipped = [name for name in run.seen if with_histograms and program.ranges[name].op != "mask"]
    exact = []
    for step in program.integer_steps:
        (low, high), x = _whole_range(step), run.values[step]
        exact.append(jnp.all((x == jnp.round(x)) & (x >= low) & (x <= high)))
    return extremes_of(program, run), {name: sum(map(_histogram, run.seen[name])) for name in clipped}, exact


def _histogram(x: jax.Array) -> jax.Array:
    bins = (lax.bitcast_convert_type(x, jnp.uint32) >> 16).astype(jnp.int32)
    return jnp.zeros(_BINS, jnp.int32).at[bins].add(1)


def _whole_range(step: Step) -> tuple[int, int]:
    grid = step.grid(step.dtype)  # type: ignore[misc]
    return (0, 1) if step.options["is_mask"] else (grid.qmin - int(grid.zero_point), grid.qmax - int(grid.zero_point))


def _inexact(step: Step, batch: int) -> ValueError:
    name, (low, high) = step.inputs[0].name, _whole_range(step)
    remedy = "Pass it as floats."
    if step.options["is_mask"]:
        remedy = "The model uses it as a mask; compute the mask outside, and pass it as an input of its own."
    return ValueError(
        f"quantize_model: {name!r} of calibration batch {batch} is not all whole numbers from {low} to {high}. {remedy}"
    )


def _checked(step: Step, bounds: np.ndarray, batch: int, is_maskable: bool) -> tuple[float, float]:
    low, high = bounds
    if not np.isfinite([low, high]).all():
        raise step.origin.error(
            f"{step.name!r} reaches [{low}, {high}] on calibration batch {batch}. Look for NaN or infinity in the "
            "batch and the weights. If the model stores an additive mask, store booleans and apply them with `where`."
        )
    if low < (EXCLUDED / 2 if is_maskable else _LOOKS_LIKE_A_MASK) and high < min(-low / 10, -EXCLUDED):
        raise step.origin.error(
            f"{step.name!r} spans [{low:g}, {high:g}], which looks like an additive mask. Before a softmax, pass the "
            "mask as zeros and ones and apply it directly. Before a maximum, add a number just large enough."
        )
    return float(low), float(high)


def _occupied(histogram: np.ndarray, low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    """The middles of the bins that hold anything, in rising order, with their counts."""
    bins = np.flatnonzero(histogram).astype(np.uint32)
    values = np.where(bins & 0x7FFF, (bins << 16 | 0x8000).view(np.float32), 0).astype(float)
    order = np.argsort(values)
    values = np.clip(values[order], low, high)
    values[0], values[-1] = low, high
    return values, histogram[bins[order]].astype(float)


def _percentiles(values: np.ndarray, counts: np.ndarray, percentile: float) -> tuple[float, float]:
    kept = counts.sum() * percentile / 100
    below, above = (min(np.searchsorted(np.cumsum(c), kept), len(c) - 1) for c in (counts, counts[::-1]))
    return values[::-1][above], values[below]


def _least_squared_error(values: np.ndarray, counts: np.ndarray, dtype: np.dtype) -> tuple[float, float]:
    """The bounds at which clipping and rounding together, the latter as uniform noise, cost least."""
    symmetric, counts = dtype == np.int16, np.where(values == 0, 0, counts)
    low, high = min(values[0], 0), max(values[-1], 0)
    if symmetric:
        values, low, high = np.abs(values), 0, max(-low, high)
    lows, highs = low * _MSE_FRACTIONS[:, None], high * _MSE_FRACTIONS[:, None]
    clipping = (np.maximum(lows - values, 0) ** 2 @ counts)[:, None] + np.maximum(values - highs, 0) ** 2 @ counts
    inside = counts.sum() - ((values < lows) @ counts)[:, None] - (values > highs) @ counts
    step = (highs.T - lows) / (32767 if symmetric else 255)
    best_low, best_high = np.unravel_index(np.argmin(clipping + inside * step**2 / 12), inside.shape)
    return -highs[best_high, 0] if symmetric else lows[best_low, 0], highs[best_high, 0]
