"""Quantization-aware Flax NNX models."""

from .._convert.accuracy import AccuracyWarning
from .._convert.report import Diagnosis
from .._convert.rules import Rule
from ._accuracy import diagnose, search_rules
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
    "Diagnosis",
    "GlobalAvgPool",
    "MaxPool",
    "Quantize",
    "QuantizedModel",
    "Range",
    "Rule",
    "diagnose",
    "freeze_batch_norm",
    "freeze_ranges",
    "from_graph",
    "quantize_model",
    "restore",
    "search_rules",
    "set_target",
]
