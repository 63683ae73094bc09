"""From a Model to the bytes of a file."""

from __future__ import annotations

import io
import zipfile
from typing import Any

import numpy as np

from ._schema import import_schema
from .model import FileOperator, FileTensor, Model

BUFFER_ALIGNMENT = 16


def pack(model: Model) -> bytes:
    schema = import_schema()
    import flatbuffers  # comes with the schema's package

    class AlignedBuffer(schema.BufferT):  # type: ignore[name-defined]
        def Pack(self, builder: Any) -> int:
            builder.Prep(BUFFER_ALIGNMENT, len(self.data))
            return super().Pack(builder)

    # Buffer 0 stands for no data. Equal data is stored once, whatever shapes and scales it comes with.
    stored: dict[bytes, int] = {b"": 0}
    tensors, extras = [_tensor(schema, tensor) for tensor in model.tensors], model.extras
    for table, tensor in zip(tensors, model.tensors):
        table.buffer = 0 if tensor.data is None else stored.setdefault(_bytes(tensor.data, tensor.dtype), len(stored))
    metadata = [
        schema.MetadataT(name=name, buffer=stored.setdefault(data, len(stored))) for name, data in extras.metadata
    ]
    buffers = [AlignedBuffer(data=np.frombuffer(data, np.uint8)) if data else schema.BufferT() for data in stored]

    opcodes: dict[tuple[str, int], int] = {}
    operators = [
        _operator(schema, operator, opcodes.setdefault((operator.code, operator.version), len(opcodes)))
        for operator in model.operators
    ]
    table = schema.ModelT(version=3, description=extras.description, buffers=buffers, operatorCodes=[])
    for code, needed in opcodes:
        number = getattr(schema.BuiltinOperator, code)
        table.operatorCodes.append(
            schema.OperatorCodeT(deprecatedBuiltinCode=min(number, 127), builtinCode=number, version=needed)
        )
    table.subgraphs = [
        schema.SubGraphT(tensors=tensors, inputs=model.inputs, outputs=model.outputs, operators=operators, name="main")
    ]
    table.metadata, table.signatureDefs = metadata or None, []
    for key, *sides in extras.signatures:
        inputs, outputs = (
            [schema.TensorMapT(name=name, tensorIndex=indices[position]) for name, position in side]
            for side, indices in zip(sides, (model.inputs, model.outputs))
        )
        table.signatureDefs.append(schema.SignatureDefT(inputs=inputs, outputs=outputs, signatureKey=key))
    builder = flatbuffers.Builder()
    builder.Finish(table.Pack(builder), b"TFL3")
    content = io.BytesIO(builder.Output())
    if extras.files:
        content.seek(0, io.SEEK_END)
        with zipfile.ZipFile(content, "w") as archive:
            for name, data in extras.files:  # stored, as the Task Library needs, and without today's date
                archive.writestr(zipfile.ZipInfo(name), data)
    return content.getvalue()


def _bytes(data: np.ndarray, dtype: str) -> bytes:
    if dtype != "int4":
        return data.tobytes()
    nibbles = np.pad(data.ravel().view(np.uint8) & 15, (0, data.size % 2))
    return (nibbles[::2] | nibbles[1::2] << 4).tobytes()


def _tensor(schema: Any, tensor: FileTensor) -> Any:
    table = schema.TensorT(shape=list(tensor.shape), name=tensor.name, hasRank=True)
    table.type = getattr(schema.TensorType, tensor.dtype.upper())
    if tensor.open_axes:
        table.shapeSignature = [-1 if axis in tensor.open_axes else size for axis, size in enumerate(tensor.shape)]
    if tensor.scale is not None:
        table.quantization = schema.QuantizationParametersT(
            scale=np.asarray(tensor.scale, np.float32),
            zeroPoint=np.asarray(tensor.zero_point, np.int64),
            quantizedDimension=tensor.axis,
        )
    return table


def _operator(schema: Any, operator: FileOperator, opcode: int) -> Any:
    table = schema.OperatorT(opcodeIndex=opcode, inputs=operator.inputs, outputs=operator.outputs)
    if name := operator.options_table:
        table.builtinOptionsType = getattr(schema.BuiltinOptions, f"{name}Options")
        table.builtinOptions = getattr(schema, f"{name}OptionsT")(**operator.options)
    return table
