"""Narrows a range to where clipping and rounding together change the model's results least."""

from __future__ import annotations

import numpy as np

_BINS = 512
_FRACTIONS = 2.0 ** (-np.arange(64) / 16)
# Rounding errors cancel. Those of clipping all have one sign, and lie where the signal is.
_CLIPPING_WEIGHT = 8


def narrowed(rows: np.ndarray, sensitivity: np.ndarray, low: float, high: float) -> tuple[float, float]:
    """Bounds for 8 bits within [low, high], from some `rows` and the weight of an error in each of their channels."""
    low, high = min(low, 0.0), max(high, 0.0)
    weights = (rows != 0) * sensitivity.astype(np.float32)
    if low == high or not weights.any():
        return low, high
    bins = ((rows - np.float32(low)) * np.float32(_BINS / (high - low))).clip(0, _BINS - 1).astype(np.intp)
    counts = np.bincount(bins.ravel(), weights.ravel(), _BINS)
    values = low + (np.arange(_BINS) + 0.5) * (high - low) / _BINS
    lows, highs = low * _FRACTIONS[:, None], high * _FRACTIONS[:, None]
    clipping = (np.maximum(lows - values, 0) ** 2 @ counts)[:, None] + np.maximum(values - highs, 0) ** 2 @ counts
    costs = _CLIPPING_WEIGHT * clipping + counts.sum() * ((highs.T - lows) / 255) ** 2 / 12
    best_low, best_high = np.unravel_index(costs.argmin(), costs.shape)
    return float(lows[best_low, 0]), float(highs[best_high, 0])
