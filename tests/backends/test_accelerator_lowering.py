"""The XLA path asks a GPU or a TPU for nothing that it lacks or would round."""

import re

import jax
import numpy as np
import pytest

import jqops as jq
from tests.operator_table import TABLE
from tests.support import random_kernel


def products(entry, dtype):
    """The lines of the lowered forward pass that are convolutions or matrix products."""
    operands, out = entry.example(dtype)

    def forward(arrays):
        typed = [jq.QArray(a, x.qparams) if isinstance(x, jq.QArray) else a for a, x in zip(arrays, operands)]
        return entry(*typed, out=out)

    traced = jax.jit(forward).trace([getattr(x, "codes", x) for x in operands])
    text = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
    return re.findall(r"stablehlo\.(?:convolution|dot).*", text)


def test_the_only_products_are_int8_dots():
    # Integer convolutions are missing on GPUs, and float products there and on TPUs keep too few bits for integers.
    linear = [entry for entry in TABLE if re.match("dense|batch_matmul|conv", entry.name)]
    cases = [(entry, np.int8) for entry in TABLE]
    found = [(e.name, line) for e, dtype in cases + [(e, np.int16) for e in linear] for line in products(e, dtype)]
    int8_dot = r"stablehlo\.dot_general.*\(tensor<\w+xi8>, tensor<\w+xi8>\) -> tensor<\w+xi32>"
    assert [(name, line) for name, line in found if not re.match(int8_dot, line)] == []
    assert {"dense", "batch_matmul", "conv2d", "conv_transpose2d"} <= {name for name, _ in found}


@pytest.mark.parametrize("captured", [False, True], ids=["operator", "graph"])
def test_an_export_holds_the_formulation_of_its_own_platform(captured):
    rng = np.random.default_rng(0)
    kernel, qparams = random_kernel(rng, (1, 1, 32, 96)), jq.QParams(0.1)
    codes = rng.integers(-128, 128, (2, 4, 4, 32), np.int8)

    def convolve(codes):
        return jq.conv2d(jq.QArray(codes, qparams), kernel, out=qparams).codes

    def exported(*platforms):
        if captured:
            return jq.capture(convolve, codes).export(platforms=platforms)
        return jax.export.export(jax.jit(convolve), platforms=platforms)(codes)

    def high_products(*platforms):
        return "mulhi" in exported(*platforms).mlir_module()

    assert (high_products("cuda"), high_products("cpu")) == (False, True)
    assert "xf32" not in "".join(re.findall(r"stablehlo\.dot_general.*", exported("cpu", "cuda").mlir_module()))
    np.testing.assert_array_equal(exported("cuda", "cpu").call(codes), convolve(codes), strict=True)
