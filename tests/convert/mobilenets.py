"""timm's pretrained MobileNetV2 and MobileNetV3-Small, in plain Flax."""

import jax.numpy as jnp
import numpy as np
from flax import nnx

V2, V3_SMALL = "mobilenetv2_100.ra_in1k", "mobilenetv3_small_100.lamb_in1k"
STRIDES = {V2: (1, 2, 2, 2, 1, 2, 1), V3_SMALL: (2, 2, 2, 1, 2)}


class Conv(nnx.Module):
    """A stored convolution, with its BatchNorm or else its bias."""

    def __init__(self, tensors, name, norm=None, stride=1):
        kernel = tensors[f"{name}.weight"]
        kernel = kernel if kernel.ndim == 4 else kernel[..., None, None]
        outputs, depth, size, _ = kernel.shape
        groups = outputs if depth == 1 else 1
        options = {"padding": size // 2, "feature_group_count": groups, "use_bias": norm is None}
        self.conv = nnx.eval_shape(
            lambda: nnx.Conv(depth * groups, outputs, (size, size), stride, **options, rngs=nnx.Rngs(0))
        )
        self.conv.kernel.set_value(jnp.asarray(kernel.transpose(2, 3, 1, 0)))
        self.norm = nnx.data(None)
        if norm is None:
            self.conv.bias.set_value(jnp.asarray(tensors[f"{name}.bias"]))
            return
        self.norm = nnx.eval_shape(lambda: nnx.BatchNorm(outputs, use_running_average=True, rngs=nnx.Rngs(0)))
        for field, stored in {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}.items():
            getattr(self.norm, field).set_value(jnp.asarray(tensors[f"{norm}.{stored}"]))

    def __call__(self, x):
        return self.conv(x) if self.norm is None else self.norm(self.conv(x))


class Block(nnx.Module):
    def __init__(self, tensors, name, stride, activation):
        expands, gates = (f"{name}.{part}.weight" in tensors for part in ("conv_pwl", "se.conv_reduce"))
        self.activation = activation
        self.expand = nnx.data(Conv(tensors, f"{name}.conv_pw", f"{name}.bn1") if expands else None)
        self.depthwise = Conv(tensors, f"{name}.conv_dw", f"{name}.bn{1 + expands}", stride)
        self.gate = nnx.List([Conv(tensors, f"{name}.se.conv_{part}") for part in ("reduce", "expand") if gates])
        self.project = Conv(tensors, f"{name}.conv_pw{'l' * expands}", f"{name}.bn{2 + expands}")

    def __call__(self, x):
        y = self.activation(self.depthwise(x if self.expand is None else self.activation(self.expand(x))))
        if len(self.gate):
            y *= nnx.hard_sigmoid(self.gate[1](nnx.relu(self.gate[0](y.mean((1, 2), keepdims=True)))))
        y = self.project(y)
        return x + y if x.shape == y.shape else y


class MobileNet(nnx.Module):
    def __init__(self, network):
        from huggingface_hub import hf_hub_download
        from safetensors.numpy import load_file

        tensors, self.is_v3 = load_file(hf_hub_download(f"timm/{network}", "model.safetensors")), network == V3_SMALL
        self.activation = nnx.hard_swish if self.is_v3 else nnx.relu6
        self.stem, self.blocks = Conv(tensors, "conv_stem", "bn1", 2), nnx.List()
        for stage, stride in enumerate(STRIDES[network]):
            activation = nnx.relu if self.is_v3 and stage < 2 else self.activation
            for at in (at for at in range(5) if f"blocks.{stage}.{at}.conv_dw.weight" in tensors):
                self.blocks.append(Block(tensors, f"blocks.{stage}.{at}", 1 if at else stride, activation))
        self.last = Conv(tensors, *(("blocks.5.0.conv", "blocks.5.0.bn1") if self.is_v3 else ("conv_head", "bn2")))
        self.head = nnx.data(Conv(tensors, "conv_head") if self.is_v3 else None)
        self.classifier = Conv(tensors, "classifier")

    def __call__(self, x):
        x = self.activation(self.stem(x))
        for block in self.blocks:
            x = block(x)
        x = self.activation(self.last(x)).mean((1, 2), keepdims=True)
        return self.classifier(self.activation(self.head(x)) if self.is_v3 else x)[:, 0, 0]


def images(paths):
    from PIL import Image

    pixels = np.stack([Image.open(path).convert("RGB") for path in paths]) / np.float32(255)
    return (pixels - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225])
