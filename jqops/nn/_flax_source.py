"""What the adapters of NNX and of Linen share."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
from flax import nnx

from .._convert import marks
from .._convert.tracing import Source
from .._graph.capture import parameter_names
from ._modes import call_flags, is_mode_flag, training_value


class FlaxSource(Source):
    """A mode of training is the name of one more flag to turn over, or "" for none."""

    # Whether a path starts with a Linen collection.
    has_collections = False

    def __init__(self, model: Any, call_kwargs: Mapping[str, Any]) -> None:
        self.call_kwargs, self.layers = dict(call_kwargs), set()
        self.parameters, self._flags = parameter_names(model), call_flags(model, call_kwargs)

    def keywords(self, count: int, mode: Hashable) -> dict[str, Any]:
        """For a call with `count` positional arguments."""
        flags = {name: x for name, x in self._flags.items() if mode is not None and name not in self.parameters[:count]}
        return self.call_kwargs | {
            name: not x if name == mode else training_value(name, x) for name, x in flags.items()
        }

    def training_modes(self) -> Iterator[Hashable]:
        yield ""
        yield from (name for name in self._flags if not is_mode_flag(name))


@dataclasses.dataclass(frozen=True)
class Part:
    """A function in a list of layers, which a rule selects by its place there."""

    path: str
    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with marks.part_scope(self.path):
            return self.function(*args, **kwargs)


def is_sown(variable: nnx.Variable) -> bool:
    """Whether it holds what earlier calls recorded with `sow`."""
    return isinstance(variable.get_raw_value(), tuple) and not isinstance(variable, nnx.Param)


def is_active(follows_flags: bool, *stays_still: Any) -> bool:
    """Whether to mark a layer, given the flags that would turn it off, of which the first that is set counts."""
    return not (follows_flags and next((flag for flag in stays_still if flag is not None), False))


def dropped(layer: Any, x: Any, active: bool) -> jax.Array:
    return marks.dropout(x, layer.rate, layer.broadcast_dims) if active and layer.rate > 0 else jax.numpy.asarray(x)


def attention(layer: Any, active: bool) -> Any:
    drops = active and layer.dropout_rate > 0
    return marks.attention_scope(layer.dropout_rate, layer.broadcast_dropout) if drops else contextlib.nullcontext()


def measured(layer: Any, x: Any, mean: Any, variance: Any, mask: Any) -> tuple[jax.Array, ...]:
    axes = [axis % x.ndim - x.ndim for axis in jax.tree.leaves(layer.axis)]
    return marks.batch_norm(x, mean, variance, axes if mask is None else (), layer.momentum)
