"""A jaxpr as one flat graph of terms, each of which knows its layer and its line of source."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import flax
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ..._arithmetic.floats import divide, unfused
from ..._graph.reader import reordering
from ..._ops.operator import Shape

RESHAPES = frozenset({"reshape", "squeeze", "expand_dims", "broadcast_in_dim"})
ELEMENTWISE = frozenset(
    """abs acos acosh add and asin asinh atan atan2 atanh cbrt ceil clamp convert_element_type cos cosh div eq erf
    erf_inv erfc exp exp2 expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg not
    or pow rem round rsqrt select_n sign sin sinh sqrt square sub tan tanh xor""".split()  # noqa: SIM905
)
_CALLS = {"jit", "pjit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"}
_IDENTITIES = {"copy", "copy_p", "name", "sharding_constraint", "reshard", "device_put", "optimization_barrier"}
_LONGEST_UNROLLED_SCAN = 128
_LAYER_SCOPE = re.compile(r"<layer (.*?)>")
_DROPOUT_NAME = "jqops dropout"
_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (jax.__file__, flax.__file__, os.path.dirname(__file__)))


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where in the user's model something is computed."""

    layer: str = ""
    # Innermost call first.
    tracebacks: tuple[Any, ...] = ()

    def error(self, message: str) -> ValueError:
        frames = (frame for traceback in self.tracebacks if traceback for frame in traceback.frames)
        frame = next((frame for frame in frames if not frame.file_name.startswith(_LIBRARIES)), None)
        where = f"layer {self.layer!r}" if self.layer else "the model's own __call__"
        where += "" if frame is None else f" ({frame.file_name}:{frame.line_num})"
        return ValueError(f"quantize_model: in {where}: {message}")

    def unsupported(self, what: str) -> ValueError:
        remedy = f"rules=[nn.Rule({self.layer!r}, keep_float=True)]"
        if not self.layer:
            remedy = "a Rule(path, keep_float=True), after moving it into a submodule"
        return self.error(f"cannot convert {what}. Write it another way, or leave it in float with {remedy}.")


@dataclasses.dataclass(eq=False, repr=False)
class Term:
    """One value: an "input", a "weight", a "literal", or the result of the primitive called `op`."""

    op: str
    inputs: tuple[Term, ...]
    shape: Shape
    dtype: Any
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    compute: Any = None
    origin: Origin = Origin()
    primitive: Any = None

    def __post_init__(self) -> None:
        # Whether it changes from call to call, and whether with the weights.
        self.varies: bool = self.op in ("input", "random_bits") or any(x.varies for x in self.inputs)
        self.learned: bool = self.op == "weight" or any(x.learned for x in self.inputs)
        self.repeated_axes: frozenset[int] = frozenset() if self.varies else _repeated_axes(self)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.floating)

    @property
    def is_fixed(self) -> bool:
        return not (self.varies or self.learned)

    @functools.cached_property
    def value(self) -> np.ndarray:
        """The value of a fixed term."""
        if self.op == "literal":
            return self.params["value"]
        if self.op == "convert_element_type":
            return self.inputs[0].value.astype(self.dtype)
        if self.op == "broadcast_in_dim":
            return np.broadcast_to(self.inputs[0].value.reshape(unbroadcast_shape(self)), self.shape)
        with jax.core.eval_context():
            return np.asarray(jax.jit(lambda: _evaluate(self))())

    @functools.cached_property
    def number(self) -> float | None:
        """The one number that a fixed term holds everywhere, if it does."""
        if not self.is_fixed or 0 in self.shape:
            return None
        if self.op in RESHAPES:
            return self.inputs[0].number
        first = self.value.flat[0]
        return float(first) if self.value.size == 1 or np.all(self.value == first) else None


def literal(value: Any, dtype: Any = np.float32) -> Term:
    array = np.asarray(value, dtype)
    return Term("literal", (), array.shape, array.dtype, {"value": array})


def derived(function: Callable[..., Any], shape: Sequence[int], *constants: Term) -> Term:
    """A float32 function of constants. It must work on NumPy and on JAX arrays."""
    if all(x.is_fixed for x in constants):
        return literal(function(*(x.value.astype(np.float32) for x in constants)))

    def compute(*values: Any) -> Any:
        return function(*(value.astype(np.float32) for value in values))

    return Term("derived", constants, tuple(shape), np.dtype(np.float32), compute=compute)


def reshaped(constant: Term, shape: Sequence[int]) -> Term:
    return constant if constant.shape == tuple(shape) else derived(lambda x: x.reshape(shape), shape, constant)


def unbroadcast_shape(term: Term) -> Shape:
    """The shape of a `broadcast_in_dim`'s operand, at the rank of its result."""
    sizes = dict(zip(term.params["broadcast_dimensions"], term.inputs[0].shape))
    return tuple(sizes.get(axis, 1) for axis in range(term.ndim))


