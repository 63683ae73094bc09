"""LiteRT's reference kernels, the legacy uint8 ones included."""

from .._arithmetic.fixed_point import Rounding
from .target import Formula, Runtime, Target, each, names

TARGET = Target(
    "litert",
    _operators=names(
        "quantize requantize concatenate",
        "dense batch_matmul conv2d conv_transpose2d",
        "add subtract multiply maximum minimum",
        "avg_pool2d max_pool2d global_avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d mean reduce_sum",
        "relu relu6 clip leaky_relu hard_swish sigmoid tanh lookup gelu exp rsqrt",
        "softmax log_softmax layer_norm resize_bilinear",
        "dilation2d grid_sample roi_align",
    ),
    _roundings=(("DOUBLE", Rounding.DOUBLE), ("SINGLE", Rounding.HALF_UP)),
    _formulas=(
        ("dense", Formula.DOUBLE),
        ("hard_swish", Formula.FLOAT32_RATIO),
        *each(Formula.FLOAT32_TABLE, "sigmoid tanh"),
        ("softmax", Formula.DOUBLE_TABLE),
        ("rsqrt/int16", Formula.COARSE_TABLE),
        *each(Formula.LEGACY_FLOAT, "concatenate/uint8 resize_bilinear/uint8"),
    ),
    _runtime=Runtime(
        uint8_kernels=True,
        gathers_any_type=True,
        bilinear_types=("int8", "uint8", "int16"),
        requantizes_in_steps=True,
        relu6_rescales=True,
        pads_with_zero_point=True,
        transpose_conv_reads_bias_type=True,
        power_of_two_kernels=True,
        per_channel_int4=True,
    ),
)
