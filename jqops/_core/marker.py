"""The trace that an operator leaves in a jaxpr for `capture` to read.

The marker is an identity on the operator's result that also names its operands. The arithmetic itself is
ordinary JAX beside it, so batching, sharding, export and fusion need no rules of ours.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._arithmetic.staging import is_traced
from .call import Call

marker_p = Primitive("jqops_operator")


def mark(result: jax.Array, call: Call, traced: Sequence[jax.Array]) -> jax.Array:
    """Records that `call`, on its `traced` leaves, gave `result`."""
    return marker_p.bind(result, *traced, call=call, mapped=()) if is_traced(result) else result


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    return marker_p.bind(*primals, **params), tangents[0]


def _batch(_: Any, values: Sequence[Any], axes: Sequence[Any], *, call: Call, mapped: tuple) -> tuple[Any, Any]:
    # `mapped` lists, innermost vmap first, the mapped axis of the result and of each traced leaf.
    if any(axis is not None for axis in axes):
        mapped = (*mapped, tuple(axes))
    return marker_p.bind(*values, call=call, mapped=mapped), axes[0]


marker_p.def_impl(lambda result, *_, **__: result)
marker_p.def_abstract_eval(lambda result, *_, **__: result)
mlir.register_lowering(marker_p, lambda _, result, *__, **___: [result])
ad.primitive_jvps[marker_p] = _jvp
batching.fancy_primitive_batchers[marker_p] = _batch
