"""Loads an int8 .tflite file, fine-tunes it on shifted data, saves it, and confirms it on TFLite Micro.

    python examples/finetune_tflite.py

The file is a digit classifier, made here from scikit-learn's digits. The shift is a sensor that was mounted
one pixel off and has lost contrast. Needs `jqops[examples]`.
"""

import tempfile
from pathlib import Path

import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import jqops as jq
from jqops import nn, tflite

try:
    from tflite_micro.python.tflite_micro import runtime
except ImportError:  # few platforms have a wheel
    runtime = None


@nnx.jit
def train_step(model, optimizer, images, labels):
    """One update, and the logits that it was based on."""

    def loss(model):
        logits = model(images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits

    gradients, logits = nnx.grad(loss, has_aux=True)(model)
    optimizer.update(model, gradients)
    return logits


def train(model, images, labels, rate):
    optimizer = nnx.Optimizer(model, optax.adam(rate), wrt=nnx.Param)
    for batch in np.random.default_rng(0).integers(len(labels), size=(200, 100)):
        train_step(model, optimizer, images[batch], labels[batch])
    return optimizer


def make_original(images, labels, path):
    """Stands in for a file that came from elsewhere."""
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(64, 32, rngs=rngs), nnx.relu, nnx.Linear(32, 10, rngs=rngs))
    train(model, images, labels, 1e-2)
    tflite.save(jq.capture(nn.quantize_model(model, [images]), images[:1]), path)


def run_file(path, images):
    """The file's logits: from TFLite Micro, one image at a time, if it is installed."""
    graph = tflite.load(path)
    if runtime is None:
        return np.asarray(jq.dequantize(graph(images)))
    interpreter, rows = runtime.Interpreter.from_file(str(path)), []
    for codes in np.asarray(jq.quantize(images, graph.inputs[0].qparams).codes):
        interpreter.set_input(codes[None], 0)
        interpreter.invoke()
        rows.append(interpreter.get_output(0)[0].copy())
    return np.asarray(jq.dequantize(jq.QArray(np.stack(rows), graph.outputs[0].qparams)))


def main(folder):
    images, labels = load_digits(return_X_y=True)
    images, labels = np.float32(images / 16), np.int32(labels)
    shifted = np.roll(images.reshape(-1, 8, 8), 1, axis=2).reshape(-1, 64) * np.float32(0.6) + np.float32(0.2)
    seen, held_out = np.split(np.random.default_rng(0).permutation(len(labels)), [len(labels) - 500])
    original, tuned = Path(folder, "original.tflite"), Path(folder, "tuned.tflite")
    make_original(images[seen], labels[seen], original)

    model = nn.from_graph(tflite.load(original))
    optimizer = train(model, shifted[seen], labels[seen], 1e-2)
    tflite.save(jq.capture(model, shifted[:1]), tuned)

    images, labels = shifted[held_out], labels[held_out]
    before, after = (run_file(path, images) for path in (original, tuned))
    in_training = np.concatenate(
        [train_step(*nnx.clone((model, optimizer)), *batch) for batch in zip(np.split(images, 5), np.split(labels, 5))]
    )
    accuracies = [np.mean(logits.argmax(-1) == labels) for logits in (before, after)]
    differing = np.count_nonzero(after != in_training)
    where = "on TFLite Micro" if runtime else "in jqops (tflite-micro is not installed)"
    print(f"accuracy on shifted digits, {where}: {accuracies[0]:.1%} before, {accuracies[1]:.1%} after")
    print(f"the saved file against the training forward pass: {differing} of {after.size} codes differ")
    return *accuracies, differing


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
