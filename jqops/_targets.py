"""Targets: data that tells the operators whose arithmetic to use."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any, TypeAlias

import numpy as np

from ._arithmetic.fixed_point import Rounding


class Formula(enum.Enum):
    """The ways in which a target's operator departs from TFLite Micro's, whose 31-bit multipliers come from doubles."""

    FLOAT32_PRODUCT = enum.auto()  # the two scales multiply in float32
    FLOAT32_PRODUCT_PER_TENSOR = enum.auto()  # likewise, unless the kernel's are per-channel
    FLOAT32_RATIO = enum.auto()  # the whole ratio of scales is worked out in float32
    DOUBLE = enum.auto()  # no multiplier: the accumulator is scaled in double
    INT16_MULTIPLIER = enum.auto()  # a 15-bit mantissa and a flooring shift, for 8-bit codes
    TRUNCATING = enum.auto()  # quantizes by a reciprocal, toward zero
    NEON_FLOAT = enum.auto()  # Arm Compute Library's float32 kernels, for 8-bit codes
    FLOAT32_TABLE = enum.auto()  # a table of the float function, worked out in float32
    DOUBLE_TABLE = enum.auto()  # likewise, in double
    COARSE_TABLE = enum.auto()  # interpolates a short table, which jqops does not model


def _private(default: Any) -> Any:
    return dataclasses.field(default=default, repr=False)


@dataclasses.dataclass(frozen=True)
class Target:
    """A device's arithmetic, from `get_target`. Wherever `target=` takes a name, it also takes one of these.

    Attributes:
        name: "tflite_micro", "litert", "ethos_u", "hexagon" or "acl".
        rounding: how a product with a multiplier loses its fraction: "double", "half_up", "half_away" or
            "truncate".
    """

    name: str
    rounding: Rounding = Rounding.DOUBLE
    # The rules that it offers, by its vendor's names for them.
    _roundings: tuple[tuple[str, Rounding], ...] = _private(())
    # Operators that round by a rule of their own unless the user chooses one.
    _own_roundings: tuple[tuple[str, Rounding], ...] = _private(())
    # By operator, or by "operator/dtype" for one type of result.
    _formulas: tuple[tuple[str, Formula], ...] = _private(())
    _lacks: frozenset[str] = _private(frozenset())

    def __post_init__(self) -> None:
        # With a known name and none of its data, it would silently compute as TFLite Micro does.
        if not self._roundings:
            raise TypeError(f"Target: cannot be made directly. Use jq.get_target({self.name!r}).")

    def _formula(self, operator: str, dtype: np.dtype) -> Formula | None:
        formulas = dict(self._formulas)
        return formulas.get(f"{operator}/{dtype}", formulas.get(operator))

    def _rounding_for(self, operator: str) -> Rounding:
        return dict(self._own_roundings).get(operator, self.rounding)


TargetLike: TypeAlias = str | Target


def _each(formula: Formula, operators: str) -> tuple[tuple[str, Formula], ...]:
    return tuple((operator, formula) for operator in operators.split())


DEFAULT_TARGET = "tflite_micro"
_TFLITE_ROUNDINGS = (("DOUBLE", Rounding.DOUBLE), ("SINGLE", Rounding.HALF_UP))
# jqops defines their integer arithmetic itself; no accelerator library has one to follow.
_SAMPLING = frozenset({"dilation2d", "grid_sample", "roi_align"})
_AVERAGES = "avg_pool2d global_avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d"

TARGETS = {
    target.name: target
    for target in (
        Target("tflite_micro", _roundings=_TFLITE_ROUNDINGS),
        Target(
            "litert",
            _roundings=_TFLITE_ROUNDINGS,
            _formulas=(
                ("dense", Formula.DOUBLE),
                ("hard_swish", Formula.FLOAT32_RATIO),
                *_each(Formula.FLOAT32_TABLE, "sigmoid tanh"),
                ("softmax", Formula.DOUBLE_TABLE),
                ("rsqrt/int16", Formula.COARSE_TABLE),
            ),
        ),
        Target(
            "ethos_u",
            _roundings=(
                ("TFL", Rounding.DOUBLE),
                ("NATURAL", Rounding.HALF_UP),
                ("TRUNCATE", Rounding.TRUNCATE),
            ),
            _own_roundings=(("reduce_sum", Rounding.HALF_UP),),
            _formulas=(
                *_each(Formula.FLOAT32_RATIO, "multiply relu relu6 leaky_relu"),
                *_each(Formula.FLOAT32_PRODUCT_PER_TENSOR, "dense batch_matmul"),
                *_each(Formula.FLOAT32_PRODUCT, "conv2d/uint8 conv_transpose2d/uint8 dense/uint8"),
                *_each(Formula.DOUBLE_TABLE, "sigmoid tanh"),
            ),
            _lacks=_SAMPLING,
        ),
        Target(
            "hexagon",
            Rounding.HALF_UP,
            _roundings=(("UPWARD", Rounding.HALF_UP), ("TONEAREST", Rounding.HALF_AWAY)),
            _formulas=(
                ("quantize", Formula.TRUNCATING),
                *_each(Formula.INT16_MULTIPLIER, f"add subtract multiply {_AVERAGES}"),
                # QNN requantizes an accumulator whose scale is a float32 constant.
                *_each(Formula.FLOAT32_PRODUCT, "conv2d conv_transpose2d dense batch_matmul"),
            ),
            _lacks=_SAMPLING,
        ),
        Target(
            "acl",
            _roundings=_TFLITE_ROUNDINGS[:1],
            _formulas=(
                *_each(Formula.NEON_FLOAT, f"add {_AVERAGES}"),
                *_each(Formula.FLOAT32_RATIO, "conv2d dense"),
            ),
            # The library has most of these, but TVM's runtime calls none and their arithmetic is not modelled.
            _lacks=_SAMPLING.union(
                ("subtract", "multiply", "batch_matmul", "conv_transpose2d", "reduce_sum", "resize_bilinear"),
                ("softmax", "log_softmax", "sigmoid", "tanh", "hard_swish", "leaky_relu"),
            ),
        ),
    )
}


def get_target(target: TargetLike, *, rounding: str | None = None) -> Target:
    """Looks up a target by name, optionally with another of its rounding rules.

    Args:
        target: "tflite_micro", "litert", "ethos_u", "hexagon" or "acl".
        rounding: "DOUBLE" or "SINGLE" for TFLite; "TFL", "NATURAL" or "TRUNCATE" for Ethos-U; "UPWARD" or
            "TONEAREST" for Hexagon. The first is the default. Values of `Target.rounding` will do as well.

    >>> import jqops as jq
    >>> jq.get_target("ethos_u", rounding="NATURAL").rounding.value
    'half_up'
    """
    if not isinstance(target, Target):
        if not isinstance(target, str) or target not in TARGETS:
            raise ValueError(f"Unknown target {target!r}. Choose one of {', '.join(map(repr, TARGETS))}.")
        target = TARGETS[target]
    if rounding is None:
        return target
    for spelling, rule in target._roundings:
        if isinstance(rounding, str) and rounding.upper() in (spelling, rule.name):
            return dataclasses.replace(target, rounding=rule, _own_roundings=())
    offered = ", ".join(repr(spelling) for spelling, _ in target._roundings)
    raise ValueError(f"Target {target.name!r} has no rounding {rounding!r}. Choose one of {offered}.")
