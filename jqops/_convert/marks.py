"""What a framework's adapter leaves in a jaxpr, since its layers, dropouts and BatchNorms do not show there."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from .origins import Origin

# The terms that marks become. Each is the identity in eval mode.
MARKS = frozenset({"dropout", "measured", "statistic", "running"})
_PREFIX = "jqops mark"
_SCOPE = re.compile(r"<(layer|part|dropout) (.*?)>")


def layer_scope(path: str) -> Any:
    return jax.named_scope(f"<layer {path}>")


def part_scope(path: str) -> Any:
    """For a function or a method that is no layer, and that a rule can still select."""
    return jax.named_scope(f"<part {path}>")


def attention_scope(rate: float, shared: bool) -> Any:
    """The softmax inside has its result dropped in training; if `shared`, alike for all examples and heads."""
    return jax.named_scope(f"<dropout {float(rate)},{int(shared)}>")


def scoped(origin: Origin, name_stack: str) -> Origin:
    for kind, text in _SCOPE.findall(name_stack):
        if kind == "layer":
            origin = dataclasses.replace(origin, layer=text, part="", dropout=None)
        elif kind == "part":
            origin = dataclasses.replace(origin, part=text)
        else:
            rate, shared = text.split(",")
            origin = dataclasses.replace(origin, dropout=(float(rate), shared == "1"))
    return origin


def dropout(x: Any, rate: float, shared_axes: Iterable[int]) -> jax.Array:
    return _marked(x, "dropout", rate, *shared_axes)


def batch_norm(x: Any, mean: Any, variance: Any, axes: Iterable[int], momentum: float) -> tuple[jax.Array, ...]:
    """The same arrays for a BatchNorm to read, and then the mean and the variance for it to store.

    `axes` are those of the features, counted from the end so that they hold under `vmap`. Without any, the
    statistics are of a kind that cannot be measured.
    """
    statistics = [_marked(value, "statistic", at) for at, value in enumerate((mean, variance))]
    running = [_marked(value, "running", at, momentum) for at, value in enumerate(statistics)]
    return _marked(x, "measured", *axes), *statistics, *running


def read(name: str) -> tuple[str, list[float]] | None:
    """The kind of mark that a `checkpoint_name` is, and its numbers."""
    prefix, *rest = name.split(",")
    return (rest[0], [*map(float, rest[1:])]) if prefix == _PREFIX else None


def _marked(x: Any, kind: str, *numbers: float) -> jax.Array:
    return checkpoint_name(jax.numpy.asarray(x), ",".join([_PREFIX, kind, *(str(float(n)) for n in numbers)]))
