"""The last stage of every NPU block: rounding, the activation and the output's layout."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import layouts
from .._arithmetic.staging import is_traced
from .._arithmetic.tables import every_code, take_by_code
from .._arrays.qarray import QArray, assemble
from .._arrays.qparams import QParams
from .._core.apply import apply
from .._core.operator import EIGHT_BIT, Codes, Context, Operand, Operator
from .._ops.activations import clip
from .._ops.lookup import Interpolation, Lookup, lookup
from .._ops.sigmoid import sigmoid, tanh
from .._targets import Target, get_target

TARGET = get_target("ethos_u")
_TABLES = ("TANH", "SIGMOID", "LUT")


def choice(who: str, option: str, value: Any, choices: Sequence[str]) -> str:
    """One of the NPU's names, in any case. None stands for "NONE"."""
    name = "NONE" if value is None else value.upper() if isinstance(value, str) else None
    if name is None or name not in choices:
        raise ValueError(f"{who}: got {option}={value!r}. Choose one of {', '.join(map(repr, choices))}.")
    return name


@dataclasses.dataclass(frozen=True)
class Output:
    who: str
    out: QParams | None
    activation: Any
    clip: Any
    lut: Any
    table_input: QParams | None
    rounding: str | None
    layout: str

    def __post_init__(self) -> None:
        activation = choice(self.who, "activation", self.activation, ("NONE", "CLIP", *_TABLES))
        self.__dict__.update(activation=activation, layout=choice(self.who, "layout", self.layout, ("NHWC", "NHCWB16")))
        if self.rounding is not None:
            self.__dict__["rounding"] = choice(self.who, "rounding", self.rounding, ("TFL", "TRUNCATE", "NATURAL"))
        for option, name in (("clip", "CLIP"), ("lut", "LUT")):
            if (getattr(self, option) is None) == (activation == name):
                raise ValueError(
                    f"{self.who}: {option}= goes with activation={name!r}, but activation is {activation!r} and "
                    f"{option} is {'missing' if activation == name else 'given'}. Give both or neither."
                )
        if self.clip is not None and not (isinstance(self.clip, Sequence | np.ndarray) and len(self.clip) == 2):
            raise ValueError(f"{self.who}: got clip={self.clip!r}. Expected the real bounds (low, high).")
        if self.table_input is not None and activation not in _TABLES:
            raise ValueError(
                f"{self.who}: got table_input with activation={activation!r}, which is no table. Use out= instead."
            )

    @property
    def target(self) -> Target:
        return get_target(TARGET, rounding=None if self.rounding == "TFL" else self.rounding)

    def rescales_to(self, x: Operand, *, required: bool = False) -> QParams | None:
        """The parameters of the block's result before the activation; None leaves them to the operator."""
        if self.activation not in _TABLES:
            return self.out
        if required and self.table_input is None and isinstance(x, QArray):
            raise TypeError(
                f"{self.who}: activation={self.activation!r} is a table of codes, so the result needs parameters "
                "before it as well as after. Pass table_input=jq.QParams(...)."
            )
        return self.table_input

    def finish(self, y: Operand) -> Any:
        if self.activation == "CLIP":
            if isinstance(y, QArray) and y.dtype == np.int32:
                raise TypeError(f"{self.who}: the NPU has no activations on int32 codes. Give a narrower `out`.")
            y = clip(y, *self.clip, target=TARGET)
        elif self.activation in _TABLES:
            y = self._tabulated(y)
        return layouts.unpack(y) if self.layout == "NHWC" else layouts.pack(y, self.layout)

    def _tabulated(self, y: Operand) -> Operand:
        y = layouts.unpack(y)
        if self.activation == "LUT":
            out = y.qparams if self.out is None and isinstance(y, QArray) else self.out
            return lookup(y, self.lut, out=out, target=TARGET) if callable(self.lut) else self._indexed(y, out)
        own: Callable[..., Operand] = tanh if self.activation == "TANH" else sigmoid
        result = own(y, target=TARGET)
        if self.out is None or (isinstance(result, QArray) and self.out == result.qparams):
            return result
        # One table goes straight to `out`, where the ordinary operator would round twice.
        return lookup(y, jnp.tanh if own is tanh else jax.nn.sigmoid, out=self.out, target=TARGET)

    def _indexed(self, y: Operand, out: Any) -> Operand:
        if not isinstance(y, QArray) or y.dtype not in EIGHT_BIT or np.shape(self.lut) != (256,):
            raise ValueError(
                f"{self.who}: got a lut of shape {np.shape(self.lut)} for {y.dtype} values. A table has 256 codes "
                "and serves 8-bit codes; for anything else give a function."
            )
        table = QArray(self.lut, out)
        if is_traced(y.qparams, table):
            knots = assemble(every_code(y.dtype).astype(y.dtype), y.qparams)
            return apply(TracedTable(), y, *jax.lax.stop_gradient((table, knots)), out=out, target=TARGET)
        return apply(Lookup(Interpolation.of(y.qparams, table)), y, table, out=out, target=TARGET)


@dataclasses.dataclass(frozen=True)
class TracedTable(Operator):
    """`Lookup(Interpolation(...))` for parameters that are traced, and so must be operands."""

    name = "ethos_u.lut"
    rounds = False

    def meaning(self, x: jax.Array, table: jax.Array, knots: jax.Array) -> jax.Array:
        return jnp.interp(x, knots, table)

    def integer(self, context: Context, x: QArray, table: QArray, knots: QArray) -> Codes:
        return Codes(take_by_code(table.codes, x.codes))
