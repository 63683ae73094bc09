"""Running and lowering the Pallas kernels without an accelerator."""

import contextlib
import re
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import settings
from jax.experimental.pallas import mosaic_gpu as plgpu

import jqops as jq
from jqops._backends.pallas import matmul, pool_kernels

HAS_GPU_INTERPRETER = hasattr(plgpu, "InterpretGPUParams")
KERNEL_CALLS = {"tpu": "tpu_custom_call", "cuda": "mosaic_gpu"}
# Each example compiles XLA's path and both kernels.
few_examples = settings(max_examples=max(settings().max_examples // 2, 3))


@contextlib.contextmanager
def interpreting_gpu_kernels():
    """Makes functions traced here run the GPU kernel, in an interpreter that raises on data races."""

    params = plgpu.InterpretGPUParams(detect_races=True)
    on_gpu = mock.Mock(side_effect=lambda who, tpu, cuda, results: cuda(interpret=params))
    with mock.patch.object(matmul, "on_platform", on_gpu), mock.patch.object(pool_kernels, "on_platform", on_gpu):
        yield on_gpu


def assert_kernels_equal_xla(function, arguments, implementation="pallas"):
    """`function(implementation, *arguments)` gives the same arrays by XLA and by each kernel. Returns them."""

    def run(*arguments):
        results = {"XLA": function("xla", *arguments), "TPU": function(implementation, *arguments)}
        if HAS_GPU_INTERPRETER:
            with interpreting_gpu_kernels() as on_gpu:
                results["GPU"] = function(implementation, *arguments)
            assert on_gpu.called or not jax.tree.leaves(results)[0].size, "a cached trace hid the GPU kernel"
        return results

    results = jax.jit(run)(*arguments)
    expected = results.pop("XLA")
    for kernel, actual in results.items():
        for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            np.testing.assert_array_equal(got, wanted, f"from the {kernel} kernel", strict=True)
    return expected


def lowered(function, arguments, platform):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def assert_lowers(function, *arguments):
    """For each accelerator, the function is one call of its own kernel, with no product left to XLA."""
    traced = jax.jit(function).trace(*arguments)
    for platform, call in KERNEL_CALLS.items():
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        calls = re.findall(r"custom_call @(tpu_custom_call|mosaic_gpu)", text)
        assert calls == [call] and "stablehlo.dot_general" not in text, platform


def abstract(shape, dtype=np.int8):
    return jax.ShapeDtypeStruct(shape, dtype)


def raises_when_lowered(function, arguments, platform, match):
    with pytest.raises(ValueError, match=match):
        lowered(function, arguments, platform)


def with_codes(codes, like):
    """Traced codes with concrete parameters."""
    return jq.QArray(codes, like.qparams)
