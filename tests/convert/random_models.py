"""Random Flax models, and all that must hold for each.

python -m tests.convert.random_models COUNT [FIRST_SEED]
"""

import collections
import concurrent.futures
import dataclasses
import functools
import gc
import math
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jqops as jq
from jqops import nn, tflite
from jqops.tflite.hazards import hazards_in
from tests import micro, zoo

from .random_layers import pick, random_layer, size
from .support import error

CALIBRATION_SIZE, OTHER_SIZE, MOST_ELEMENTS = 24, 3, 1500
# Of a conversion that draws no warning. Each layer adds about 0.01, and some multiply what came before.
NEAR = 0.25


class Model(nnx.Module):
    def __init__(self, makers, entry, taps, rngs):
        self.layers, self.entry, self.taps = nnx.List([make(rngs) for make in makers]), entry, taps
        self.embed = nnx.data(nnx.Embed(11, 4, rngs=rngs) if entry == "ids" else None)

    def __call__(self, x, mask=None):
        if self.entry == "ids":
            x = self.embed.embedding[...][x] * (x >= 0)[..., None]
        elif self.entry == "pixels":
            x = x / 127.5 - 1
        elif self.entry == "masked softmax":
            x = nnx.softmax(jnp.where(mask, x, -1e9))
        elif self.entry == "mask":
            x = jnp.where(mask > 0, x, 0)
        results = []
        for at, layer in enumerate(self.layers):
            results += [x := layer(x)] * (at in self.taps)
        return results


@dataclasses.dataclass
class Case:
    model: Model
    inputs: tuple
    rules: list
    ranges: str
    description: str


def random_case(seed):
    rng = np.random.default_rng(seed)
    rank = pick(rng, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 4, 5)
    given = tuple(min(size(rng), 4 if rank == 5 else 16 if rank < 4 else 8) for _ in range(rank - 1))
    entry = pick(rng, *["floats"] * 12, "pixels", "mask", *["masked softmax"] * (rank > 1), *["ids"] * (rank < 5))
    shape, makers, kinds, count = (*given, 4) if entry == "ids" else given, [], [], pick(rng, 1, 1, 2, 2, 2, 3, 3)
    while len(makers) < count:
        kind, make = random_layer(rng, shape)
        result = nnx.eval_shape(lambda make=make, shape=shape: make(nnx.Rngs(0))(jnp.zeros((2, *shape)))).shape[1:]
        if 0 < math.prod(result) <= MOST_ELEMENTS:
            shape, makers, kinds = result, [*makers, make], [*kinds, kind]
    taps = (count - 1, *[int(rng.integers(count))] * (rng.random() < 0.15))
    model = zoo.build(functools.partial(Model, makers, entry, taps), seed=seed)
    flaws = _spoil_channels(rng, model)
    inputs = _inputs(rng, entry, (CALIBRATION_SIZE, *given))
    if rng.random() < 0.25:
        inputs[0][1], flaws = 0, [*flaws, "blank sample"]
    one = f"layers/{rng.integers(count)}"
    widths = [nn.Rule("*", activation_bits=16)], [nn.Rule(one, activation_bits=16)], [nn.Rule(one, weight_bits=5)]
    rules = pick(rng, [], [], [], [], *widths)
    description = f"{entry}{list(given)} {kinds} {flaws} {rules}"
    return Case(model, inputs, rules, pick(rng, "elastic", "elastic", "fixed", "learned"), description)


def _spoil_channels(rng, model):
    flaws = []
    for path, variable in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        values = np.array(variable[...])
        if path[-1] in ("kernel", "scale") and rng.random() < 0.15:
            flaw, factor = pick(rng, ("dead", 0), ("tiny", 1e-9), ("huge", 10), ("huge", 300))
            values[..., 0] *= factor
            variable[...], flaws = jax.device_put(values), [*flaws, flaw]
        elif path[-1] == "bias" and rng.random() < 0.03:
            values[..., 0] = -500
            variable[...], flaws = jax.device_put(values), [*flaws, "far bias"]
    return flaws


def _inputs(rng, entry, shape):
    if entry in ("ids", "pixels"):
        return (rng.integers(-1, 11, shape, np.int32) if entry == "ids" else rng.integers(0, 256, shape, np.uint8),)
    x = np.float32(rng.normal(size=shape) * pick(rng, 1, 1, 1, 0.1, 3))
    dtype = {"mask": pick(rng, np.float32, np.int32), "masked softmax": bool}.get(entry)
    return (x,) if dtype is None else (x, (rng.random(shape) < 0.7).astype(dtype))


@dataclasses.dataclass
class Outcome:
    # "passed", "warned" or "refused".
    verdict: str
    detail: str = ""
    error: float = math.nan
    # The saved file, and for each example its input codes and its output codes.
    content: bytes = b""
    runs: tuple = ()


