"""Opens a Flax model for conversion."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
from flax import linen, nnx, traverse_util

from ._flax_source import FlaxSource, is_sown
from ._linen_source import LinenSource
from ._nnx_source import NnxSource


def open_model(model: Any, call_kwargs: Mapping[str, Any]) -> tuple[FlaxSource, list[nnx.Variable]]:
    """The model's code, and copies of its variables."""
    source: FlaxSource
    if isinstance(model, nnx.Module):
        private = nnx.clone(model)
        nnx.pop(private, lambda _, x: isinstance(x, nnx.Variable) and is_sown(x))
        source = NnxSource(private, call_kwargs)
        state = dict(nnx.to_flat_state(nnx.state(private)))
        variables = [x if isinstance(x := state[path], nnx.Variable) else nnx.Variable(x) for path in source.paths]
    elif isinstance(model, linen.Module) and model.scope is not None:
        module, collections = model.unbind()
        state = traverse_util.flatten_dict(linen.meta.unbox(collections))
        held = {path: nnx.variable_type_from_name(path[0], allow_register=True)(x) for path, x in state.items()}
        held = {path: x for path, x in held.items() if not is_sown(x)}
        source, variables = LinenSource(module, list(held), call_kwargs), list(held.values())
    else:
        raise TypeError(
            f"quantize_model: got a {type(model).__name__}. Expected an NNX module, or a Linen module bound to "
            "its variables, as in module.bind(variables)."
        )
    for path, variable in zip(source.paths, variables):
        if not jax.tree_util.all_leaves([variable.get_raw_value()]):
            raise TypeError(
                f"quantize_model: the variable {'/'.join(map(str, path))!r} holds a "
                f"{type(variable.get_raw_value()).__name__} of arrays. Give each array a variable of its own."
            )
    # A training step may donate its buffers, which must not be the float model's. Raw values, since the model's own
    # code applies whatever a variable does when it is read.
    return source, [x.replace(jax.device_put(x.get_raw_value(), may_alias=False)) for x in variables]
