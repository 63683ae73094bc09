"""How much of what 4-bit weights lose does quantization-aware training win back?

    python examples/four_bit_weights.py

A small CNN learns scikit-learn's digits in float. It is calibrated with 4-bit weights, and then trained on.
Each seed has its own initial weights, batches and held-out images. Needs `jqops[examples]`.
"""

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

from jqops import nn

SEEDS, HELD_OUT = (0, 1, 2), 600


class Classifier(nnx.Module):
    def __init__(self, rngs):
        layers = (1, 8, (3, 3)), (8, 8, (3, 3)), (8, 16, (1, 1))
        self.convs = nnx.List(nnx.Conv(*sizes, padding="VALID", rngs=rngs) for sizes in layers)
        self.head = nnx.Linear(16, 10, rngs=rngs)

    def __call__(self, x):
        for conv in self.convs:
            x = nnx.relu(conv(x))
        return self.head(x.mean((1, 2)))


def train(model, images, labels, rng, steps, rate):
    graphdef, params, rest = nnx.split(model, nnx.Param, ...)
    optimizer = optax.adamw(optax.cosine_decay_schedule(rate, steps), weight_decay=0.01)

    def loss(params, images, labels):
        logits = nnx.merge(graphdef, params, rest, copy=True)(images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def step(params, state, images, labels):
        updates, state = optimizer.update(jax.grad(loss)(params, images, labels), state, params)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for batch in rng.integers(len(labels), size=(steps, 64)):
        params, state = step(params, state, images[batch], labels[batch])
    nnx.update(model, params)


def accuracies(seed):
    """In float, after calibration alone, after training, and in float after the same further training."""
    images, labels = load_digits(return_X_y=True)
    images, labels = np.float32(images / 16).reshape(-1, 8, 8, 1), np.int32(labels)
    rng = np.random.default_rng(seed)
    held_out, seen = np.split(rng.permutation(len(labels)), [HELD_OUT])

    def accuracy(model):
        return np.mean(np.argmax(model(images[held_out]), -1) == labels[held_out])

    float_model = Classifier(nnx.Rngs(seed))
    train(float_model, images[seen], labels[seen], rng, 3000, 1e-2)
    model = nn.quantize_model(float_model, [images[seen]], rules=[nn.Rule("*", weight_bits=4)])
    before = accuracy(float_model), accuracy(model)
    for each in (float_model, model):
        train(each, images[seen], labels[seen], np.random.default_rng(seed), 1000, 2e-3)
    return *before, accuracy(model), accuracy(float_model)


def main():
    rows = np.array([accuracies(seed) for seed in SEEDS])
    print("seed   float   calibrated   trained   float, trained as long")
    for name, row in zip((*SEEDS, "mean"), (*rows, rows.mean(0))):
        print("{:<4} {:7.2%} {:12.2%} {:9.2%} {:9.2%}".format(name, *row))
    in_float, calibrated, trained, control = rows.mean(0)
    share = (trained - calibrated) / (max(in_float, control) - calibrated)
    print(f"training wins back {share:.0%} of the distance to the better float model")


if __name__ == "__main__":
    main()
