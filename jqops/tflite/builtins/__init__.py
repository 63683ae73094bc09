"""The builtin operators, a family to a file, each read and written side by side."""

from . import (
    activations,
    convolution,
    elementwise,
    gather,
    joining,
    matmul,
    pooling,
    quantization,
    reduction,
    resize,
    shapes,
    slicing,
    softmax,
    tables,
    transposed,
)

_FAMILIES = [
    module.FAMILY
    for module in (
        activations,
        convolution,
        elementwise,
        gather,
        joining,
        matmul,
        pooling,
        quantization,
        reduction,
        resize,
        shapes,
        slicing,
        softmax,
        tables,
        transposed,
    )
]
READ = {code: read for family in _FAMILIES for code, read in family.read.items()}
SAVE = {kind: rules for family in _FAMILIES for kind, rules in family.save.items()}