def _repeated_axes(term: Term) -> frozenset[int]:
    """The axes along which a constant is the same whatever the weights are, as the batch axis is."""
    found = {axis for axis, size in enumerate(term.shape) if size == 1}
    if term.op == "broadcast_in_dim":
        kept = enumerate(term.params["broadcast_dimensions"])
        found = set(range(term.ndim)) - {axis for old, axis in kept if old not in term.inputs[0].repeated_axes}
    elif term.op == "tile":
        found |= {axis for axis, size in enumerate(term.inputs[0].shape) if size == 1}
    elif term.op in ELEMENTWISE:
        found |= set(range(term.ndim)).intersection(*(x.repeated_axes for x in term.inputs if x.ndim))
    elif term.op == "slice" or term.op == "split":
        found |= term.inputs[0].repeated_axes
    elif term.op == "dot_general" and term.params["dimension_numbers"][0][0] == (term.inputs[0].ndim - 1,):
        rows = () if term.params["dimension_numbers"][1][0] else range(term.inputs[0].ndim - 1)
        found |= term.inputs[0].repeated_axes.intersection(rows)
    return frozenset(found)


def compact(constant: Term, ndim: int) -> Term:
    """`constant` at rank `ndim`, with size 1 along the axes that merely repeat it."""
    if constant.number is not None:
        return literal(np.full((1,) * ndim, constant.number))
    shape = tuple(1 if axis in constant.repeated_axes else size for axis, size in enumerate(constant.shape))
    if shape != constant.shape:
        constant = derived(lambda x: x[tuple(map(slice, shape))], shape, constant)
    return reshaped(constant, (1,) * (ndim - len(shape)) + shape)


_Vertex = TypeVar("_Vertex")


def in_order(results: Iterable[_Vertex], inputs: Callable[[_Vertex], Iterable[_Vertex]]) -> list[_Vertex]:
    """All that `results` need, each after its inputs. Models are deeper than Python's stack."""
    order, seen = [], set()
    stack = [(result, False) for result in reversed(list(results))]
    while stack:
        vertex, ready = stack.pop()
        if ready:
            order.append(vertex)
        elif vertex not in seen:
            seen.add(vertex)
            stack += [(vertex, True), *((x, False) for x in reversed(list(inputs(vertex))))]
    return order


def _evaluate(result: Term) -> jax.Array:
    values: dict[Term, Any] = {}
    for term in in_order([result], lambda term: term.inputs):
        values[term] = term.value if term.op == "literal" else term.compute(*map(values.get, term.inputs))
    return values[result]


def constant_value(constant: Term, weights: Sequence[jax.Array], values: dict[Term, Any]) -> Any:
    """A function of the weights, with the same bits wherever it runs. `values` keeps what is already done.

    Every step is rounded by itself. A weight near a tie would otherwise get one code in training and another
    in the shipped file, depending on what XLA fused.
    """
    for term in in_order([constant], lambda term: () if term in values or term.is_fixed else term.inputs):
        if term in values:
            continue
        if term.is_fixed or term.op == "weight":
            values[term] = term.value if term.is_fixed else weights[term.params["index"]]
            continue
        operands = [values[x] for x in term.inputs]
        if term.op == "rsqrt":
            result = divide(1, unfused(jnp.sqrt(operands[0].astype(np.float32))))
        else:
            result = divide(*operands) if term.op == "div" and term.is_float else term.compute(*operands)
        values[term] = unfused(result.astype(np.float32)) if term.is_float and term.op not in RESHAPES else result
    return values[constant]


def layer_scope(path: str) -> Any:
    return jax.named_scope(f"<layer {path}>")


def dropout_name(rate: float, shared_axes: Iterable[int]) -> str:
    """The `checkpoint_name` that stands for a dropout in a jaxpr."""
    return ",".join(map(str, (_DROPOUT_NAME, float(rate), *shared_axes)))


def dropout(x: Term, rate: float, shared_axes: Iterable[int], origin: Origin) -> Term:
    params = {"rate": rate, "shared_axes": tuple(axis % x.ndim for axis in shared_axes)}
    return Term("dropout", (x,), x.shape, x.dtype, params, lambda x: x, origin)


