"""Traces a Linen model."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
from flax import core, linen, traverse_util

from .._convert import marks
from ._flax_source import FlaxSource, Part, attention, dropped, is_active, measured
from ._modes import with_training_fields

# Keeps the cached traces of a `linen.jit` layer apart: the float model's lack our marks, and ours are in eval mode.
_conversion = jax.make_user_context()
# Mutable, so that what a call would write there shows.
_STATE = core.DenyList(["params", "perturbations"])


class LinenSource(FlaxSource):
    has_collections = True

    def __init__(self, module: linen.Module, paths: list[tuple[Any, ...]], call_kwargs: Mapping[str, Any]) -> None:
        super().__init__(module, call_kwargs)
        self._module, self.paths = module, paths

    def call(self, weights: Sequence[Any], inputs: Sequence[Any], mode: Hashable) -> tuple[Any, list[Any]]:
        variables, trains = traverse_util.unflatten_dict(dict(zip(self.paths, weights))), mode is not None
        module = with_training_fields(self._module) if trains else self._module
        # Linen takes the keys of a stream that it is not given from "params".
        rngs = {"params": jax.random.key(0), "dropout": jax.random.key(0)} if trains else {}
        keywords = self.keywords(len(inputs), mode)
        with _conversion(object()), linen.intercept_methods(functools.partial(self._intercept, trains)):
            results, written = module.apply(variables, *inputs, rngs=rngs, mutable=_STATE, **keywords)
        stored = traverse_util.flatten_dict(linen.meta.unbox(written))
        return results, [stored.get(path, weight) for path, weight in zip(self.paths, weights)]

    def _intercept(self, follows: bool, method: Any, args: Any, kwargs: dict[str, Any], context: Any) -> Any:
        module = context.module
        if context.method_name == "setup" or module.scope is None:
            return method(*args, **kwargs)
        self.layers.add(path := "/".join(module.path))
        with marks.layer_scope(path):
            if _is_call_of(linen.Dropout, context):
                given = _arguments(context, args, kwargs)
                return dropped(
                    module, given["inputs"], is_active(follows, given["deterministic"], module.deterministic)
                )
            if _is_call_of(linen.BatchNorm, context):
                return _batch_norm(follows, module, method, **_arguments(context, args, kwargs))
            if _is_call_of(linen.MultiHeadDotProductAttention, context):
                active = is_active(follows, kwargs.get("deterministic"), module.deterministic)
                with attention(module, active), _with_field(module, "deterministic", None):
                    return method(*args, **{**kwargs, "deterministic": True})
            if _is_call_of(linen.Sequential, context):
                parts = {at: Part(f"{path}/layers_{at}".lstrip("/"), layer) for at, layer in enumerate(module.layers)}
                self.layers.update(part.path for part in parts.values())
                with _with_field(module, "layers", tuple(parts.values())):
                    return method(*args, **kwargs)
            return method(*args, **kwargs)


def _batch_norm(follows: bool, module: Any, method: Any, x: Any, use_running_average: Any, mask: Any) -> Any:
    def store(mean: jax.Array, variance: jax.Array) -> None:
        module.put_variable("batch_stats", "mean", mean)
        module.put_variable("batch_stats", "var", variance)

    active = is_active(follows, use_running_average, module.use_running_average)
    with _with_field(module, "use_running_average", None):
        if not (active and module.is_mutable_collection("batch_stats") and module.has_variable("batch_stats", "mean")):
            return method(x, use_running_average=True)
        mean, variance = (module.get_variable("batch_stats", name) for name in ("mean", "var"))
        x, *statistics = measured(module, x, mean, variance, mask)
        store(*statistics[:2])
        y = method(x, use_running_average=True)
        store(*statistics[2:])
        return y


@contextlib.contextmanager
def _with_field(module: linen.Module, name: str, value: Any) -> Iterator[None]:
    """`apply` made its modules for this one call, so the user's own are not changed."""
    old = getattr(module, name)
    object.__setattr__(module, name, value)
    yield
    object.__setattr__(module, name, old)


def _arguments(context: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(context.orig_method).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def _is_call_of(layer: Any, context: Any) -> bool:
    """Whether the intercepted method is Flax's own, and not that of a subclass."""
    return context.orig_method.func is inspect.unwrap(layer.__call__)
