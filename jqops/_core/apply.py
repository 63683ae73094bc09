"""Applies an operator: the checks that all share, then the float meaning or the integer forward."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arithmetic.staging import is_traced
from .._arrays.packed import holding, packed, unpacked
from .._arrays.qarray import QArray, assemble, carrier_of
from .._arrays.qparams import QParams, check_fits
from .._targets import DEFAULT_TARGET, TargetLike, get_target
from .._util.deferred import Platform
from .backend import check_implementation
from .blocked import leading_blocking, logical_type, on_physical_data
from .call import Call
from .gradient import frozen, integer_forward, real, with_gradient, without_gradient
from .marker import mark
from .operator import Context, Operand, Operator, as_operand
from .tiles import Tiles, wants_pallas


def apply(
    op: Operator,
    *operands: Operand,
    out: QParams | None = None,
    target: TargetLike = DEFAULT_TARGET,
    implementation: str | Tiles | None = None,
    platform: Platform | None = None,
) -> Any:
    """The result of `op`: a QArray for QArrays, its float meaning for plain arrays."""
    operands = tuple(as_operand(op.name, x, keep_packed=True, optional=at > 1) for at, x in enumerate(operands))
    context = checked_context(op, [*map(logical_type, operands)], out, target, implementation)
    context = dataclasses.replace(context, platform=platform) if platform else context
    blocking = leading_blocking(op, operands)
    if blocking and (direct := on_physical_data(op, context, operands, blocking)):
        result = _marked(op, context, operands, *_compute(direct[0], context, direct[1], out is None))
        return result if direct[0].result is None else holding(result, direct[0].result)
    operands = tuple(map(unpacked, operands))
    result = _marked(op, context, operands, *_compute(op, context, operands, out is None))
    return packed(result, blocking) if blocking and op.elementwise else result


def _compute(op: Operator, context: Context, operands: Sequence[Operand], inherits: bool) -> tuple[Any, Any]:
    """The result's codes or values, and its carrier if it has one."""
    if context.out is None and (op.gives != "indices" or not _any_quantized(operands)):
        return op.meaning(*(None if x is None else jnp.asarray(real(x)) for x in operands)), None
    if op.gives == "codes" and _is_differentiable(operands):
        # Parameters that the result merely inherits get their gradient where they were first used.
        own = context.with_out(without_gradient(context.out)) if inherits else context
        array = with_gradient(op, own, operands)
        return array.codes, carrier_of(array)
    constants = without_gradient([*map(frozen, operands)])
    return integer_forward(op, context.with_out(without_gradient(context.out)), constants).codes, None


def _marked(op: Operator, context: Context, operands: Sequence[Operand], result: Any, carrier: Any) -> Any:
    constants = jax.tree.map(frozen, list(operands), is_leaf=lambda x: isinstance(x, QArray))
    result = mark(result, *Call.split(op, context, constants))
    return result if context.out is None else assemble(result, context.out, carrier)


def checked_context(
    op: Operator,
    operands: Sequence[Operand],
    out: Any,
    target: TargetLike,
    implementation: str | Tiles | None,
) -> Context:
    """Runs every check. The context's `out` is None if the result is a plain array."""
    context = Context(out, get_target(target), implementation)
    check_implementation(op.name, implementation)
    op.check_shapes(*(None if operand is None else operand.shape for operand in operands))
    if out is None and not _any_quantized(operands):
        if implementation not in (None, "xla"):
            kernels = "Pallas" if wants_pallas(implementation) else implementation
            raise op.error(
                f"the {kernels} kernels are integer kernels. Quantize the operands, or drop implementation=."
            )
        return context
    _check_operands(op, operands)
    if not op.runs_on(context.target):
        raise op.innermost.error(
            f"target {context.target.name!r} lacks this operator. Choose another target or operator."
        )
    if op.gives == "codes":
        out = _output_qparams(op, operands, out)
        shared = tuple(at for at, x in enumerate(operands) if isinstance(x, QArray) and x.qparams == out)
        context = dataclasses.replace(context, out=out, shared=shared)
    op.check_codes(context, *operands)
    return context


def _any_quantized(operands: Sequence[Operand]) -> bool:
    return any(isinstance(operand, QArray) for operand in operands)


def _is_differentiable(operands: Sequence[Operand]) -> bool:
    arrays = [x for x in operands if isinstance(x, QArray)]
    floats = [x for x in operands if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)]
    return not arrays or any(carrier_of(x) is not None for x in arrays) or is_traced(floats)


def _check_operands(op: Operator, operands: Sequence[Operand]) -> None:
    for position, operand in enumerate(operands):
        which = f"operand {position + 1}"
        if operand is None:
            continue
        if position in op.plain_operands:
            if isinstance(operand, QArray):
                raise TypeError(f"{op.name}: {which} must be a plain array, got a QArray. Dequantize it first.")
        elif not isinstance(operand, QArray):
            raise TypeError(
                f"{op.name}: {which} is a plain {operand.dtype} array of shape {operand.shape}, where a QArray is "
                "expected. Quantize it with jq.quantize; for the float meaning, pass only plain arrays and no `out`."
            )
        elif operand.dtype not in op.dtypes:
            raise TypeError(
                f"{op.name}: {which} has {operand.dtype} codes. Expected {', '.join(map(str, op.dtypes))}; "
                "convert it with jq.requantize."
            )
        elif not op.per_channel:
            require_per_tensor(op, which, operand.qparams)


def _output_qparams(op: Operator, operands: Sequence[Operand], out: QParams | None) -> QParams:
    if out is None and (out := op.default_out(*operands)) is None:
        raise TypeError(f"{op.name}: quantized operands need the result's parameters. Pass out=jq.QParams(...).")
    if not isinstance(out, QParams):
        check_fits(f"{op.name}: out", out, ())
    if not op.per_channel:
        require_per_tensor(op, "out", out)
    return out


def require_per_tensor(op: Operator, which: str, qparams: QParams) -> None:
    if qparams.axis is not None or np.ndim(qparams.scale) or np.ndim(qparams.zero_point):
        remedy = "Use per-tensor parameters, through jq.requantize if need be."
        if qparams.axis is None:
            remedy = "If vmap or scan stacked them, share them with out_axes=q.vmap_axes()."
        raise op.error(
            f"{which} must have a float32 scale and an int32 zero point of shape (), with axis=None. Got shapes "
            f"{np.shape(qparams.scale)} and {np.shape(qparams.zero_point)}, dtype {qparams.dtype}, "
            f"axis={qparams.axis}. {remedy}"
        )
