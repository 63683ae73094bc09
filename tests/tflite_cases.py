"""What the tests of saving and loading share."""

import flatbuffers
import jax
import numpy as np
from ai_edge_litert import schema_py_generated as schema

import jqops as jq
from jqops import tflite
from tests import micro


def saved(graph, folder, **options):
    tflite.save(graph, folder / "saved.tflite", **options)
    return (folder / "saved.tflite").read_bytes()


def loaded(content, folder, **options):
    (folder / "given.tflite").write_bytes(content)
    return tflite.load(folder / "given.tflite", **options)


def parsed(content):
    return schema.ModelT.InitFromPackedBuf(content, 0)


def codes(results):
    """A graph's results as a list of NumPy arrays."""
    leaves = jax.tree.leaves(results, is_leaf=lambda x: isinstance(x, jq.QArray))
    return [np.asarray(getattr(y, "codes", y)) for y in leaves]


def run(content, inputs, outputs, target="tflite_micro"):
    if target == "litert":
        return micro.run_litert(content, *inputs)
    return micro.run_micro(content, *inputs, outputs=outputs)


def assert_same(actual, expected, names=None):
    assert len(actual) == len(expected)
    for name, a, b in zip(names or range(len(actual)), actual, expected):
        np.testing.assert_array_equal(a, b, f"in result {name}", strict=True)


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


class File:
    """A model as another converter might write it, built without jqops. Tensors are indices."""

    def __init__(self):
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[self.graph], buffers=[schema.BufferT()])
        self.fed = []
        self.rng = np.random.default_rng(0)

    def tensor(self, shape, dtype="int8", scale=None, zero_point=0, axis=0):
        tensor = schema.TensorT(shape=list(shape), name=f"t{len(self.graph.tensors)}")
        tensor.type = getattr(schema.TensorType, dtype.upper())
        if scale is not None:
            scale, zero_point = (x.tolist() for x in np.broadcast_arrays(np.atleast_1d(scale), zero_point))
            tensor.quantization = schema.QuantizationParametersT(
                scale=scale, zeroPoint=zero_point, quantizedDimension=axis
            )
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def random(self, shape, dtype):
        if dtype == "float32":
            return self.rng.normal(size=shape).astype(dtype)
        return self.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)

    def input(self, shape, dtype="int8", *quantization, data=None):
        self.fed.append(self.random(shape, dtype) if data is None else np.asarray(data, dtype))
        self.graph.inputs.append(self.tensor(shape, dtype, *quantization))
        return self.graph.inputs[-1]

    def constant(self, data, dtype="int32", *quantization):
        """`data` is the values, or a tuple that gives the shape of random ones."""
        data = self.random(data, dtype) if isinstance(data, tuple) else np.asarray(data, dtype)
        index = self.tensor(data.shape, dtype, *quantization)
        self.graph.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(data.tobytes(), np.uint8)))
        return index

    def apply(self, code, inputs, results, options=None, *, output=True, **fields):
        """Adds an operator, whose results are outputs of the model unless told otherwise."""
        outputs = np.atleast_1d(results).tolist()
        operator = schema.OperatorT(opcodeIndex=len(self.model.operatorCodes), inputs=inputs, outputs=outputs)
        if options:
            operator.builtinOptionsType, operator.builtinOptions = micro.options(options, **fields)
        number = getattr(schema.BuiltinOperator, code, schema.BuiltinOperator.CUSTOM)
        self.model.operatorCodes.append(
            schema.OperatorCodeT(deprecatedBuiltinCode=min(number, 127), builtinCode=number, customCode=code)
        )
        self.graph.operators.append(operator)
        self.graph.outputs += outputs * output
        return results

    @property
    def content(self):
        return packed(self.model)
