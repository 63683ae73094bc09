"""What every operator promises, whatever it computes. Compiling is the cost, so checks share programs."""

import contextlib
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqops as jq
from jqops import layouts, tflite
from jqops._targets import TARGETS
from jqops.testing import check_grad
from tests import micro
from tests.operator_table import NOT_OPERATORS, TABLE, Data, N
from tests.support import slow

LAYOUTS = {2: "nc-1024c-2d", 3: "ncw-32c64w-2d", 4: "nhwc-8h8w32c-2d"}


def entries(condition=lambda entry: True):
    chosen = [entry for entry in TABLE if condition(entry)]
    cases = [pytest.param(e, id=e.name, marks=slow if e.name in ("layer_norm", "roi_align") else ()) for e in chosen]
    return pytest.mark.parametrize("entry", cases)


def is_qarray(x):
    return isinstance(x, jq.QArray | layouts.Packed)


def results(tree):
    """The QArrays and plain arrays of a result, unpacked."""
    leaves = jax.tree.leaves(tree, is_leaf=is_qarray)
    return [layouts.unpack(y) if isinstance(y, layouts.Packed) else y for y in leaves]


def data(x):
    return x.codes if isinstance(x, jq.QArray) else x


def all_data(tree):
    return [data(y) for y in results(tree)]


def holding(operands, arrays):
    """`operands` with other codes or values, and the same concrete parameters."""
    return [jq.QArray(a, x.qparams) if is_qarray(x) else a for x, a in zip(operands, arrays)]


def reals(x):
    """`dequantize` in NumPy, which compiles nothing. Per-channel parameters are along the last axis."""
    if not is_qarray(x):
        return np.asarray(x)
    steps = np.asarray(x.codes, np.int32) - np.asarray(x.qparams.zero_point)
    return steps.astype(np.float32) * np.asarray(x.qparams.scale)


def assert_same(actual, expected, what):
    assert len(actual) == len(expected), what
    for got, wanted in zip(actual, expected):
        if jnp.issubdtype(wanted.dtype, jnp.integer):
            np.testing.assert_array_equal(got, wanted, what, strict=True)
        else:  # floats may be fused differently
            np.testing.assert_allclose(got, wanted, 1e-5, 1e-6, err_msg=what, strict=True)


def assert_near_meaning(entry, result, meaning, out):
    for y, wanted in zip(results(result), results(meaning), strict=True):
        if is_qarray(y):
            qparams = y.qparams
            codes = np.round(np.asarray(wanted) / np.asarray(qparams.scale)) + np.asarray(qparams.zero_point)
            distance = np.abs(np.asarray(y.codes) - codes.clip(qparams.qmin, qparams.qmax)).max(initial=0)
            assert distance <= entry.error[y.dtype == np.int16], f"{y.dtype} codes are {distance} off"
            assert y.shape == wanted.shape and (out is None or y.dtype == out.dtype)
        else:
            np.testing.assert_allclose(y, wanted, 1e-5, out.scale if out else 1e-6, strict=True)


@contextlib.contextmanager
def strict(x64=False):
    with jax.enable_x64(x64), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


def test_every_public_operator_is_in_the_table():
    functions = {name for name, value in vars(jq).items() if inspect.isfunction(value)}
    assert functions - NOT_OPERATORS == {entry.operator for entry in TABLE}


def transformed(function, operands):
    """`function(*operands)` twice over, stacked, under `scan`, `checkpoint` and `vmap` at once."""

    def twice(x):
        axes = x.vmap_axes() if is_qarray(x) else 0
        stack = lambda axis, leaf: leaf if axis is None else jnp.stack([leaf, leaf])  # noqa: E731
        return jax.tree.map(stack, axes, x, is_leaf=lambda axis: axis is None), axes

    pairs, axes = zip(*map(twice, operands))

    def body(*_):
        return None, jax.vmap(function, axes)(*pairs)

    return jax.tree.map(lambda y: y[0], jax.lax.scan(jax.checkpoint(body), None, length=1)[1])


def captured(entry, operands, out):
    """The operator as a graph captured with one example, and the operands that are its inputs."""
    varying = [at for at, operand in enumerate(entry.operands) if operand.shape[0] is N]

    def function(*inputs):
        given = dict(zip(varying, inputs))
        return entry(*(given.get(at, x) for at, x in enumerate(operands)), out=out)

    inputs = [operands[at] for at in varying]
    return jq.capture(function, *holding(inputs, [data(x)[:1] for x in inputs])), varying


@entries()
def test_codes(entry, quick_compiles):
    """Every way of calling gives the same codes, and every type and length is close to the float meaning.

    The eager call has traced parameters and x64 off; the others have concrete ones and x64 on.
    """
    examples = [entry.example(dtype, batch=16) for dtype in (np.int8, np.uint8, np.int16)]
    examples.append(entry.example(batch=1, length=1))
    operands, out = examples[0]
    with strict():
        expected = [np.asarray(y) for y in all_data(entry(*operands, out=out))]
    # A graph leaves quantizing and dequantizing outside.
    has_graph = entry.batched and entry.operator not in ("dequantize", "fake_quantize")
    graph, varying = captured(entry, operands, out) if has_graph else (None, ())

    def program(all_arrays, all_reals):
        given = [holding(operands, arrays) for (operands, _), arrays in zip(examples, all_arrays)]
        pairs = [(entry(*xs, out=out), entry(*ys)) for xs, ys, (_, out) in zip(given, all_reals, examples)]
        first, *rest = given[0]
        stacked = transformed(lambda *xs: all_data(entry(*xs, out=out)), given[0])
        ways = {
            "jit": pairs[0][0],
            "scan, remat and vmap": [y[1] for y in stacked],
            "packed": entry(layouts.pack(first, LAYOUTS[first.ndim]), *rest, out=out),
        }
        if graph:
            ways["captured at another batch size"] = graph(*(given[0][at] for at in varying))
        return pairs, {way: all_data(result) for way, result in ways.items()}

    with strict(x64=True):
        pairs, ways = jax.jit(program)(*([[*map(part, xs)] for xs, _ in examples] for part in (data, reals)))
    for way, actual in ways.items():
        assert_same(actual, expected, way)
    for (result, meaning), (_, out) in zip(pairs, examples):
        assert_near_meaning(entry, result, meaning, out)


