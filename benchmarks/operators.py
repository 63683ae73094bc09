"""Single operators beside their floors."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jqops as jq
from jqops import layouts, tflite

from . import peers
from .harness import OURS, Row, blocking, race, require_equal


def _checked_beside_xnnpack(
    work: str, function: Callable[[jax.Array], jax.Array], codes: np.ndarray
) -> tuple[Callable[[], object], Callable[[], object]]:
    """Our call and XNNPACK's on the saved function, once our codes have proved equal to TFLite Micro's."""
    run = jax.jit(function)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "operator.tflite"
        tflite.save(jq.capture(function, codes), path)
        require_equal(work, run(codes), peers.tflite_micro(path, codes)())
        return blocking(run, jax.device_put(codes)), peers.xnnpack(path, codes)


def product_rate(rounds: int) -> float:
    """Multiply-accumulates in a millisecond, for a deep product whose weights stay in cache."""
    qparams, (rows, depth, columns) = jq.QParams(1.0), (1536, 512, 128)
    kernel = jq.QArray(np.random.default_rng(0).integers(-127, 128, (depth, columns), np.int8), qparams)
    run = jax.jit(lambda codes: jq.dense(jq.QArray(codes, qparams), kernel, out=qparams).codes)
    return rows * depth * columns / race({OURS: blocking(run, jnp.zeros((rows, depth), np.int8))}, rounds)[OURS]


def _dense(rows: int, features: int, outputs: int, rounds: int, transposed: bool) -> Row:
    rng, work = np.random.default_rng(0), f"dense, {rows}×{features}×{outputs}" + ", transposed input" * transposed
    codes = rng.integers(-128, 128, (features, rows) if transposed else (rows, features), np.int8)
    source, out = jq.QParams(0.02, 3), jq.QParams(0.05, -5)
    kernel = jq.quantize_kernel(np.float32(rng.normal(0, features**-0.5, (features, outputs)))).frozen()
    bias = rng.integers(-5000, 5000, outputs, np.int32)

    def dense(codes: jax.Array) -> jax.Array:
        x = jq.QArray(codes, source)
        return jq.dense(jq.transpose(x, (1, 0)) if transposed else x, kernel, bias, out=out).codes

    weights = np.asarray(kernel.codes)
    constants = [
        source.scale,
        np.int8(3),
        weights,
        kernel.qparams.scale,
        np.zeros(outputs, np.int8),
        out.scale,
        np.int8(-5),
    ]
    ours, xnnpack = _checked_beside_xnnpack(work, dense, codes)
    contestants = {
        OURS: ours,
        "XNNPACK": xnnpack,
        "ONNX Runtime": peers.onnx_runtime("QLinearMatMul", codes.T.copy() if transposed else codes, constants),
    }
    return Row(work, race(contestants, rounds), 1.0)


def _attention_scores(rounds: int) -> Row:
    work, source = "batch_matmul, 48 of 128×64 by their transposes", jq.QParams(0.02, 3)
    codes = np.random.default_rng(0).integers(-128, 128, (48, 128, 64), np.int8)

    def scores(codes: jax.Array) -> jax.Array:
        x = jq.QArray(codes, source)
        return jq.batch_matmul(x, x, out=jq.QParams(0.5, -5), transpose_b=True).codes

    ours, xnnpack = _checked_beside_xnnpack(work, scores, codes)
    in_float = blocking(jax.jit(lambda x: x @ x.mT), jax.device_put(np.float32(codes)))
    return Row(work, race({OURS: ours, "XNNPACK": xnnpack, "float JAX": in_float}, rounds))


def _pool(rounds: int) -> Row:
    work, codes = (
        "fixed-chunk pool, packed 256×128×768",
        np.random.default_rng(0).integers(0, 256, (256, 128, 768), np.uint8),
    )
    source, out = jq.QParams(0.02, 9, jnp.uint8), jq.QParams(0.015, 4, jnp.uint8)
    logical = jq.QArray(codes, source)
    packed = jax.device_put(layouts.pack(logical, "ncw-32c64w-2d"))
    run = jax.jit(lambda x: jq.adaptive_avg_pool1d(x, 1, out=out, target="hexagon").codes)
    require_equal(work, run(packed), run(logical))
    constants = [source.scale, np.uint8(9), out.scale, np.uint8(4)]
    contestants = {
        OURS: blocking(run, packed),
        "numpy.max": np.array(packed.data).max,
        "ONNX Runtime": peers.onnx_runtime("QLinearGlobalAveragePool", codes, constants, "com.microsoft"),
    }
    return Row(work, race(contestants, rounds), 1.0)


def operators(rounds: int) -> Iterator[Row]:
    for sizes, transposed in itertools.product([(128, 768, 3072), (1024, 1024, 1024)], (False, True)):
        yield _dense(*sizes, rounds, transposed)
    yield _attention_scores(rounds)
    yield _pool(rounds)
