"""Random quantized data, and the ways in which an operator can be called."""

import os
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import strategies as st

import jqops as jq

FULL = bool(os.environ.get("JQOPS_FULL"))
slow = pytest.mark.skipif(not FULL, reason="slow: set JQOPS_FULL=1")
seeds = st.integers(0, 2**32 - 1)


def data_folder(name):
    """A folder of outside data; skips the test where there is none."""
    if "JQOPS_DATA" not in os.environ:
        pytest.skip(f"set JQOPS_DATA to a folder that holds {name}/")
    folder = Path(os.environ["JQOPS_DATA"]) / name
    if not folder.is_dir():
        (pytest.fail if FULL else pytest.skip)(f"JQOPS_DATA has no {name}/")
    return folder


def random_scale(rng, around=0.02, spread=4.0, size=None):
    """Log-uniform scales. One in three is a power of two, which makes ties common."""
    scale = around * spread ** rng.uniform(-1, 1, size)
    return np.float32(2.0 ** np.round(np.log2(scale)) if rng.random() < 1 / 3 else scale)


def random_qparams(rng, dtype=np.int8, around=0.02, spread=4.0):
    """Per-tensor parameters; int16 has zero point 0 and a finer scale, as TFLite's 16x8 scheme does."""
    if np.dtype(dtype) == np.int16:
        return jq.QParams(random_scale(rng, around / 256, spread), 0, dtype)
    limits = np.iinfo(dtype)
    return jq.QParams(random_scale(rng, around, spread), int(rng.integers(limits.min, limits.max + 1)), dtype)


def random_qarray(rng, shape, qparams):
    """Uniform codes, with both extremes present more often than chance."""
    codes = rng.integers(qparams.qmin, qparams.qmax + 1, shape)
    extremes = rng.choice([qparams.qmin, qparams.qmax], shape)
    return jq.QArray(np.where(rng.random(shape) < 0.05, extremes, codes), qparams)


def random_kernel(rng, shape, per_channel=True):
    scale = random_scale(rng, 0.01, 2.0, shape[-1] if per_channel else None)
    return random_qarray(rng, shape, jq.QParams(scale, axis=-1, narrow=True))


def assert_codes(function, arrays, out, expected):
    """`function(*arrays, out)` gives `expected` under jit, with concrete and with traced parameters."""

    def concrete(codes):
        return function(*(jq.QArray(c, x.qparams) for c, x in zip(codes, arrays)), out).codes

    def both(codes, arrays, out):
        return concrete(codes), function(*arrays, out).codes

    results = jax.jit(both)([x.codes for x in arrays], arrays, out)
    for kind, codes in zip(("concrete", "traced"), results):
        np.testing.assert_array_equal(codes, expected, f"with {kind} parameters", strict=True)
