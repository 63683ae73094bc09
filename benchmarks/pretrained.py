"""Converted models that no kernel was shaped on: ResNet-18 and DistilBERT, with their published weights."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import jqops as jq
from examples import distilbert, resnet18
from jqops import nn, tflite

from .harness import OURS, Row, blocking, race, require_equal
from .inference import model_row

TOKENS = 128


def resnet_graph() -> jq.Graph:
    """Speed does not depend on the ranges, so noise calibrates them."""
    images = np.random.default_rng(0).normal(size=(1, 224, 224, 3)).astype(np.float32)
    return jq.capture(nn.quantize_model(resnet18.pretrained(), [images], check_accuracy=False), images)


def sentence() -> tuple[np.ndarray, np.ndarray]:
    return np.random.default_rng(0).integers(1000, 30000, (1, TOKENS), np.int32), np.ones((1, TOKENS), np.int32)


def distilbert_graph(float_model: nnx.Module) -> jq.Graph:
    model = nn.quantize_model(float_model, [sentence()], rules=distilbert.RULES, check_accuracy=False)
    return jq.capture(model, *sentence())


def pretrained(rounds: int) -> Iterator[Row]:
    graph = resnet_graph()
    with tempfile.TemporaryDirectory() as folder:
        tflite.save(graph, path := Path(folder) / "resnet18.tflite")
        for batch in (1, 8):
            yield model_row(f"ResNet-18, batch {batch}", graph, path, batch, rounds, 0.8)

    float_model, inputs, work = distilbert.pretrained(), jax.device_put(sentence()), f"DistilBERT, {TOKENS} tokens"
    graph, (definition, weights) = distilbert_graph(float_model), nnx.split(float_model)
    require_equal(work, graph(*inputs).codes, graph.with_implementation("xla")(*inputs).codes)
    in_float = jax.jit(lambda weights, *inputs: nnx.merge(definition, weights)(*inputs))
    contestants = {OURS: blocking(lambda: graph(*inputs).codes), "float JAX": blocking(in_float, weights, *inputs)}
    yield Row(work, race(contestants, rounds), 0.6)
