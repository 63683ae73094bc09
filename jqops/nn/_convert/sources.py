"""Traces NNX and Linen models in eval mode, with their layers' paths and their dropouts marked."""

from __future__ import annotations

import abc
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from flax import linen, nnx, traverse_util
from jax.ad_checkpoint import checkpoint_name

from .terms import dropout_name, layer_scope

Path: TypeAlias = tuple[Any, ...]

# Keeps the cached traces of a `linen.jit` layer apart: the float model's lack our marks, and ours are in eval mode.
_conversion = jax.make_user_context()


class Source(abc.ABC):
    """A float model as a function of its weights, which it does not hold."""

    # Where each weight was in the model.
    paths: list[Path]
    # Whether a path starts with a Linen collection.
    has_collections = False

    def __init__(self, call_kwargs: Mapping[str, Any]) -> None:
        self.call_kwargs = dict(call_kwargs)
        self.layers: set[str] = set()
        # For each attention layer with dropout: its rate, and whether examples and heads share one mask.
        self.attention_dropouts: dict[str, tuple[float, bool]] = {}

    @abc.abstractmethod
    def __call__(self, weights: Sequence[Any], inputs: Sequence[Any]) -> Any: ...

    def _note(self, path: str, module: Any) -> None:
        self.layers.add(path)
        attends = isinstance(module, nnx.MultiHeadAttention | linen.MultiHeadDotProductAttention)
        if attends and module.dropout_rate > 0:
            self.attention_dropouts[path] = module.dropout_rate, module.broadcast_dropout


def open_model(model: Any, call_kwargs: Mapping[str, Any]) -> tuple[Source, list[nnx.Variable]]:
    """The model's code, and copies of its variables."""
    source: Source
    if isinstance(model, nnx.Module):
        private = nnx.clone(model)
        nnx.pop(private, lambda _, x: isinstance(x, nnx.Variable) and _is_sown(x))
        source = _NnxSource(private, call_kwargs)
        state = dict(nnx.to_flat_state(nnx.state(private)))
        variables = [x if isinstance(x := state[path], nnx.Variable) else nnx.Variable(x) for path in source.paths]
    elif isinstance(model, linen.Module) and model.scope is not None:
        module, collections = model.unbind()
        state = traverse_util.flatten_dict(linen.meta.unbox(collections))
        held = {path: nnx.variable_type_from_name(path[0], allow_register=True)(x) for path, x in state.items()}
        held = {path: x for path, x in held.items() if not _is_sown(x)}
        source, variables = _LinenSource(module, list(held), call_kwargs), list(held.values())
    else:
        raise TypeError(
            f"quantize_model: got a {type(model).__name__}. Expected an NNX module, or a Linen module bound to "
            "its variables, as in module.bind(variables)."
        )
    for path, variable in zip(source.paths, variables):
        if not jax.tree_util.all_leaves([variable.get_value()]):
            raise TypeError(
                f"quantize_model: the variable {'/'.join(map(str, path))!r} holds a "
                f"{type(variable.get_value()).__name__} of arrays. Give each array a variable of its own."
            )
    # A training step may donate its buffers, which must not be the float model's.
    return source, [x.replace(jax.device_put(x.get_value(), may_alias=False)) for x in variables]


def _is_sown(variable: nnx.Variable) -> bool:
    """Whether it holds what earlier calls recorded with `sow`."""
    return isinstance(variable.get_value(), tuple) and not isinstance(variable, nnx.Param)


class _NnxSource(Source):
    """NNX leaves no paths in a jaxpr, so the modules of a private copy become subclasses that do."""

    def __init__(self, private: nnx.Module, call_kwargs: Mapping[str, Any]) -> None:
        super().__init__(call_kwargs)
        private.eval()
        for path, module in list(nnx.iter_modules(private)):
            self._note(name := "/".join(map(str, path)), module)
            if callable(module):
                object.__setattr__(module, "__class__", _scoped(type(module)))
                module.jqops_path = name  # type: ignore[attr-defined]
        parts: Any = nnx.split(private, nnx.RngState, ...)
        self._graphdef, self._random_state, state = parts
        self._tree: Any = jax.tree.structure(state)
        self.paths = [path for path, x in nnx.to_flat_state(state) if jax.tree.leaves(x)]

    def __call__(self, weights: Sequence[Any], inputs: Sequence[Any]) -> Any:
        model: Any = nnx.merge(self._graphdef, self._random_state, self._tree.unflatten(weights), copy=True)
        return model(*inputs, **self.call_kwargs)


class _MarkedDropout(nnx.Dropout):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _marked(self, *args, **kwargs)


class _StillBatchNorm(nnx.BatchNorm):
    def __call__(self, x: Any, use_running_average: Any = None, **kwargs: Any) -> Any:
        return super().__call__(x, True, **kwargs)


class _DeterministicAttention(nnx.MultiHeadAttention):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **{**kwargs, "deterministic": True})


_STAND_INS: dict[type, type] = {
    nnx.Dropout: _MarkedDropout,
    nnx.BatchNorm: _StillBatchNorm,
    nnx.MultiHeadAttention: _DeterministicAttention,
}


@functools.cache
def _scoped(cls: Any) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        with layer_scope(self.jqops_path):
            return super(scoped, self).__call__(*args, **kwargs)

    # A stand-in goes between Flax's class and a user's subclass, whose own code has to run.
    bases = [] if cls in _STAND_INS else [cls]
    bases += [stand_in for layer, stand_in in _STAND_INS.items() if issubclass(cls, layer)]
    scoped: Any = type(cls)(cls.__name__, tuple(bases), {"__call__": call})
    return scoped


class _LinenSource(Source):
    has_collections = True

    def __init__(self, module: linen.Module, paths: list[Path], call_kwargs: Mapping[str, Any]) -> None:
        super().__init__(call_kwargs)
        self._module, self.paths = module, paths

    def __call__(self, weights: Sequence[Any], inputs: Sequence[Any]) -> Any:
        variables = traverse_util.unflatten_dict(dict(zip(self.paths, weights)))
        with _conversion(object()), linen.intercept_methods(self._intercept):
            return self._module.apply(variables, *inputs, **self.call_kwargs)

    def _intercept(self, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any], context: Any) -> Any:
        module = context.module
        if context.method_name == "setup" or module.scope is None:
            return method(*args, **kwargs)
        self._note(path := "/".join(module.path), module)
        with layer_scope(path):
            if _is_call_of(linen.Dropout, context):
                return _marked(module, *args, **kwargs)
            # `apply` made these modules for this one call, so the user's own are not changed.
            if _is_call_of(linen.BatchNorm, context):
                object.__setattr__(module, "use_running_average", None)
                args, kwargs = args[:1], {**kwargs, "use_running_average": True}
            if _is_call_of(linen.MultiHeadDotProductAttention, context):
                object.__setattr__(module, "deterministic", None)
                kwargs = {**kwargs, "deterministic": True}
            return method(*args, **kwargs)


def _is_call_of(layer: Any, context: Any) -> bool:
    """Whether the intercepted method is Flax's own, and not that of a subclass."""
    return context.orig_method.func is inspect.unwrap(layer.__call__)


def _marked(layer: Any, inputs: jax.Array, *_: Any, **__: Any) -> jax.Array:
    """Stands in for a Dropout layer, which is absent from an eval-mode jaxpr."""
    x = jnp.asarray(inputs)
    return checkpoint_name(x, dropout_name(layer.rate, layer.broadcast_dims)) if layer.rate > 0 else x
