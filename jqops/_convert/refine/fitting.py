"""Fits a linear layer's kernel and bias to the outputs that it should give, on a sample of its windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._core.operator import CLAMPS
from ..network import Layer
from . import rounding

_MOST_ROWS, _SAMPLE_VALUES = 16384, 1 << 23
# Beyond this, the inputs' second moments take too much memory, and each weight gets its nearest code.
_MOST_INPUTS = 8192
_LEAST_RIDGE = 1e-3
_CLAMPED_WEIGHT = np.float32(0.1)


def grouped(kernel: Any, groups: int) -> np.ndarray:
    """A kernel as (groups, inputs, outputs)."""
    return np.asarray(kernel, np.float32).reshape(-1, groups, kernel.shape[-1] // groups).swapaxes(0, 1)


def ungrouped(kernel: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    return kernel.swapaxes(0, 1).reshape(shape)


def places(layer: Layer, pieces: int, random: np.random.Generator) -> np.ndarray:
    """Some rows of one piece's result."""
    inputs, rows = layer.weight_count // layer.shape[-1], layer.size // layer.shape[-1]
    wanted = max(_SAMPLE_VALUES // (inputs * layer.groups), 3 * inputs if inputs <= _MOST_INPUTS else 256)
    return np.sort(random.permutation(rows)[: math.ceil(min(wanted, _MOST_ROWS) / pieces)])


def windows(layer: Layer, given: Any, at: np.ndarray) -> np.ndarray:
    """What those rows are made of, as (groups, rows, inputs)."""
    x = np.asarray(given)
    if layer.geometry is None:
        return x.reshape(-1, x.shape[-1])[at][None]
    (window, spread), (example, *position) = layer.geometry, np.unravel_index(at, layer.shape[:3])
    indices, inside = [], []
    for axis in (0, 1):
        first = position[axis] * window.strides[axis] - window.padding[axis][0]
        index, between = np.divmod(first[:, None] + np.arange(window.size[axis]) * window.dilation[axis], spread[axis])
        indices.append(index.clip(0, x.shape[1 + axis] - 1))
        inside.append((index == indices[-1]) & (between == 0))
    values = x[example[:, None, None], indices[0][:, :, None], indices[1][:, None]]
    values[~(inside[0][:, :, None] & inside[1][:, None])] = 0
    by_group = values.reshape(len(at), window.area, layer.groups, -1).transpose(2, 0, 1, 3)
    return np.ascontiguousarray(by_group.reshape(layer.groups, len(at), -1))


def outputs(rows: np.ndarray, constants: Sequence[Any]) -> np.ndarray:
    """The results before any activation, as (rows, channels)."""
    kernel, *bias = constants
    return ungrouped(rows @ grouped(kernel, len(rows)), (rows.shape[1], -1)) + sum(map(np.asarray, bias))


def fit(
    layer: Layer, rows: np.ndarray, wanted: np.ndarray, constants: Sequence[Any], bits: int, moves_bias: bool
) -> list[np.ndarray]:
    """Constants like `constants` that give about `wanted` from `rows`, with a kernel of whole steps.

    It overwrites `rows`.
    """
    kernel, (_, count, inputs) = grouped(constants[0], layer.groups), rows.shape
    misses = np.ascontiguousarray(grouped(wanted - outputs(rows, constants), layer.groups))
    weights = np.ones((1, count, 1), np.float32)
    if kernel.shape[2] == 1:  # an output with inputs of its own can care less where its activation hides errors
        (low, high), y = CLAMPS[layer.activation], grouped(wanted, layer.groups)
        weights = np.where((y > low) & (y < high), np.float32(1), _CLAMPED_WEIGHT)
    shares = (weights / weights.sum(1, keepdims=True)).swapaxes(1, 2)
    mean, mean_miss = (shares @ x * np.float32(moves_bias) for x in (rows, misses))
    for x, middle in ((rows, mean), (misses, mean_miss)):
        x -= middle
        x *= np.sqrt(shares).swapaxes(1, 2)
    power = np.einsum("gri,gri->gi", rows, rows)
    # Few rows say little, so the kernel is held nearer to what it was. An input that is idle here may not always be.
    typical = power.mean(1, keepdims=True) + np.float32(1e-6) * np.square(mean).mean(2)
    typical = np.where(typical > 1e-30, typical, np.float32(1))
    ridge = np.float32(_LEAST_RIDGE + inputs / count) * (power + typical) / 2
    if inputs > _MOST_INPUTS:
        new = rounding.nearest(kernel, rounding.clipped(kernel, power + ridge, bits, layer.per_channel)[0], bits)
    else:
        moments = rows.swapaxes(1, 2) @ rows
        np.einsum("gii->gi", moments)[...] += ridge
        new = rounding.fitted(moments, rows.swapaxes(1, 2) @ misses, kernel, bits, layer.per_channel)
    shift = (mean_miss - mean @ (new - kernel)).reshape(-1)
    return [ungrouped(new, constants[0].shape), *(np.asarray(bias) + shift for bias in constants[1:])]
