"""What a .tflite file holds, as plain data. It needs no TFLite package."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from .._core.operator import Shape

# The schema's numbers for fused activations, for paddings, and for the type int32.
ACTIVATIONS = (None, "relu", "relu_n1_to_1", "relu6")
PADDINGS = ("SAME", "VALID")
SCHEMA_INT32 = 2


@dataclasses.dataclass
class FileTensor:
    name: str
    shape: Shape
    # The schema's name in lower case, which for most types is NumPy's.
    dtype: str
    # Vectors, as in the file; None for a plain tensor.
    scale: np.ndarray | None = None
    zero_point: np.ndarray | None = None
    axis: int = 0
    data: np.ndarray | None = None
    # Where its shape signature has −1: the axes that LiteRT lets a caller resize.
    open_axes: tuple[int, ...] = ()


@dataclasses.dataclass
class FileOperator:
    # A builtin's name, as "CONV_2D"; for others, "CUSTOM" and their own name.
    code: str
    # Indices of tensors; −1 is an omitted operand.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    # Fields of the builtin options, spelled as in the schema's Python classes.
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The name of the graph node that it was written for.
    node: str = ""
    # For writing: the schema's name for the options, less "Options", and the builtin's version.
    options_table: str | None = None
    version: int = 1
    # Whether it stands for itself and a guard that keeps from it the data on which it would fail.
    guarded: bool = False


class Signature(NamedTuple):
    key: str
    # Each name, with a position among the model's inputs or outputs.
    inputs: tuple[tuple[str, int], ...]
    outputs: tuple[tuple[str, int], ...]


class Extras(NamedTuple):
    """What a file holds beside its tensors and operators."""

    description: str = ""
    signatures: tuple[Signature, ...] = ()
    # Names and contents: of the metadata, and of the files zipped onto the end.
    metadata: tuple[tuple[str, bytes], ...] = ()
    files: tuple[tuple[str, bytes], ...] = ()
    # The keys of signatures that are for something else than this model's inputs and outputs.
    other_signatures: tuple[str, ...] = ()


@dataclasses.dataclass
class Model:
    tensors: list[FileTensor]
    operators: list[FileOperator]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    extras: Extras = dataclasses.field(default_factory=Extras)
