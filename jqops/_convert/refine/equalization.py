"""Gives each channel of an activation the gain at which rounding changes the model's results least.

The layer before applies the gain and the layer after undoes it, as in Nagel et al. 2019. A channel that matters is
made larger, so that it gets more codes; one that only widens the range is made smaller. The kernels' steps change with
the gains too, and so count in the same sum.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._core.operator import CLAMPS
from ..network import Layer, Network
from ..sensitivity import Channels
from . import bending
from .bending import GAINS, UNIT
from .fitting import grouped, ungrouped
from .groups import Group, Producer, groups_of
from .rounding import top_code
from .storage import Storage

# Rounding errors cancel. Those of a bent curve follow the signal, and so weigh more.
_BENDING_WEIGHT = 8
# The largest value is taken as this norm, which is smooth and leaves some room for data that was not seen.
_NORM = 8
_ITERATIONS = 8
# Gains are not worth it for less than this share of a group's squared error, or of the results' power.
_LEAST_SHARE, _LEAST_SAVING = 0.1, 1e-7


class Change(NamedTuple):
    """A layer's result is now gain · old + shift, of which nothing below `floor` matters."""

    gain: Any = np.float32(1)
    shift: Any = np.float32(0)
    floor: float | None = None
    # For the argument of a curve.
    producer: Producer | None = None

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return x * self.gain + self.shift


class _Noise(NamedTuple):
    """Rounding to steps that the channels share: Σ over steps of weight · step² · Σ over channels of effect."""

    # For each gain and channel: the size to the power _NORM, and the effect of noise.
    sizes: np.ndarray
    effects: np.ndarray
    # (channels, steps): how much of each channel's size each step has to cover.
    shares: np.ndarray
    weights: np.ndarray

    def at(self, choice: np.ndarray) -> tuple[float, np.ndarray]:
        """The squared error, and its tangent: a cost for each gain of each channel by itself."""
        chosen = choice, np.arange(len(choice))
        covered, effect = self.sizes[chosen] @ self.shares + 1e-200, self.effects[chosen].sum()
        squares = self.weights * covered ** (2 / _NORM)
        prices = self.shares @ (squares / covered) * (2 / _NORM * effect)
        return squares.sum() * effect, prices * self.sizes + squares.sum() * self.effects


def equalize(network: Network, storage: Storage, channels: Mapping[Layer, Channels], power: float) -> dict[str, Change]:
    """Changes the weights in `storage`, and says what became of the layers' results, by their names."""
    equalizer = _Equalizer(storage, channels, power)
    for group in groups_of(network, storage):
        equalizer.add(group)
    return equalizer.changes


