"""What each range has to hold: the values that make a difference to the steps that read them."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core.gradient import real
from .masks import PENALTY
from .steps import SELECTING, Step

# Beyond these, a function is constant to within half a step of 8 bits, and of 16.
_FLAT_BEYOND = {
    "relu": ((0, np.inf),) * 2,
    "relu6": ((0, 6),) * 2,
    "hard_swish": ((-4, np.inf),) * 2,
    "gelu": ((-6, np.inf),) * 2,
    "sigmoid": ((-8, 8), (-12, 12)),
    "tanh": ((-4, 4), (-6, 6)),
}


class Observer:
    """Follows each result, unclipped, through the steps that only choose among its values, up to its readers.

    So a range leaves out what a slice drops, what loses in a maximum, and what a ReLU will make zero.
    """

    def __init__(self, watched: frozenset[str]) -> None:
        self.watched = watched
        # By range.
        self.seen: dict[str, list[jax.Array]] = collections.defaultdict(list)
        # The whole result of each step with a range of its own.
        self.produced: dict[Step, jax.Array] = {}
        self._unclipped: dict[Step, jax.Array] = {}
        self._counted: set[tuple[Step, Any]] = set()

    def produce(self, step: Step, reals: Callable[[], jax.Array]) -> None:
        if step.range_name is None or step.range_name not in self.watched:
            return
        self.produced[step] = values = jax.lax.stop_gradient(reals())
        if step.op == "mask":
            self.produced[step] = values = _masked_bounds(step, values)
        if step.op == "mask" or (step.op == "quantize" and step.inputs[0].op == "input"):
            self.seen[step.range_name].append(values)  # a file's input holds all that it is given
        else:
            self._unclipped[step] = values

    def read(self, step: Step, operands: Sequence[Any], in_float: Callable[[list[Any]], jax.Array]) -> None:
        def reals(position: int) -> Any:
            return self._unclipped.get(step.inputs[position], jax.lax.stop_gradient(real(operands[position])))

        # Which rows the ids will choose, calibration cannot tell.
        selects = step.op in SELECTING and not (step.op == "gather" and isinstance(step.inputs[1], Step))
        if (step.shares and step.range_name in self.watched) or (selects and step.inputs[0] in self._unclipped):
            self._unclipped[step] = in_float([*map(reals, range(len(operands)))])
        for position, x in enumerate(step.inputs):
            if x in self._unclipped and not (step.shares or (selects and position == 0)):
                self._count(step, position, operands)

    def _count(self, reader: Step, position: int, operands: Sequence[Any]) -> None:
        x = reader.inputs[position]
        values, (low, high) = self._unclipped[x], (-np.inf, np.inf)
        if reader.op in _FLAT_BEYOND:
            low, high = _FLAT_BEYOND[reader.op][x.dtype == np.int16]
        elif reader.op == "clip":
            low, high = reader.options["low"], reader.options["high"]
        floor: Any = None
        if reader.op == "softmax":
            floor = values.max(reader.options["axis"], keepdims=True) - _margin(reader)
        elif reader.op == "add" and reader.options.get("activation") in ("relu", "relu6"):
            # relu(x + other) is zero for every x below −other.
            other = jax.lax.stop_gradient(jnp.asarray(real(operands[1 - position]), jnp.float32))
            floor = None if reader.inputs[0] is reader.inputs[1] else jnp.minimum(-other, 0)
        if (key := (x, (low, high) if floor is None else reader)) in self._counted:
            return
        self._counted.add(key)
        if floor is not None or low > -np.inf:  # unlike a maximum, these keep a NaN
            floor = np.float32(low) if floor is None else floor
            values = jnp.where(values < floor, floor, values)
        values = values if high == np.inf else jnp.where(values > np.float32(high), np.float32(high), values)
        self.seen[x.setter.range_name].append(values)


def _margin(step: Step) -> np.float32:
    """A logit this far below the largest of its row is nothing, even if all the others are there too."""
    return np.float32(math.log(step.shape[step.options["axis"]]) + math.log(2) * (8 * step.dtype.itemsize + 1))


def _masked_bounds(step: Step, logits: jax.Array) -> jax.Array:
    """The lowest code has to stand for a masked logit, whether or not this batch has any."""
    largest = logits.max(step.options["axis"])
    lowest = jnp.where(largest > PENALTY / 2, largest, np.float32(0)).min()  # a row may be masked whole
    return jnp.stack([lowest - _margin(step), jnp.maximum(largest.max(), 0)])
