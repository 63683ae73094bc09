"""Whole models: the five reference files, the quick start's graph, and how cost grows."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import jqops as jq
from examples import quickstart
from jqops import tflite

from . import peers
from .harness import OURS, Row, blocking, race, require_equal

# The file and its large batch size.
MODELS = {
    "anomaly detection": ("ad01_int8.tflite", 64),
    "keyword spotting": ("kws_ref_model.tflite", 64),
    "ResNet-8": ("pretrainedResnet_quant.tflite", 64),
    "visual wake words": ("vww_96_int8.tflite", 64),
    "MobileNetV2": ("mobilenet_v2_quantized_1x3x224x224.tflite", 8),
}


def random_codes(graph: jq.Graph, batch: int) -> np.ndarray:
    return np.random.default_rng(0).integers(-128, 128, (batch, *graph.inputs[0].shape[1:]), np.int8)


def called(graph: jq.Graph) -> Callable[[np.ndarray], jax.Array]:
    """The graph as a user calls it; it compiles itself."""
    return lambda codes: graph(codes).codes


def jitted(graph: jq.Graph) -> jax.stages.Wrapped:
    """The graph inside a user's own `jit`, with the option that it gives itself when called directly."""
    return jax.jit(called(graph), compiler_options={"xla_cpu_prefer_vector_width": 512})


def _model_row(work: str, graph: jq.Graph, path: Path, batch: int, rounds: int, goal: float | None) -> Row:
    codes, run = random_codes(graph, batch), called(graph)
    micro = peers.tflite_micro(path, codes)
    require_equal(work, run(codes), micro())
    with tempfile.TemporaryDirectory() as folder:
        # Some files fix their batch in a reshape, so XNNPACK gets the same operators declared at this size.
        resized = path if batch == 1 else Path(folder) / path.name
        if batch > 1:
            tflite.save(graph.with_batch_size(batch), resized)
        contestants = {OURS: blocking(run, jax.device_put(codes)), "XNNPACK": peers.xnnpack(resized, codes)}
    return Row(work, race(contestants, rounds) | race({"TFLite Micro": micro}, 1), goal)


def models(data: Path, rounds: int) -> Iterator[Row]:
    for large, goal in ((True, 1.0), (False, 2.0)):
        rows = []
        for name, (file, size) in MODELS.items():
            path, batch = data / "tflite" / file, size if large else 1
            rows.append(
                _model_row(f"{name}, batch {batch}", tflite.load(path), path, batch, rounds, 1.6 if large else None)
            )
            yield rows[-1]
        means = {name: statistics.geometric_mean(row.figures[name] for row in rows) for name in rows[0].figures}
        yield Row(f"geometric mean of the five, {'in batches' if large else 'batch 1'}", means, goal)


def scaling(data: Path, rounds: int) -> Iterator[Row]:
    start = time.perf_counter()
    graph = tflite.load(data / "tflite" / MODELS["MobileNetV2"][0])
    jitted(graph).lower(random_codes(graph, 1)).compile()
    yield Row("MobileNetV2: load, trace and compile", {OURS: time.perf_counter() - start, "10 s": 10.0}, 1.0, "s")

    graph = tflite.load(data / "tflite" / MODELS["visual wake words"][0])
    inputs = {OURS: jax.device_put(random_codes(graph, 640)), "batch 64": jax.device_put(random_codes(graph, 64))}
    programs = {name: jitted(graph).lower(codes).compile() for name, codes in inputs.items()}
    times = race({name: blocking(programs[name], codes) for name, codes in inputs.items()}, rounds)
    yield Row("visual wake words, batch 640: time", times, 11)
    sizes = {name: program.memory_analysis() for name, program in programs.items()}
    used = {
        name: (m.argument_size_in_bytes + m.temp_size_in_bytes + m.output_size_in_bytes) / 1e6
        for name, m in sizes.items()
    }
    yield Row("visual wake words, batch 640: memory", used, 11, "MB")


def quick_start(rounds: int) -> Iterator[Row]:
    """Speed does not depend on the weights, so the models are calibrated but not trained."""
    images = quickstart.digits()[0][:256]
    model, float_model = quickstart.QuantizedNet(nnx.Rngs(0)), quickstart.FloatNet(nnx.Rngs(0))
    nnx.jit(lambda model: model(images))(model)
    model.eval()
    float_model.eval()
    graph = jq.capture(model, images[:1])
    codes, run = np.asarray(jq.quantize(images, graph.inputs[0].qparams).codes), called(graph)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "digits.tflite"
        tflite.save(graph, path)
        require_equal("the quick start", run(codes), peers.tflite_micro(path, codes)())
        contestants = {
            OURS: blocking(run, jax.device_put(codes)),
            "XNNPACK": peers.xnnpack(path, codes),
            "float Flax": blocking(jax.jit(lambda x: float_model(x)), jax.device_put(images)),
        }
        yield Row("the quick start's graph, batch 256", race(contestants, rounds), 2.0)
