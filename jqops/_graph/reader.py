"""Reads the operators back from the markers in a jaxpr."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util

from .._arrays.packed import Packed, relayout_p, unpacked
from .._arrays.qarray import QArray, assemble
from .._core.call import Call
from .._core.marker import marker_p
from .._core.operator import Operand, Operator
from .._ir.mapped import Mapped
from .._ops.shape import Reshape, Transpose
from .._util.deferred import Platform, deferred_p
from .._util.walk import CALLS, body_of, evaluate_equation, reordering, unrolled, walk
from .finite import required_by

_TRANSFORMS = re.compile(r"\w+\(|\)")  # as in "vmap(block)/conv"
_IDENTITIES = ("convert_element_type", "copy", "reshard", "stop_gradient")
_RESHAPES = {"reshape", "squeeze", "expand_dims", "broadcast_in_dim"}


@dataclasses.dataclass(frozen=True)
class Varying:
    """An input, or the result of a step: its index among the inputs followed by the steps."""

    index: int


@dataclasses.dataclass(frozen=True)
class _Foreign:
    """A value that plain JAX computed from an input. Harmless unless an operator or a result uses it."""

    equation: Any


@dataclasses.dataclass(frozen=True)
class Applied:
    """An operator that the function applied."""

    name: str
    op: Operator
    target: Any
    implementation: Any
    # (operands, out), whose leaves are constants or `Varying`.
    arguments: Any


class Reader:
    """Computes what is constant in a jaxpr, and lists the operators on the rest as `steps`."""

    def __init__(self, input_count: int) -> None:
        self.input_count = input_count
        self.steps: list[Applied] = []
        # For each weight that has to be finite, what to call it and whether it is.
        self.finite: list[tuple[str, Any]] = []

    def read(self, body: Any, arguments: Sequence[Any], scope: str = "") -> list[Any]:
        def visit(equation: Any, inputs: list[Any]) -> list[Any]:
            inner = _TRANSFORMS.sub("", str(equation.source_info.name_stack)).strip("/")
            return self._equation(equation, inputs, "/".join(filter(None, (scope, inner))))

        return walk(body, arguments, visit)[0]

    def _equation(self, equation: Any, inputs: list[Any], scope: str) -> list[Any]:
        primitive, params = equation.primitive, equation.params
        dependent = [x for x in inputs if isinstance(x, Varying | _Foreign)]
        if not dependent:
            if what := required_by(equation):
                self.finite.append((what, jnp.isfinite(inputs[0]).all()))
            return evaluate_equation(equation, inputs)
        if primitive is relayout_p:
            return [inputs[1]]  # a graph has only logical tensors
        if primitive is marker_p:
            return [self._marker(params["call"], params["mapped"], inputs[1:], scope)]
        if primitive.name in CALLS and _has_marker(equation):
            return self.read(body_of(equation), inputs, scope)
        if primitive is deferred_p and params["has_operators"]:
            whole = jax.make_jaxpr(functools.partial(params["function"], Platform()))
            return self.read(whole(*(atom.aval for atom in equation.invars)), inputs, scope)
        if primitive.name == "scan" and _has_marker(equation):
            return self._scan(equation, inputs, scope)
        if isinstance(x := inputs[0], Varying) and len(dependent) == len(equation.outvars) == 1:
            before, after = equation.invars[0].aval, equation.outvars[0].aval
            order = reordering(equation)
            unchanged = (before.shape, before.dtype) == (after.shape, after.dtype) and not order
            if unchanged and primitive.name in (*_IDENTITIES, *_RESHAPES):
                return [x]
            if jnp.issubdtype(before.dtype, jnp.floating):
                if primitive.name in _RESHAPES and before.size == after.size:
                    x = self._step(scope, Transpose(order), None, None, ((x,), None)) if order else x
                    return [self._step(scope, Reshape.to(after.shape), None, None, ((x,), None))]
                if primitive.name == "transpose":
                    return [self._step(scope, Transpose(tuple(params["permutation"])), None, None, ((x,), None))]
        first = next((x for x in dependent if isinstance(x, _Foreign)), _Foreign(equation))
        return [first] * len(equation.outvars)

    def _scan(self, equation: Any, inputs: list[Any], scope: str) -> list[Any]:
        """Unrolls a scan over constants, such as one over stacked layers."""
        foreign = _Foreign(equation)

        def row(x: Any, index: int) -> Any:
            return foreign if isinstance(x, Varying | _Foreign) else x[index]

        carry = unrolled(equation, inputs, lambda given: self.read(body_of(equation), given, scope), row)[0]
        return [*carry, *[foreign] * (len(equation.outvars) - len(carry))]

    def _marker(self, call: Call, mapped: Sequence[Sequence[Any]], traced: list[Any], scope: str) -> Any:
        context, operands = call.join(traced)
        op, operands = call.op, tuple(map(_logical, operands))
        for position, operand in enumerate(operands):
            self.require(operand, f"operand {position + 1} of {op.name}")
        self.require(assemble(None, context.out), f"the result of {op.name}")
        for out_axis, *axes in mapped:
            mapped_context, mapped_operands = call.join([_Axis(axis) for axis in axes])
            mapped_operands = tuple(getattr(x, "_physical", x) for x in mapped_operands)
            qparams = [mapped_context.out, *(x.qparams for x in mapped_operands if isinstance(x, QArray))]
            if any(_Axis.of(leaf) is not None for leaf in jax.tree.leaves(qparams)):
                raise ValueError(f"capture: {op.name} is under a vmap over its scales. Keep them out of the vmap.")
            op = Mapped(op, tuple(_Axis.of(getattr(x, "codes", x)) for x in mapped_operands), out_axis)
        return self._step(scope, op, context.target, context.implementation, (operands, context.out))

    def _step(self, scope: str, op: Operator, target: Any, implementation: Any, arguments: Any) -> Varying:
        self.steps.append(Applied(scope or op.name, op, target, implementation, arguments))
        return Varying(self.input_count + len(self.steps) - 1)

    def require(self, operand: Operand, role: str) -> None:
        """Raises unless `operand` is a constant, an input or an operator's result, with constant parameters."""
        if isinstance(operand, QArray):
            if any(isinstance(leaf, Varying | _Foreign) for leaf in jax.tree.leaves(operand.qparams)):
                raise ValueError(
                    f"capture: the scale or zero point of {role} depends on the input, and a graph has static "
                    "ranges. Call model.eval() first, or compute the parameters beforehand."
                )
            operand = operand.codes
        if isinstance(operand, _Foreign):
            where = source_info_util.summarize(operand.equation.source_info)
            raise ValueError(
                f"capture: {role} comes from the input through JAX's `{operand.equation.primitive.name}` at {where}, "
                "which is not a jqops operator. Use the operators there, call model.eval() if it is a layer in "
                "training mode, or convert a float model with jqops.nn.quantize_model."
            )


@dataclasses.dataclass(frozen=True)
class _Axis:
    axis: int | None

    @staticmethod
    def of(leaf: Any) -> int | None:
        return leaf.axis if isinstance(leaf, _Axis) else None


def _logical(x: Operand) -> Operand:
    """Packed data that depends on an input stands for the logical tensor already; a constant is unpacked."""
    return x._physical if isinstance(x, Packed) and isinstance(x._array, Varying | _Foreign) else unpacked(x)


def _has_marker(equation: Any) -> bool:
    bodies = core.jaxprs_in_params(equation.params)
    marks = equation.primitive in (marker_p, relayout_p) or equation.params.get("has_operators", False)
    return marks or any(_has_marker(inner) for body in bodies for inner in body.eqns)