class _Equalizer:
    def __init__(self, storage: Storage, channels: Mapping[Layer, Channels], power: float) -> None:
        self._storage, self._channels, self._power = storage, channels, power
        self.changes: dict[str, Change] = {}

    def add(self, group: Group) -> None:
        bends = [self._bend(producer) for producer in group.producers]
        floors = [bending.flat_below(x.function) if x.curve else None for x in group.producers]
        straight, count = bending.straight(group.channels), group.channels
        noises = [self._of_range(layer, straight, None) for layer in group.members if layer.range_name]
        noises += [self._of_consumer(x, count) for x in group.consumers if x.groups < count or not x.per_channel]
        errors = np.zeros_like(straight.error)
        for producer, bend, floor in zip(group.producers, bends, floors):
            noises += [self._of_range(layer, bend, floor) for layer in producer.arguments]
            noises += [] if producer.layer.per_channel else [self._of_producer(producer.layer, bend)]
            errors += _BENDING_WEIGHT * bend.error * self._sensitivity((producer.layer, *producer.curve)[-1])
        if not noises or (choice := _cheapest(noises, errors, self._power * _LEAST_SAVING)) is None:
            return
        gains, chosen = GAINS[choice].astype(np.float32), (choice, np.arange(count))
        self.changes |= {layer.name: Change(np.resize(gains, layer.shape[-1])) for layer in group.members}
        for producer, bend, floor in zip(group.producers, bends, floors):
            change = Change(bend.slope[chosen].astype(np.float32), bend.shift[chosen].astype(np.float32), floor)
            self.changes |= {layer.name: change._replace(producer=producer) for layer in producer.arguments}
            self._storage.scale_outputs(producer.layer, change.gain, change.shift)
        for layer in group.consumers:
            kernel = layer.constant(0, self._storage.weights)
            undone = _by_tap(kernel, layer) / np.resize(gains, (layer.groups, 1, kernel.shape[-2], 1))
            self._storage.set(layer, ungrouped(undone.reshape(layer.groups, -1, undone.shape[-1]), kernel.shape))

    def _bend(self, producer: Producer) -> bending.Bend:
        layer, seen = producer.layer, self._channels[producer.layer]
        if producer.curve:
            return bending.curved(producer.function, seen.sample, seen.low, seen.high, self._storage.has_bias(layer))
        if layer.activation in (None, "relu"):
            return bending.straight(layer.shape[-1])
        return bending.clamped(seen.sample, seen.low, seen.high, CLAMPS[layer.activation])

    def _gain(self, layer: Layer) -> Any:
        return self.changes.get(layer.name, Change()).gain

    def _sensitivity(self, layer: Layer) -> np.ndarray:
        # A channel that did not matter to a few examples may matter to others.
        seen = self._channels[layer]
        squares = np.square(_with_margin(seen.reach))
        least = 0.01 * np.mean(seen.sensitivity * squares) / squares
        return (seen.sensitivity + least + 1e-100) / np.square(self._gain(layer))

    def _variance(self, layer: Layer) -> np.ndarray:
        return np.square(_with_margin(np.sqrt(self._channels[layer].variance)) * self._gain(layer))

    def _of_range(self, layer: Layer, bend: bending.Bend, floor: float | None) -> _Noise:
        seen, count = self._channels[layer], bend.slope.shape[1]
        margin = _with_margin(seen.reach) - seen.reach
        high = (seen.high + margin).reshape(-1, count).max(0) * bend.slope + bend.shift
        low = seen.low.reshape(-1, count).min(0) * bend.slope + bend.shift
        widths = high.clip(0) - low.clip(-np.inf if floor is None else floor, 0)
        effects = self._sensitivity(layer).reshape(-1, count).sum(0) / np.square(bend.slope)
        steps = 255 if layer.dtype == np.int8 else 32767
        return _Noise(widths**_NORM, effects, np.ones((count, 1)), np.array([1 / (12 * steps**2)]))

    def _of_consumer(self, layer: Layer, count: int) -> _Noise:
        kernel = _by_tap(layer.constant(0, self._storage.weights), layer)
        sizes, gains = _powers(kernel).sum(1), GAINS[:, None] + np.zeros(count)
        variance = self._variance(layer.sources[0]).reshape(layer.groups, -1) * kernel.shape[1]
        weights = self._sensitivity(layer) / (12 * top_code(layer.weight_bits) ** 2)
        if layer.per_channel:
            shares = np.einsum("gio,gh->giho", sizes, np.eye(layer.groups)).reshape(-1, len(weights))
            variance = variance / layer.groups
        else:
            variance = variance * weights.reshape(layer.groups, -1).sum(1, keepdims=True)
            shares, weights = sizes.sum(2).reshape(-1, 1), np.ones(1)
        effects = variance.reshape(-1, count).sum(0) * np.square(gains)
        return _Noise(gains**-_NORM, effects, shares.reshape(-1, count, len(weights)).sum(0), weights)

    def _of_producer(self, layer: Layer, bend: bending.Bend) -> _Noise:
        """Its kernel has one scale, which the largest channel sets."""
        kernel = _by_tap(layer.constant(0, self._storage.weights), layer)
        variance = self._variance(layer.sources[0]).reshape(layer.groups, -1).sum(1) * kernel.shape[1]
        effects = self._sensitivity(layer) * variance.repeat(kernel.shape[3]) / np.square(bend.slope)
        weight = np.array([1 / (12 * top_code(layer.weight_bits) ** 2)])
        return _Noise(bend.slope**_NORM, effects, _powers(kernel).sum((1, 2)).reshape(-1, 1), weight)


def _by_tap(kernel: np.ndarray, layer: Layer) -> np.ndarray:
    """As (groups, taps, input channels, outputs)."""
    return grouped(kernel, layer.groups).reshape(layer.groups, -1, kernel.shape[-2], kernel.shape[-1] // layer.groups)


def _powers(kernel: np.ndarray) -> np.ndarray:
    return np.square(np.square(np.square(kernel, dtype=np.float64)))  # _NORM, many times faster than a power


def _with_margin(sizes: np.ndarray) -> np.ndarray:
    """A channel that was small or idle in calibration may be larger on other data."""
    return sizes + (0.1 * np.median(sizes[sizes > 0]) if sizes.any() else 1)


def _cheapest(noises: Sequence[_Noise], errors: np.ndarray, least_saving: float) -> np.ndarray | None:
    """The index of each channel's gain, or None to leave them all."""

    def cost(choice: np.ndarray) -> tuple[float, np.ndarray]:
        values, tangents = zip(*(noise.at(choice) for noise in noises))
        return sum(values) + errors[choice, np.arange(len(choice))].sum(), sum(tangents) + errors

    before = cost(np.full(errors.shape[1], UNIT))[0]
    best, least = None, min((1 - _LEAST_SHARE) * before, before - least_saving)
    # The common size of the gains hardly moves from where it starts, and matters only to a curve.
    for start in (0, -3, -6, -9, -12, -15, 3) if errors.any() else (0,):
        tangent = cost(np.full(errors.shape[1], UNIT + start))[1]
        for _ in range(_ITERATIONS):
            value, tangent = cost(choice := tangent.argmin(0))
            if value < least:
                best, least = choice, value
    return best
