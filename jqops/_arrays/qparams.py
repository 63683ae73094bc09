"""Quantization parameters: the affine map between integer codes and real numbers."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from .._arithmetic.floats import divide, round_half_away, to_int32, unfused
from .._arithmetic.staging import Value, array_module, is_traced, staged

CODE_DTYPES = tuple(np.dtype(name) for name in ("int8", "uint8", "int16", "int32"))
SMALLEST_SCALE = np.finfo(np.float32).tiny  # XLA flushes anything smaller to zero


class Format(NamedTuple):
    dtype: np.dtype
    axis: int | None
    bits: int
    narrow: bool


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)
class QParams:
    """How codes map to reals: real = scale · (code − zero_point).

    A pytree whose leaves are the scale and the zero point; either may be traced.

    Args:
        scale: a positive float32, or one for each index of `axis`.
        zero_point: the code of real zero, or one for each index of `axis`.
        dtype: the type of the codes: int8, uint8, int16 or int32. An int32 result also saturates 2^31 codes
            away from its zero point.
        axis: the channel axis of per-channel parameters.
        bits: use only this many bits of `dtype`, as for 4-bit weights.
        narrow: leave out the lowest code, so that int8 spans ±127.

    >>> import jqops as jq
    >>> weights = jq.QParams(0.1, bits=4, narrow=True)
    >>> weights.qmin, weights.qmax
    (-7, 7)
    """

    scale: Value
    zero_point: Value
    dtype: np.dtype
    axis: int | None
    bits: int
    narrow: bool

    def __init__(
        self,
        scale: Any,
        zero_point: Any = 0,
        dtype: DTypeLike = jnp.int8,
        axis: int | None = None,
        *,
        bits: int | None = None,
        narrow: bool = False,
    ) -> None:
        form = _checked_format(dtype, axis, bits, narrow)
        scale, zero_point = _checked_scale(scale), _checked_zero_point(zero_point, form)
        lengths = {value.shape for value in (scale, zero_point) if value.ndim}
        if lengths and (axis is None or len(lengths) > 1 or max(scale.ndim, zero_point.ndim) > 1):
            raise ValueError(
                f"QParams: got a scale of shape {scale.shape} and a zero point of shape {zero_point.shape} "
                f"with axis={axis}. Expected scalars of shape (), or vectors of one length, shape (channels,), "
                "together with the channel axis, as in axis=-1."
            )
        self._fill(scale, zero_point, form if lengths else form._replace(axis=None))

    @classmethod
    def from_range(
        cls,
        low: ArrayLike,
        high: ArrayLike,
        *,
        dtype: DTypeLike = jnp.int8,
        symmetric: bool = False,
        axis: int | None = None,
        bits: int | None = None,
    ) -> QParams:
        """Parameters that cover [low, high], widened to hold zero exactly.

        Symmetric parameters put zero at the middle code; in int8 they are narrow, as TFLite wants of
        weights. A range of zero width is taken to be one unit wide.

        >>> import jqops as jq
        >>> jq.QParams.from_range(0.0, 2.55)
        QParams(scale=0.01, zero_point=-128, dtype=int8)
        """
        form = _checked_format(dtype, axis, bits, narrow=False)
        form = form._replace(narrow=symmetric and form.dtype == np.int8)
        qmin, qmax = _code_range(form)
        lows, highs = staged(low, np.float32), staged(high, np.float32)
        xp = array_module(lows, highs)
        if xp is np and not np.all(np.isfinite(lows) & np.isfinite(highs) & (lows <= highs)):
            raise ValueError(
                f"QParams.from_range: got low={lows} and high={highs}. Expected finite bounds with low <= high; "
                "look for NaN or infinity in the data they were measured on."
            )
        lows, highs = unfused(xp.minimum(lows, 0)), unfused(xp.maximum(highs, 0))
        middle = (qmin + qmax + 1) // 2
        width, steps = (xp.maximum(-lows, highs), qmax - middle) if symmetric else (highs - lows, qmax - qmin)
        scale = xp.maximum(divide(xp.where(width > 0, width, np.float32(1)), steps), SMALLEST_SCALE)
        zero_point: Value = middle
        if not symmetric:
            zero_point = xp.clip(to_int32(round_half_away(np.float32(qmin) - divide(lows, scale))), qmin, qmax)
        return cls(scale, zero_point, form.dtype, axis, bits=form.bits, narrow=form.narrow)

    @property
    def qmin(self) -> int:
        """The lowest code."""
        return _code_range(self._format)[0]

    @property
    def qmax(self) -> int:
        """The highest code."""
        return _code_range(self._format)[1]

    def replace(self, **changes: Any) -> QParams:
        """A copy with some of the constructor's arguments changed."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        if "dtype" in changes:
            fields["bits"] = None
        return QParams(**(fields | changes))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QParams) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        text = f"scale={_brief(self.scale)}, zero_point={_brief(self.zero_point)}, dtype={self.dtype}"
        text += "" if self.axis is None else f", axis={self.axis}"
        text += "" if self.bits == 8 * self.dtype.itemsize else f", bits={self.bits}"
        return f"QParams({text}{', narrow=True' if self.narrow else ''})"

    def tree_flatten_with_keys(self) -> tuple[tuple[Any, ...], Format]:
        key = jax.tree_util.GetAttrKey
        return ((key("scale"), self.scale), (key("zero_point"), self.zero_point)), self._format

    @classmethod
    def tree_unflatten(cls, form: Format, leaves: Any) -> QParams:
        qparams = object.__new__(cls)
        qparams._fill(leaves[0], leaves[1], form)
        return qparams

    @property
    def _format(self) -> Format:
        return Format(self.dtype, self.axis, self.bits, self.narrow)

    def _fill(self, scale: Value, zero_point: Value, form: Format) -> None:
        self.__dict__.update(form._asdict(), scale=scale, zero_point=zero_point)

    def _key(self) -> Hashable:
        """Concrete values compare by content, tracers by identity."""
        leaves = (self.scale, self.zero_point)
        return self._format, *(id(x) if is_traced(x) else (np.shape(x), np.asarray(x).tobytes()) for x in leaves)