@entries(lambda entry: entry.operator != "argmax")
def test_gradients(entry, quick_compiles):
    """Those of the quantized form, transformed, and of the float meaning match the latter's differences."""
    operands, out = entry.example(batch=1)

    def floats(*xs):
        return [*map(jnp.asarray, results(entry(*(jq.dequantize(x) if is_qarray(x) else x for x in xs))))]

    def quantized(*xs):
        return [jq.dequantize(y) for y in results(entry(*xs, out=out))]

    def reference(*xs):
        ys = floats(*xs)
        return {"float": ys, "quantized": [jnp.stack([y, y]) for y in ys]}

    with strict():
        check_grad(
            lambda *xs: {"float": floats(*xs), "quantized": transformed(quantized, xs)},
            *operands,
            argnums=[at for at, operand in enumerate(entry.operands) if operand.differentiable],
            reference=reference,
        )


@entries(lambda entry: entry.batched)
def test_empty_axes(entry):
    """An empty batch gives an empty batch. Another empty axis gives the float meaning's shape, or is refused."""

    def shapes(operands, out=None):
        run = lambda arrays: all_data(entry(*holding(operands, arrays), out=out))  # noqa: E731
        return [y.shape for y in jax.eval_shape(run, [*map(data, operands)])]

    full = shapes([*map(reals, entry.example()[0])])
    assert shapes(*entry.example(batch=0)) == [(0, *shape[1:]) for shape in full]
    operands, out = entry.example(length=0)
    try:
        actual = shapes(operands, out)
    except (ValueError, IndexError) as error:
        assert str(error).startswith(entry.operator)
    else:
        assert actual == shapes([*map(reals, operands)])


@pytest.mark.parametrize("name", ["quantize", "add", "dense", "conv2d/depthwise", "avg_pool2d", "softmax"])
def test_saturation_at_a_real_size(name, optimized_compiles):
    """XLA fuses large arrays differently, and has been seen to drop the saturation of a cast there."""
    (entry,) = (entry for entry in TABLE if entry.name == name)
    operands, out = entry.example(batch=128, length=64)
    out = out and out.replace(scale=out.scale / 8)
    result, meaning = jax.jit(lambda xs, ys: (entry(*holding(operands, xs), out=out), entry(*ys)))(
        [*map(data, operands)], [*map(reals, operands)]
    )
    assert out is None or np.any(np.asarray(result.codes) == out.qmax)
    assert_near_meaning(entry, result, meaning, out)


@pytest.mark.parametrize("dtype", [np.int8, np.int16])
@pytest.mark.parametrize("target", ["tflite_micro", "litert"])
def test_composed_operators_give_the_same_codes_in_a_file(target, dtype, tmp_path):
    names = ("conv1d", "split", "exp", "lookup", "reduce_max", "adaptive_avg_pool1d")
    cases = [(entry, *entry.example(dtype, batch=64)) for entry in TABLE if entry.name in names]
    inputs = [operands[0] for _, operands, _ in cases]

    def model(*inputs):
        return results([entry(x, *operands[1:], out=out) for x, (entry, operands, out) in zip(inputs, cases)])

    graph = jq.capture(model, *inputs, target=target)
    tflite.save(graph, tmp_path / "model.tflite")
    on_micro = functools.partial(micro.run_micro, outputs=len(graph.outputs))
    run = micro.run_litert if target == "litert" else on_micro
    actual = run((tmp_path / "model.tflite").read_bytes(), *map(data, inputs))
    assert_same(actual, all_data(graph(*inputs)), target)


@entries()
def test_bad_input_is_refused_by_name(entry):
    (first, *rest), out = entry.example()
    name = f"({'|'.join((entry.operator, *entry.parts))})"

    def refused(error, pattern, *operands, **options):
        with pytest.raises(error, match=pattern):
            jax.eval_shape(lambda: entry(*operands, **{"out": out} | options))

    refused(TypeError, name, "text", *rest)
    if "target" in entry.parameters:
        refused(ValueError, "tflite_mirco.*tflite_micro", first, *rest, target="tflite_mirco")
        for target in TARGETS:
            if not entry.is_available(target):
                refused(ValueError, f"{name}.*{target}.*lacks", first, *rest, target=target)
    if "implementation" in entry.parameters:
        refused(ValueError, f"{name}.*cuda", first, *rest, implementation="cuda")
    if "out" in entry.parameters:
        refused(TypeError, f"{name}.*QParams", first, *rest, out=0.1)
        refused(TypeError, f"{name}.*[Qq]uantize", reals(first), *rest, out=jq.QParams(0.1))
    if len(rest) and isinstance(entry.operands[1], Data):
        refused(TypeError, f"{name}.*[Qq]uantize", first, reals(rest[0]), *rest[1:])
