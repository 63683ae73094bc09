"""The real Arm Compute Library as an oracle, through the command in JQOPS_ACL (see acl_driver.cpp)."""

import json
import os
import shlex
import subprocess

import numpy as np

COMMAND = shlex.split(os.environ.get("JQOPS_ACL", ""))


def run_modules(modules, tensors):
    """Adds each module's result to `tensors`, reading nothing but what TVM's runtime would."""
    for module in modules:
        *leaves, kernel = json.loads(module.json)["nodes"]
        fed = (tensors[name] for name in module.inputs)
        values = [module.constants[leaf["name"]] if leaf["op"] == "const" else next(fed) for leaf in leaves]
        tensors[module.output] = _run_kernel(kernel, [values[entry[0]] for entry in kernel["inputs"]])
    return tensors


def _run_kernel(kernel, values):
    attributes = {key: value[0] for key, value in kernel["attrs"].items()}
    operands, out = [(x, 0, 0) for x in values], (0, 0)
    if kernel["name"] == "qnn.add":
        operands, out = [(values[0], *values[2:4]), (values[1], *values[4:6])], values[-2:]
    elif kernel["name"].startswith("qnn."):
        operands = [(values[0], values[4], values[2]), (values[1], values[5], values[3]), *operands[6:-2]]
        out = values[-2:]
    result = np.empty(attributes["shape"][0], attributes["dtype"][0])
    words = [kernel["name"].split(".")[-1], len(operands)]
    for x, scale, zero_point in (*operands, (result, *out)):
        words += [x.dtype, x.ndim, *x.shape, float(scale), int(zero_point)]
    words += [attributes.get("strides", [1])[0], attributes.get("dilation", [1])[0]]
    words += [*attributes.get("padding", [0] * 4), int("activation_type" in attributes)]
    words += [attributes.get("pool_size", [0])[0], attributes.get("count_include_pad", [0])[0]]
    words += b"".join(x.tobytes() for x, _, _ in operands)
    reply = subprocess.run(COMMAND, input=" ".join(map(str, words)), capture_output=True, text=True, check=True)
    return np.array(reply.stdout.split(), np.uint8).view(result.dtype).reshape(result.shape)
