"""What a .tflite file holds, as plain data. Other folders may read it, and it needs no TFLite package."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from .._core.operator import Shape

# The schema's numbers for fused activations, for paddings, and for the type int32.
ACTIVATIONS = (None, "relu", "relu_n1_to_1", "relu6")
PADDINGS = ("SAME", "VALID")
SCHEMA_INT32 = 2
PLAN = "OfflineMemoryAllocation"
NOT_FOR_VELA = "Vela 5.2 crashes on packed 4-bit weights, and compresses unpacked ones itself: use pack_int4=False."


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
    # Whether an operator keeps its state in it from one call to the next.
    is_variable: bool = False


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
    # The subgraphs after the first, where they were asked for.
    others: tuple[Model, ...] = ()

    @property
    def has_int4(self) -> bool:
        return any(tensor.dtype == "int4" for tensor in self.tensors)


class Operation:
    """An operator with its tensors at hand. An operand that it lacks is None."""

    def __init__(self, model: Model, operator: FileOperator) -> None:
        self.code, self.option = operator.code, operator.options.get
        self.y: Any = model.tensors[operator.outputs[0]] if operator.outputs else None
        self.inputs: list[Any] = [model.tensors[index] if index >= 0 else None for index in operator.inputs]
        operands = [self.inputs[2], self.inputs[1], *self.inputs[3:]] if self.code == "TRANSPOSE_CONV" else self.inputs
        operands = [*operands, None, None, None]
        self.x, self.kernel, self.bias = operands[:3]
        self.strides = self.option("strideH", 1), self.option("strideW", 1)
        self.dilation = self.option("dilationHFactor", 1), self.option("dilationWFactor", 1)

    @property
    def window(self) -> tuple[Any, ...]:
        return self.kernel.shape[1:3] if self.kernel else (self.option("filterHeight"), self.option("filterWidth"))

    @property
    def overhangs(self) -> list[int]:
        """By how much the windows reach past the input's height and width; negative if they leave some over."""
        axes = zip(self.x.shape[1:3], self.y.shape[1:3], self.window, self.strides, self.dilation)
        return [(count - 1) * stride + (taps - 1) * step + 1 - size for size, count, taps, stride, step in axes]

    def constant(self, position: int) -> list[int]:
        return np.ravel(self.inputs[position].data).tolist()
