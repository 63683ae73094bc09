"""Quantizes a pretrained ResNet-18 with one call, compares it with float, and ships it.

    python examples/resnet18.py FOLDER

FOLDER, or $JQOPS_DATA/imagenet-500, holds 224×224 images named by their ImageNet class, as in 002.jpg. The
weights are timm/resnet18.a1_in1k from the Hugging Face hub. Needs the `pretrained` extra.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file
from tqdm import tqdm

import jqops as jq
from jqops import nn, tflite

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
BATCH = 4


def conv(inputs, outputs, size, stride, rngs):
    return nnx.Conv(inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, inputs, outputs, rngs):
        stride = outputs // inputs
        self.conv1, self.bn1 = conv(inputs, outputs, 3, stride, rngs), nnx.BatchNorm(outputs, rngs=rngs)
        self.conv2, self.bn2 = conv(outputs, outputs, 3, 1, rngs), nnx.BatchNorm(outputs, rngs=rngs)
        shortcut = [conv(inputs, outputs, 1, 2, rngs), nnx.BatchNorm(outputs, rngs=rngs)] if stride > 1 else []
        self.downsample = nnx.List(shortcut)

    def __call__(self, x):
        y = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(x + y)


class ResNet18(nnx.Module):
    def __init__(self, rngs):
        self.conv1, self.bn1 = conv(3, 64, 7, 2, rngs), nnx.BatchNorm(64, rngs=rngs)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nnx.List([Block(inputs, outputs, rngs), Block(outputs, outputs, rngs)])
            for inputs, outputs in ((64, 64), (64, 128), (128, 256), (256, 512))
        )
        self.fc = nnx.Linear(512, 1000, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.bn1(self.conv1(x))), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return self.fc(x.mean((1, 2)))


def pretrained():
    tensors = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    names = {"kernel": "weight", "scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
    model = nnx.eval_shape(lambda: ResNet18(nnx.Rngs(0)))
    for (*layer, name), variable in nnx.to_flat_state(nnx.state(model)):
        value = tensors[".".join(map(str, (*layer, names[name])))]
        variable.set_value(jax.device_put(value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T))
    model.eval()
    return model


def batches(paths):
    for start in range(0, len(paths), BATCH):
        pixels = np.stack([Image.open(path).convert("RGB") for path in paths[start : start + BATCH]])
        yield (pixels / np.float32(255) - MEAN) / DEVIATION


def classes(function, paths, title):
    progress = tqdm(batches(paths), title, -(-len(paths) // BATCH), disable=None)
    return np.concatenate([np.asarray(function(images)).argmax(-1) for images in progress])


def check_file(model, graph, images, path):
    """Runs the file on TFLite Micro beside a training step's forward pass, and compiles it with Vela."""
    tflite.save(graph, path, plan_memory=False)  # Vela makes its own plan
    print(f"saved {path}", flush=True)
    from tflite_micro.python.tflite_micro import runtime  # last, since few platforms have a wheel

    model.train()
    nn.freeze_batch_norm(model)  # as at the end of training
    nn.freeze_ranges(model)
    gradient = nnx.grad(lambda model, x: ((logits := model(x)).sum(), logits), has_aux=True)
    logits = nnx.jit(lambda model, x: gradient(model, x)[1])(model, images)
    interpreter, differing = runtime.Interpreter.from_file(str(path), arena_size=1 << 24), 0
    expected = np.asarray(jq.quantize(logits, graph.outputs[0].qparams).codes)
    for codes, row in zip(np.asarray(jq.quantize(images, graph.inputs[0].qparams).codes), expected):
        interpreter.set_input(codes[None], 0)
        interpreter.invoke()
        differing += np.count_nonzero(interpreter.get_output(0)[0] != row)
    print(f"TFLite Micro against the training forward pass: {differing} of {expected.size} codes differ")
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "ethosu.vela", str(path), "--output-dir", folder]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    print("Vela:", *(line for line in report.splitlines() if "PU operators" in line), sep="\n  ")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(os.environ.get("JQOPS_DATA", ""), "imagenet-500"))
    parser.add_argument("--calibration", default="minmax", choices=("minmax", "percentile", "mse"))
    parser.add_argument("--seed", type=int, default=0, help="chooses the 64 images that calibrate")
    parser.add_argument("--output", type=Path, default=Path("resnet18.tflite"))
    options = parser.parse_args()
    paths = sorted(options.folder.glob("*.jpg"))
    if len(paths) <= 64 or not all(path.stem.isdigit() for path in paths):
        parser.error(f"{options.folder} must hold more than 64 images, named by class as in 002.jpg")
    paths = list(np.random.default_rng(options.seed).permutation(paths))
    calibration, judged = paths[:64], paths[64:]

    float_model = pretrained()
    model = nn.quantize_model(float_model, batches(calibration), calibration=options.calibration)
    images = next(batches(judged))
    graph = jq.capture(model, images[:1])

    labels = np.array([int(path.stem) for path in judged])
    run_float = nnx.jit(lambda model, x: model(x))
    in_float = classes(lambda x: run_float(float_model, x), judged, "float")
    in_integers = classes(lambda x: graph(x).codes, judged, "integer")
    print(f"top-1 on {len(judged)} images: float {np.mean(in_float == labels):.2%}, ", end="")
    print(f"integer {np.mean(in_integers == labels):.2%}")
    print(f"the same class as float: {np.mean(in_integers == in_float):.2%}", flush=True)
    check_file(model, graph, images, options.output)


if __name__ == "__main__":
    main()
