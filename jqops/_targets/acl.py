"""Arm Compute Library, as TVM's runtime calls it."""

from .._arithmetic.fixed_point import Rounding
from .target import Formula, Target, each, names

_AVERAGES = "avg_pool2d global_avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d"

TARGET = Target(
    "acl",
    # The library has more, but TVM's runtime calls none of those, and their arithmetic is not modelled.
    _operators=names(
        "quantize requantize concatenate",
        "dense conv2d",
        "add maximum minimum",
        "avg_pool2d max_pool2d global_avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d mean",
        "relu relu6 clip lookup gelu exp rsqrt",
        "layer_norm",
    ),
    _roundings=(("DOUBLE", Rounding.DOUBLE),),
    _formulas=(*each(Formula.NEON_FLOAT, f"add {_AVERAGES}"), *each(Formula.FLOAT32_RATIO, "conv2d dense")),
    _one_scale=True,
)
