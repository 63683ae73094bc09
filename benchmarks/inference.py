"""Whole models: the five reference files, the quick start's graph, and how cost grows."""

from __future__ import annotations

import functools
import gc
import mmap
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
    """The graph inside a user's own `jit`."""
    return jax.jit(called(graph))


def model_row(work: str, graph: jq.Graph, path: Path, batch: int, rounds: int, goal: float | None) -> Row:
    return model_rows({work: called(graph)}, graph, path, batch, rounds, goal)[0]


def model_rows(
    ways: dict[str, Callable[..., jax.Array]], graph: jq.Graph, path: Path, batch: int, rounds: int, goal: float | None
) -> list[Row]:
    """A row for each way to call the graph, beside the same runs of the peers."""
    codes = random_codes(graph, batch)
    micro, start = peers.tflite_micro(path, codes), time.perf_counter()
    expected, in_micro = micro(), 1e3 * (time.perf_counter() - start)
    for work, run in ways.items():
        require_equal(work, run(codes), expected)
    with tempfile.TemporaryDirectory() as folder:
        # Some files fix their batch in a reshape, so XNNPACK gets the same operators declared at this size.
        resized = path if batch == 1 else Path(folder) / path.name
        if batch > 1:
            tflite.save(graph.with_batch_size(batch), resized)
        ours = {work: blocking(run, jax.device_put(codes)) for work, run in ways.items()}
        times = race(ours | {"XNNPACK": peers.xnnpack(resized, codes)}, rounds)
    return [
        Row(work, {OURS: times[work], "XNNPACK": times["XNNPACK"], "TFLite Micro": in_micro}, goal) for work in ways
    ]


def _mean(work: str, rows: list[Row], goal: float) -> Row:
    means = {name: statistics.geometric_mean(row.figures[name] for row in rows) for name in rows[0].figures}
    return Row(f"geometric mean of the five, {work}", means, goal)


def models(data: Path, rounds: int) -> Iterator[Row]:
    large, direct, inside = [], [], []
    for name, (file, batch) in MODELS.items():
        graph = tflite.load(path := data / "tflite" / file)
        large.append(model_row(f"{name}, batch {batch}", graph, path, batch, rounds, 0.9))
        ways = {f"{name}, batch 1": called(graph), f"{name}, batch 1, inside jit": jitted(graph)}
        for rows, row in zip((direct, inside), model_rows(ways, graph, path, 1, rounds, None)):
            rows.append(row)
    for work, rows, goal in (
        ("in batches", large, 0.6),
        ("batch 1", direct, 0.9),
        ("batch 1, inside jit", inside, 0.9),
    ):
        yield from (*rows, _mean(work, rows, goal))
    empty = race({OURS: blocking(jax.jit(lambda x: x + 1), jax.device_put(np.zeros(1, np.int8)))}, rounds)
    yield Row("an empty JAX call", empty | {"XNNPACK's anomaly detection": direct[0].figures["XNNPACK"]})


def _resident_megabytes() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6


def dropped_graphs(count: int = 500) -> Iterator[Row]:
    """Each has code and weights of its own. Linux only."""
    rng, codes, sizes = np.random.default_rng(0), np.zeros((1, 256), np.int8), {}
    for number in range(1, count + 1):
        kernel = jq.QArray(rng.integers(-127, 128, (256, 1024), np.int8), jq.QParams(0.001))
        out = jq.QParams(rng.uniform(0.01, 1), rng.integers(-100, 100))
        graph = jq.capture(functools.partial(jq.dense, kernel=kernel, out=out), jq.QArray(codes, jq.QParams(0.1)))
        graph(codes).codes.block_until_ready()
        if number in (count // 5, count):
            sizes[number] = _resident_megabytes()
    figures = {OURS: sizes[count], f"after {count // 5}": sizes[count // 5]}
    yield Row(f"{count} graphs made, run and dropped: memory", figures, 1.05, "MB")


def scaling(data: Path, rounds: int) -> Iterator[Row]:
    start = time.perf_counter()
    graph = tflite.load(data / "tflite" / MODELS["MobileNetV2"][0])
    jitted(graph).lower(random_codes(graph, 1)).compile()
    yield Row("MobileNetV2: load, trace and compile", {OURS: time.perf_counter() - start, "5 s": 5.0}, 1.0, "s")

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
        yield Row("the quick start's graph, batch 256", race(contestants, rounds))
