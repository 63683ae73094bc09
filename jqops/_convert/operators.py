"""The operators that only a converted model has. None is left once it runs on codes, but for a layer kept in float."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core.operator import Codes, Context, Operand, Operator, Shape
from .._ops.division import Quotient, quotient
from .._ops.elementwise import add
from .._ops.layer_norm import normalize
from .._ops.quantization import quantize
from .._ops.slicing import gather
from .._ops.softmax import log_softmax, softmax
from .terms import ELEMENTWISE, RESHAPES, Term

# What is added to a masked logit in integers. It saturates, far below the others.
PENALTY = -1024.0
# If one of these works along the leading axis, its result's shape shows it.
_TRANSPARENT = ELEMENTWISE | RESHAPES | {"dot_general", "slice", "stop_gradient", "transpose"}


def in_float(op: Operator, operands: Sequence[Any]) -> jax.Array:
    """The operator with nothing rounded."""
    given = [None if x is None else jnp.asarray(x) for x in operands]
    return op.meaning(*(given[:-1] if given[-1] is None else given))


class Composite(Operator):
    """Stands for a call of `function`, which applies other operators."""

    def function(self, *operands: Any, **options: Any) -> Operand:
        raise self.error("it has no integer form.")

    def meaning(self, *operands: Any) -> jax.Array:
        return self.function(*operands)

    def integer(self, context: Context, *operands: Any) -> Codes:
        return Codes(self.function(*operands, out=context.out, target=context.target).codes)


@dataclasses.dataclass(frozen=True)
class Input(Composite):
    # What the model calls it.
    label: str
    is_float: bool
    name = "input"

    def function(self, x: Any, **_: Any) -> Operand:
        return x


@dataclasses.dataclass(frozen=True)
class Integers(Composite):
    """Quantizes an input whose values are its own codes."""

    is_mask: bool
    given: np.dtype
    name = "integers"

    def function(self, x: Any, out: Any = None, **options: Any) -> Operand:
        return x.astype(jnp.float32) if out is None else quantize(x, out, **options)


@dataclasses.dataclass(frozen=True)
class Embed(Composite):
    """The rows of a constant table."""

    axis: int
    # The least and the greatest id, if the table holds a function of them and no others.
    ids: tuple[int, int] | None = None
    name = "embed"

    def function(self, table: Any, ids: Any, **_: Any) -> Operand:
        return gather(table, ids, self.axis)


class Affine(Composite):
    """x · scale + offset, with constants of x's rank. `fusion` leaves none."""

    name = "affine"

    def meaning(self, x: Any, scale: Any = None, offset: Any = None) -> jax.Array:
        x = x if scale is None else x * scale
        return x if offset is None else x + offset


@dataclasses.dataclass(frozen=True)
class Normalize(Composite):
    epsilon: float
    centered: bool
    name = "layer_norm"

    def function(self, x: Any, scale: Any, bias: Any = None, **options: Any) -> Operand:
        return normalize(x, scale, bias, epsilon=self.epsilon, centered=self.centered, **options)


@dataclasses.dataclass(frozen=True)
class Divide(Composite):
    quotient: Quotient
    name = "divide"

    def meaning(self, *operands: Any) -> jax.Array:
        a, b = jnp.broadcast_arrays(operands[0].astype(jnp.float32), operands[1])
        return a / b if self.quotient.power == 1 else a * jax.lax.rsqrt(b)

    def function(self, *operands: Any, **options: Any) -> Operand:
        return quotient(self.quotient, operands[0], operands[-1], **options)


@dataclasses.dataclass(frozen=True)
class Root(Divide):
    """√x, as x / √x."""

    quotient: Quotient = Quotient(0.5, signed=False)  # noqa: RUF009
    name = "sqrt"

    def meaning(self, x: Any) -> jax.Array:
        return jnp.sqrt(x)


@dataclasses.dataclass(frozen=True)
class AlongAxis(Composite):
    axis: int


class Probabilities(AlongAxis):
    name = "softmax"

    def function(self, x: Any, **options: Any) -> Operand:
        return softmax(x, self.axis, **options)


class LogProbabilities(AlongAxis):
    name = "log_softmax"

    def function(self, x: Any, **options: Any) -> Operand:
        return log_softmax(x, self.axis, **options)


@dataclasses.dataclass(frozen=True)
class MaskLogits(Composite):
    """Adds `PENALTY` or zero to each logit of a softmax along `axis`."""

    axis: int
    name = "mask"

    def meaning(self, *operands: Any) -> jax.Array:
        logits, penalty = jnp.broadcast_arrays(*operands)
        return jnp.where(penalty < 0, np.float32(PENALTY), logits)  # the sum of codes saturates, and so is the same

    def function(self, *operands: Any, **options: Any) -> Operand:
        return add(*operands, **options)


class Identity(Composite):
    """Gives its first operand, but for what it does in training. This one is where a BatchNorm measures."""

    name = "measure"

    def meaning(self, x: Any, *_: Any) -> jax.Array:
        return x


class StopGradient(Identity):
    name = "stop_gradient"


@dataclasses.dataclass(frozen=True)
class Dropout(Identity):
    rate: float
    shared_axes: tuple[int, ...]
    name = "dropout"


@dataclasses.dataclass(frozen=True)
class Guided(Identity):
    """Has the gradient of `term`, a function of all its operands."""

    term: Term
    name = "guided"


@dataclasses.dataclass(frozen=True)
class FloatPrimitive(Composite):
    """One primitive of a layer that a rule keeps in float. A captured graph runs it; no file can."""

    primitive: str
    compute: Callable[..., jax.Array] = dataclasses.field(repr=False)
    params: Mapping[str, Any] = dataclasses.field(compare=False, repr=False)
    name = "float"
    rounds = False

    @staticmethod
    def of(term: Term) -> FloatPrimitive:
        """Without the term's operands and tracebacks, which would keep a graph from being pickled."""
        return FloatPrimitive(term.op, term.compute, term.params)

    def meaning(self, *operands: jax.Array) -> jax.Array:
        result = self.compute(*operands)
        return result.astype(jnp.float32) if jnp.issubdtype(result.dtype, jnp.floating) else result

    def mixes_examples(self, *shapes: Shape | None) -> bool:
        op, params = self.primitive, self.params
        if op in _TRANSPARENT or (op == "gather" and shapes[0] is None):
            return False
        if op == "conv_general_dilated":
            return params["dimension_numbers"].lhs_spec[0] != 0
        if "window_dimensions" in params:
            return params["window_dimensions"][0] != 1
        # A primitive that does not name its axes may work along any.
        axes = next((params[key] for key in ("axis", "axes", "dimension", "dimensions") if key in params), 0)
        return 0 in np.ravel(axes)
