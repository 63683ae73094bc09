"""How nearly a gain for each channel can pass through an activation function.

Only functions like ReLU let any gain through. But hard-swish, GELU and SiLU are nearly ReLU for a channel of large
values, and nearly a line for one that hardly varies. For those, f(a·x + b) can be very close to gain · f(x).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# The gains that a channel can get.
GAINS = 2.0 ** (np.arange(-30, 31) / 3)
UNIT = len(GAINS) // 2
# A channel's values are summed up in quantiles, which are closest in the tails.
_EDGES = (1 - np.cos(np.linspace(0, np.pi, 33))) / 2
_CHANNELS_AT_A_TIME, _ITERATIONS = 32, 4


class Bend(NamedTuple):
    """For each of `GAINS` and each channel: a, b, and the mean squared error, at the channel's old size."""

    slope: np.ndarray
    shift: np.ndarray
    error: np.ndarray


def straight(channels: int) -> Bend:
    zeros = np.zeros((len(GAINS), channels))
    return Bend(GAINS[:, None] + zeros, zeros, zeros)


def clamped(rows: np.ndarray, low: np.ndarray, high: np.ndarray, limits: tuple[float, float]) -> Bend:
    """For results that were clamped. What lay beyond the limits is not known, so a channel there cannot shrink."""
    (values, weights), gains = _quantiles(rows, low, high), GAINS[:, None, None]
    error = np.square((gains * values).clip(*limits) / gains - values) @ weights
    reaches = (high >= limits[1]) | ((low <= limits[0]) & (limits[0] < 0))
    return straight(len(values))._replace(error=np.where(reaches & (GAINS[:, None] < 1), np.inf, error))


def curved(
    function: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, low: np.ndarray, high: np.ndarray, shifts: bool
) -> Bend:
    """`rows` are some of the function's arguments. Without `shifts`, b is zero."""
    values, weights = _quantiles(rows, low, high)
    # Blocks of one shape, so that the function compiles once.
    blocks = np.resize(values, (-(-len(values) // _CHANNELS_AT_A_TIME), _CHANNELS_AT_A_TIME, values.shape[1]))
    found = np.concatenate([_fitted(function, block, weights, shifts) for block in blocks], 2)
    bend = Bend(*found[..., : len(values)].astype(np.float64))
    bend.slope[UNIT], bend.shift[UNIT], bend.error[UNIT] = 1, 0, 0
    return bend


def flat_below(function: Callable[[np.ndarray], np.ndarray]) -> float:
    """The argument below which the function is constant to within a thousandth, if there is one."""
    arguments = np.linspace(-32, 0, 257, dtype=np.float32)
    results = function(arguments)
    first = int(np.argmax(~(np.abs(results - results[0]) < 1e-3)))
    return float(arguments[first - 1]) if first > len(arguments) // 2 else -np.inf


def _quantiles(rows: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(channels, points), and the share of each point."""
    middles = ((_EDGES[1:] + _EDGES[:-1]) / 2 * len(rows)).astype(int)
    values = np.vstack([low, np.sort(rows, 0)[middles], high]).T
    return np.ascontiguousarray(values, np.float32), np.array([1e-4, *np.diff(_EDGES), 1e-4], np.float32)


def _fitted(
    function: Callable[[np.ndarray], np.ndarray], values: np.ndarray, weights: np.ndarray, shifts: bool
) -> np.ndarray:
    """Gauss-Newton, from a ReLU's answer and from a line's. Gives the fields of a `Bend`, stacked."""
    gains, middle = GAINS[:, None].astype(np.float32), values @ weights * np.float32(shifts)
    centred = values - middle[:, None]
    wanted = function(np.broadcast_to(values, (len(GAINS), *values.shape))) * gains[..., None]
    best = np.full((3, *wanted.shape[:2]), np.inf, np.float32)
    with np.errstate(all="ignore"):
        line = wanted * centred @ weights / (np.square(centred) @ weights), wanted @ weights * np.float32(shifts)
        for slope, level in ((gains + 0 * middle, gains * middle), line):
            for _ in range(_ITERATIONS):
                arguments = slope[..., None] * centred + level[..., None]
                results = function(arguments)
                misses = wanted - results
                found = np.stack([slope, level - slope * middle, np.square(misses) @ weights / np.square(gains)])
                best = np.where((found[2] < best[2]) & (slope > gains / 64), found, best)
                step = 1e-2 + 1e-3 * np.abs(arguments)
                by_level = (function(arguments + step) - results) / step
                by_slope, by_level = by_level * centred, by_level * np.float32(shifts)
                pairs = (by_slope, by_slope), (by_slope, by_level), (by_level, by_level)
                ss, sl, ll, s, l = (a * b @ weights for a, b in (*pairs, (by_slope, misses), (by_level, misses)))  # noqa: E741
                ll += 1e-6
                determinant = ss * ll - sl * sl
                slope, level = slope + (ll * s - sl * l) / determinant, level + (ss * l - sl * s) / determinant
    return np.where(np.isfinite(best[2]), best, np.array([1, 0, np.inf], np.float32)[:, None, None])
