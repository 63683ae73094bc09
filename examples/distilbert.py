"""Quantizes DistilBERT, fine-tuned on SST-2, with one call, and compares it with float.

    python examples/distilbert.py FOLDER [--save distilbert.tflite]

FOLDER, or $JQOPS_DATA/sst2, holds train.tsv and dev.tsv of the Stanford Sentiment Treebank: on each line a
sentence, a tab and a label. The weights come from the Hugging Face hub. Needs the `pretrained` extra.
"""

import argparse
import collections
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tflite_micro.python.tflite_micro import runtime
from tokenizers import Tokenizer, Truncation
from tqdm import tqdm

import jqops as jq
from jqops import nn, tflite

REPOSITORY = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WIDTH, HEADS, LAYERS = 768, 12, 6
# Sentences are padded to the first of these lengths that holds them, so that few shapes compile.
LENGTHS, BATCH = (32, 64), 8

# A few features of the residual stream are tens of times larger than the rest. So it has 16 bits, with the
# layers that write to it and normalize it; attention and the first feed-forward layer have 8.
RULES = [
    nn.Rule("*", activation_bits=16),
    nn.Rule("*/attention", activation_bits=8),
    nn.Rule("*/ffn/lin1", activation_bits=8),
    nn.Rule("*/ffn/gelu", activation_bits=8),
]


class Attention(nnx.Module):
    def __init__(self, rngs):
        self.q_lin, self.k_lin, self.v_lin, self.out_lin = (nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(4))

    def __call__(self, x, mask):
        q, k, v = (layer(x).reshape(*x.shape[:2], HEADS, -1) for layer in (self.q_lin, self.k_lin, self.v_lin))
        scores = jnp.einsum("bqhd,bkhd->bhqk", q / np.sqrt(q.shape[-1]), k)
        weights = nnx.softmax(jnp.where(mask[:, None, None, :] == 1, scores, jnp.finfo(x.dtype).min))
        return self.out_lin(jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape))


class FeedForward(nnx.Module):
    def __init__(self, rngs):
        self.lin1, self.lin2 = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs), nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        return self.lin2(nnx.gelu(self.lin1(x), approximate=False))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.attention, self.ffn = Attention(rngs), FeedForward(rngs)
        self.sa_layer_norm, self.output_layer_norm = (nnx.LayerNorm(WIDTH, epsilon=1e-12, rngs=rngs) for _ in range(2))

    def __call__(self, x, mask):
        x = self.sa_layer_norm(x + self.attention(x, mask))
        return self.output_layer_norm(x + self.ffn(x))


class Embeddings(nnx.Module):
    def __init__(self, rngs):
        self.word_embeddings = nnx.Embed(30522, WIDTH, rngs=rngs)
        self.position_embeddings = nnx.Embed(512, WIDTH, rngs=rngs)
        self.LayerNorm = nnx.LayerNorm(WIDTH, epsilon=1e-12, rngs=rngs)

    def __call__(self, ids):
        return self.LayerNorm(self.word_embeddings(ids) + self.position_embeddings(jnp.arange(ids.shape[1])))


class DistilBert(nnx.Module):
    def __init__(self, rngs):
        self.embeddings, self.layer = Embeddings(rngs), nnx.List([Block(rngs) for _ in range(LAYERS)])
        self.pre_classifier, self.classifier = nnx.Linear(WIDTH, WIDTH, rngs=rngs), nnx.Linear(WIDTH, 2, rngs=rngs)

    def __call__(self, ids, mask):
        x = self.embeddings(ids)
        for block in self.layer:
            x = block(x, mask)
        return self.classifier(nnx.relu(self.pre_classifier(x[:, 0])))


def pretrained():
    stored = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    tensors = {key.removeprefix("distilbert.").removeprefix("transformer."): x for key, x in stored.items()}
    model = nnx.eval_shape(lambda: DistilBert(nnx.Rngs(0)))
    for (*layer, name), variable in nnx.to_flat_state(nnx.state(model)):
        value = tensors[".".join(map(str, (*layer, "bias" if name == "bias" else "weight")))]
        variable.set_value(jax.device_put(value.T if name == "kernel" else value))
    return model