def aligned(qparams: QParams, ndim: int) -> tuple[Value, Value]:
    """The scale and the zero point, shaped to broadcast against an array of rank `ndim`.

    `vmap` and `scan` stack parameters along with their codes; such axes line up with the leading ones.
    """

    def align(value: Value) -> Value:
        if value.ndim == 0:
            return value
        shape = [*value.shape[:stacked], *[1] * (ndim - stacked)]
        if qparams.axis is not None and value.ndim > stacked:
            shape[qparams.axis + stacked if qparams.axis >= 0 else qparams.axis] = value.shape[-1]
        return value.reshape(shape)

    scale, zero_point = staged(qparams.scale), staged(qparams.zero_point)
    stacked = max(scale.ndim, zero_point.ndim) - (qparams.axis is not None)
    return align(scale), align(zero_point)


def reach(qparams: QParams) -> int:
    """The largest |code − zero_point| that an array of this type can hold."""
    limits = np.iinfo(qparams.dtype)
    if is_traced(qparams.zero_point):
        return max(qparams.qmax - limits.min, limits.max - qparams.qmin)
    zero_point = np.asarray(qparams.zero_point)
    return max(
        int(zero_point.max(initial=limits.min)) - limits.min,
        limits.max - int(zero_point.min(initial=limits.max)),
    )


def check_fits(who: str, qparams: QParams, shape: tuple[int, ...]) -> None:
    """Raises unless `qparams` is a QParams with one value for each channel of an array of `shape`."""
    if not isinstance(qparams, QParams):
        raise TypeError(f"{who}: expected a jq.QParams, got {type(qparams).__name__}. Write jq.QParams(scale).")
    if qparams.axis is None:
        return
    received = max(np.shape(qparams.scale), np.shape(qparams.zero_point), key=len)
    inner = shape[len(received) - 1 :]
    if not -len(inner) <= qparams.axis < len(inner):
        raise ValueError(
            f"{who}: the parameters have axis={qparams.axis}, but the {qparams.dtype} array has shape {shape}. "
            f"Expected an axis in [{-len(inner)}, {len(inner)})."
        )
    if received[-1] != inner[qparams.axis]:
        raise ValueError(
            f"{who}: expected a float32 scale and an int32 zero point of shape () or ({inner[qparams.axis]},) "
            f"along axis {qparams.axis} of the {qparams.dtype} array of shape {shape}, got shape {received}. "
            "Give one value for each channel, or name the right axis."
        )


def _code_range(form: Format) -> tuple[int, int]:
    lowest = 0 if form.dtype.kind == "u" else -(1 << (form.bits - 1))
    return lowest + form.narrow, lowest + (1 << form.bits) - 1


def _checked_format(dtype: DTypeLike, axis: int | None, bits: int | None, narrow: bool) -> Format:
    code_dtype = np.dtype(dtype)
    if code_dtype not in CODE_DTYPES:
        raise TypeError(
            f"QParams: dtype {code_dtype} cannot hold codes. Use int8, uint8, int16 or int32, "
            "with bits=4 or the like for a narrower range."
        )
    width = 8 * code_dtype.itemsize
    if bits is not None and not (isinstance(bits, numbers.Integral) and 2 <= bits <= width):
        raise ValueError(f"QParams: got bits={bits!r}. Expected an integer from 2 to {width} for {code_dtype}.")
    if axis is not None and not isinstance(axis, numbers.Integral):
        raise TypeError(f"QParams: got axis={axis!r}. Expected one integer, or None for per-tensor parameters.")
    return Format(code_dtype, None if axis is None else int(axis), int(bits or width), bool(narrow))


def _checked_scale(scale: Any) -> Value:
    with np.errstate(over="ignore"):
        value = staged(scale, np.float32)
    if not is_traced(value) and not np.all(good := np.isfinite(value) & (value >= SMALLEST_SCALE)):
        where = f" at index {np.argmin(good)}" if value.ndim else ""
        raise ValueError(
            f"QParams: got scale {np.ravel(scale)[np.argmin(good)]}{where}. A scale must be a positive, finite "
            f"float32 (at least {SMALLEST_SCALE:.3g}); QParams.from_range gives one even for all-zero data."
        )
    return value.copy() if isinstance(value, np.ndarray) else value


def _checked_zero_point(zero_point: Any, form: Format) -> Value:
    value = staged(zero_point)
    if not jnp.issubdtype(value.dtype, jnp.integer) and (is_traced(value) or np.any(value != np.round(value))):
        raise TypeError(
            f"QParams: got zero point {_brief(value)} of dtype {value.dtype}. Expected integers (int32); "
            "round it and cast it first."
        )
    qmin, qmax = _code_range(form)
    if not is_traced(value) and np.any(bad := (value < qmin) | (value > qmax)):
        raise ValueError(
            f"QParams: zero point {value.ravel()[np.argmax(bad)]} is outside [{qmin}, {qmax}], the codes of "
            f"{form.bits}-bit {form.dtype}. Pick one in that range, or another dtype."
        )
    return value.astype(np.int32)


def _brief(value: Value) -> str:
    if is_traced(value) or not hasattr(value, "dtype"):
        return repr(value)
    array = np.asarray(value)
    return str(array[()]) if array.ndim == 0 else np.array2string(array, separator=", ", threshold=6)