def check(case):
    """Raises unless the model is refused clearly, or converts, trains and ships."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            model = nn.quantize_model(case.model, [case.inputs], rules=case.rules, ranges=case.ranges)
        except ValueError as refusal:
            assert str(refusal).startswith("quantize_model: ") and " in " in str(refusal), traceback.format_exc()
            return Outcome("refused", str(refusal))
    poor = [str(each.message) for each in warned if each.category is nn.AccuracyWarning]
    few = tuple(x[:OTHER_SIZE] for x in case.inputs)
    graph = jq.capture(model, *(x[:1] for x in few)).with_implementation("native")
    codes = [np.asarray(y.codes) for y in graph(*(np.float32(x) if x.dtype == np.uint8 else x for x in case.inputs))]
    results = [
        (y.astype(np.int32) - tensor.qparams.zero_point).astype(np.float32) * tensor.qparams.scale
        for tensor, y in zip(graph.outputs, codes)
    ]
    pairs = zip(results, jax.device_get(zoo.float_results(case.model, *case.inputs)), strict=True)
    worst = max(error(y, expected) if np.any(expected) else np.abs(y).max() for y, expected in pairs)
    assert poor or worst < NEAR, worst

    model.train()
    if (model.rngs is not None or nnx.state(model.weights, nnx.BatchStat)) and few[0].flat[0] < 0:
        _training_results(model, few)  # with dropout and live BatchNorm too, for about half of such models
    model.set_attributes(deterministic=True, frozen_batch_norm=True)
    np.testing.assert_equal(_training_results(model, few), [y[:OTHER_SIZE] for y in results])
    fed = [zoo.codes_of(x, tensor.qparams) for x, tensor in zip(few, graph.inputs)]
    runs = tuple(([x[at, None] for x in fed], [y[at, None] for y in codes]) for at in range(OTHER_SIZE))
    with tempfile.TemporaryDirectory() as folder:
        first, second = Path(folder, "first.tflite"), Path(folder, "second.tflite")
        try:
            tflite.save(graph, first)
        except ValueError as refusal:
            assert "node '" in str(refusal), traceback.format_exc()
            return Outcome("refused", str(refusal), worst)
        tflite.save(tflite.load(first), second)
        for path in (first, second):
            assert hazards_in(path) == []
            for given, wanted in runs:
                np.testing.assert_equal(micro.run_micro(path.read_bytes(), *given, outputs=len(wanted)), wanted)
        return Outcome("warned" if poor else "passed", "".join(poor), worst, first.read_bytes(), runs)


def _training_results(model, inputs):
    """The forward pass of a training step, whose gradients must be finite."""
    graphdef, params, rest = nnx.split(model, nnx.Param, ...)

    def loss(params, inputs):
        results = nnx.merge(graphdef, params, rest, copy=True)(*inputs)
        return sum(jnp.sum(jnp.sin(y)) for y in results), results

    by = (0, 1) if inputs[0].dtype == np.float32 else (0,)
    gradient = jax.grad(lambda params, x, *others: loss(params, (x, *others)), by, has_aux=True)
    gradients, trained = jax.device_get(jax.jit(gradient)(params, *inputs))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((gradients, trained)))
    return trained


def outcome_of(seed):
    # Tracing and compiling are nearly all the time.
    jax.config.update("jax_disable_most_optimizations", seed % 32 != 0)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    gc.set_threshold(100_000)
    case = random_case(seed)
    try:
        return case.description, check(case)
    except Exception:
        return case.description, Outcome("FAILED", traceback.format_exc())


def outcomes(seeds):
    """In several processes. If a runtime aborts one, this raises."""
    if "xla_cpu_use_fusion_emitters" in zoo.QUICK_COMPILE:
        os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
    context = multiprocessing.get_context("spawn")
    for start in range(0, len(seeds), 250):  # compiled programs add up, so the processes are replaced
        with concurrent.futures.ProcessPoolExecutor(mp_context=context) as pool:
            yield from zip(some := seeds[start : start + 250], pool.map(outcome_of, some))


def main(count, first=0):
    verdicts, errors = collections.Counter(), []
    for seed, (description, outcome) in outcomes(range(first, first + count)):
        verdicts[outcome.verdict] += 1
        errors += [outcome.error] * (outcome.verdict == "passed")
        if outcome.verdict != "passed":
            print(f"{seed} {outcome.verdict}: {description}\n  {outcome.detail}", flush=True)
    print(dict(verdicts), "errors at the 50th, 90th and 99th percentile:", np.percentile(errors, [50, 90, 99]).round(3))
    return int(verdicts["FAILED"] > 0 or 10 * verdicts["refused"] >= count)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