def read(path):
    """The token ids of each sentence, and the labels."""
    tokenizer = Tokenizer.from_pretrained("distilbert/distilbert-base-uncased").compile()
    rows = [line.rsplit("\t", 1) for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    rows = rows[1:] if rows[0][-1].strip() == "label" else rows  # GLUE's copies have a header
    encodings = tokenizer.encode_batch([text for text, _ in rows], truncation=Truncation(max_length=LENGTHS[-1]))
    return [encoding.ids for encoding in encodings], np.array([int(label) for _, label in rows])


def batches(sentences, lengths=LENGTHS):
    """(which sentences, (ids, mask)) for batches of like length. A short batch is filled up by repetition."""
    buckets = collections.defaultdict(list)
    for index, ids in enumerate(sentences):
        buckets[next(length for length in lengths if len(ids) <= length)].append(index)
    for length, members in buckets.items():
        for start in range(0, len(members), BATCH):
            chosen = np.resize(members[start : start + BATCH], BATCH)
            ids = np.int32([np.pad(sentences[index], (0, length - len(sentences[index]))) for index in chosen])
            yield chosen, (ids, np.int32(ids != 0))


def classes(function, sentences, title):
    predicted = np.zeros(len(sentences), int)
    for chosen, inputs in tqdm(list(batches(sentences)), title, disable=None):
        predicted[chosen] = np.asarray(function(*inputs)).argmax(-1)
    return predicted


def ship(model, sentences, path, length=LENGTHS[0]):
    """Saves the model for one sentence a call, and runs ten on TFLite Micro."""
    graph = jq.capture(model, *np.ones((2, 1, length), np.int32))
    tflite.save(graph, path)
    print(footprint := tflite.footprint(path), flush=True)
    interpreter, same = runtime.Interpreter.from_file(str(path), arena_size=footprint.arena), 0
    for tokens in tqdm([tokens for tokens in sentences if len(tokens) <= length][:10], "Micro", disable=None):
        ids = np.int32([np.pad(tokens, (0, length - len(tokens)))])
        inputs = ids, (ids != 0).astype(np.int32)
        for at, (x, tensor) in enumerate(zip(inputs, graph.inputs)):
            interpreter.set_input(x if tensor.qparams is None else np.asarray(jq.quantize(x, tensor.qparams).codes), at)
        interpreter.invoke()
        same += np.array_equal(interpreter.get_output(0), graph(*inputs).codes)
    print(f"TFLite Micro gives the graph's codes for {same} of 10 sentences")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(os.environ.get("JQOPS_DATA", ""), "sst2"))
    parser.add_argument("--save", type=Path, help="also write a .tflite file, and check it on TFLite Micro")
    options = parser.parse_args()
    folder = options.folder
    if not all((folder / name).is_file() for name in ("train.tsv", "dev.tsv")):
        parser.error(f"{folder} must hold train.tsv and dev.tsv")
    training, (sentences, labels) = read(folder / "train.tsv")[0], read(folder / "dev.tsv")

    float_model = pretrained()
    calibration = [inputs for _, inputs in batches(training[::108], LENGTHS[-1:])]
    model = nn.quantize_model(float_model, calibration, rules=RULES)
    graphs = {length: jq.capture(model, *np.ones((2, BATCH, length), np.int32)) for length in LENGTHS}
    graph = graphs[LENGTHS[0]]
    products = (node for node in graph.nodes if node.op.name in ("dense", "batch_matmul"))
    types = collections.Counter(" × ".join(str(graph.tensors[at].dtype) for at in node.inputs[:2]) for node in products)
    print("matrix products:", dict(types))
    print("nodes in float:", sum(graph.tensors[node.output].qparams is None for node in graph.nodes), flush=True)

    run_float = nnx.jit(lambda model, *inputs: model(*inputs))
    in_float = classes(lambda *inputs: run_float(float_model, *inputs), sentences, "float")
    in_integers = classes(lambda ids, mask: graphs[ids.shape[1]](ids, mask).codes, sentences, "integer")
    print(f"accuracy on {len(labels)} sentences: float {np.mean(in_float == labels):.2%}, ", end="")
    print(f"integer {np.mean(in_integers == labels):.2%}; the same class on {np.mean(in_integers == in_float):.2%}")
    if options.save:
        ship(model, sentences, options.save)


if __name__ == "__main__":
    main()
