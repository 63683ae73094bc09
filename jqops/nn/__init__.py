"""Quantization-aware Flax NNX models."""

from .._convert.accuracy import AccuracyWarning
from .._convert.rules import Rule
from ._checkpoints import restore
from ._graph_model import from_graph
from ._layers import (
    Add,
    AvgPool,
    Conv,
    Dense,
    GlobalAvgPool,
    MaxPool,
    Quantize,
    freeze_batch_norm,
    freeze_ranges,
    set_target,
)
from ._quantized_model import QuantizedModel, quantize_model
from ._ranges import Range

__all__ = [
    "AccuracyWarning",
    "Add",
    "AvgPool",
    "Conv",
    "Dense",
    "GlobalAvgPool",
    "MaxPool",
    "Quantize",
    "QuantizedModel",
    "Range",
    "Rule",
    "freeze_batch_norm",
    "freeze_ranges",
    "from_graph",
    "quantize_model",
    "restore",
    "set_target",
]
