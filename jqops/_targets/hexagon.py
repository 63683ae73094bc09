"""Qualcomm's Hexagon DSPs, as TVM's operators compute on them."""

from .._arithmetic.fixed_point import Rounding
from .target import Formula, Target, each, names

_AVERAGES = "avg_pool2d global_avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d"

TARGET = Target(
    "hexagon",
    Rounding.HALF_UP,
    _operators=names(
        "quantize requantize concatenate",
        "dense batch_matmul conv2d conv_transpose2d",
        "add subtract multiply maximum minimum",
        "avg_pool2d max_pool2d global_avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d mean reduce_sum",
        "relu relu6 clip leaky_relu hard_swish sigmoid tanh lookup gelu exp rsqrt",
        "softmax log_softmax layer_norm resize_bilinear",
    ),
    _roundings=(("UPWARD", Rounding.HALF_UP), ("TONEAREST", Rounding.HALF_AWAY)),
    _formulas=(
        ("quantize", Formula.TRUNCATING),
        *each(Formula.INT16_MULTIPLIER, f"add subtract multiply {_AVERAGES}"),
        # QNN requantizes an accumulator whose scale is a float32 constant.
        *each(Formula.FLOAT32_PRODUCT, "conv2d conv_transpose2d dense batch_matmul"),
    ),
)