class Flattener:
    """Inlines calls and unrolls scans.

    Args:
        after: may replace the result of each equation or call, given its name and its operands.
    """

    def __init__(self, after: Callable[[str, Sequence[Term], Term], Term]) -> None:
        self.after = after

    def read(self, body: Any, arguments: Sequence[Term], outer: Origin) -> list[Term]:
        jaxpr = getattr(body, "jaxpr", body)
        terms = dict(zip(jaxpr.invars, arguments))
        for variable, value in zip(jaxpr.constvars, getattr(body, "consts", ())):
            terms[variable] = Term("literal", (), variable.aval.shape, variable.aval.dtype, {"value": value})
            if not jnp.issubdtype(variable.aval.dtype, jax.dtypes.extended):
                terms[variable] = literal(value, variable.aval.dtype)

        def get(atom: Any) -> Term:
            kind = atom.aval
            return literal(atom.val, kind.dtype) if isinstance(atom, core.Literal) else terms[atom]

        for equation in jaxpr.eqns:
            layers = _LAYER_SCOPE.findall(str(equation.source_info.name_stack))
            origin = Origin((outer.layer, *layers)[-1], (equation.source_info.traceback, *outer.tracebacks))
            inputs, name = [*map(get, equation.invars)], equation.primitive.name
            results = self._equation(equation, inputs, origin)
            name = equation.params.get("name", name) if name in _CALLS else name
            terms.update(zip(equation.outvars, (self.after(name, inputs, y) for y in results)))
        return [*map(get, jaxpr.outvars)]

    def traced(self, function: Callable[..., Any], inputs: Sequence[Term], origin: Origin) -> list[Term]:
        types = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs)
        return self.read(jax.make_jaxpr(function)(*types), inputs, origin)

    def _equation(self, equation: Any, inputs: list[Term], origin: Origin) -> list[Term]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            return self.read(next(params[key] for key in ("jaxpr", "call_jaxpr") if key in params), inputs, origin)
        if name == "scan" and 0 < params["length"] <= _LONGEST_UNROLLED_SCAN:
            return self._scan(equation, inputs, origin)
        if name == "name" and params["name"].startswith(_DROPOUT_NAME):
            _, rate, *axes = params["name"].split(",")
            return [dropout(inputs[0], float(rate), map(int, axes), origin)]
        if order := reordering(equation):
            # Everything later takes reshapes and broadcasts to keep the order of the axes.
            shape, axes = equation.outvars[0].aval.shape, sorted(params.get("broadcast_dimensions", ()))
            rest = (lambda x: jax.lax.broadcast_in_dim(x, shape, axes)) if axes else (lambda x: x.reshape(shape))
            return self.traced(lambda x: rest(x.transpose(order)), inputs, origin)
        if name in _IDENTITIES or (equation.outvars and _changes_nothing(name, inputs, equation.outvars[0].aval)):
            return inputs

        # A program is traced once, and then runs under any mesh or none.
        params = {key: None if key in ("sharding", "out_sharding") else value for key, value in params.items()}
        # Conversions among float types were dropped above.
        dtypes = [atom.aval.dtype for atom in equation.invars]
        if name in ELEMENTWISE | RESHAPES and any(x.learned for x in inputs) and not any(x.varies for x in inputs):
            # XLA may skip a rounding to bfloat16 in one program and not in another, which would change a code.
            dtypes = [np.float32 if jnp.issubdtype(dtype, jnp.floating) else dtype for dtype in dtypes]

        def compute(position: int, *values: Any) -> Any:
            # Not `evaluate_equation`, which would bring back the equation's shardings and its context.
            primitive = equation.primitive
            typed = [x if x.dtype == dtype else x.astype(dtype) for x, dtype in zip(values, dtypes)]
            results = primitive.bind(*typed, **primitive.get_bind_params(params))
            return results[position] if primitive.multiple_results else results

        return [
            Term(name, tuple(inputs), y.aval.shape, y.aval.dtype, {**params, "position": at},
                 functools.partial(compute, at), origin, equation.primitive)
            for at, y in enumerate(equation.outvars)
        ]  # fmt: skip

    def _scan(self, equation: Any, inputs: list[Term], origin: Origin) -> list[Term]:
        body, direction = equation.params["jaxpr"], -1 if equation.params["reverse"] else 1
        inner = getattr(body, "jaxpr", body)
        end = len(inputs) - sum(x.ndim != atom.aval.ndim for x, atom in zip(inputs, inner.invars))
        carried = sum(a.aval.ndim == b.aval.ndim for a, b in zip(equation.outvars, inner.outvars))
        shared, carry, rows = inputs[: end - carried], inputs[end - carried : end], []
        for index in range(equation.params["length"])[::direction]:
            slices = self.traced(lambda *xs, at=index: [x[at] for x in xs], inputs[end:], origin)
            results = self.read(body, [*shared, *carry, *slices], origin)
            carry = results[:carried]
            rows.append(results[carried:])
        return carry + [self.traced(lambda *ys: jnp.stack(ys), ys[::direction], origin)[0] for ys in zip(*rows)]


def _changes_nothing(name: str, inputs: Sequence[Term], result: Any) -> bool:
    if name == "convert_element_type":
        (x,) = inputs
        kinds = (jnp.floating, jnp.signedinteger) if x.varies else (jnp.floating,)
        return x.dtype == result.dtype or any(
            jnp.issubdtype(x.dtype, kind) and jnp.issubdtype(result.dtype, kind) for kind in kinds
        )
    return name == "broadcast_in_dim" and inputs[0].shape == result.shape
