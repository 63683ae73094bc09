"""Checks a unary operator on many sets of parameters with one compilation."""

import jax
import numpy as np

import jqops as jq
from tests import micro


def every_code(qparams):
    return jq.QArray(np.arange(qparams.qmin, qparams.qmax + 1)[None], qparams)


def values(x):
    """The real values of `x`, in double."""
    return (np.asarray(x.codes, np.float64) - np.asarray(x.qparams.zero_point)) * np.asarray(x.qparams.scale)


def on_device(code, x, out, target="tflite_micro", options=(0, None)):
    runtime = micro.run_litert if target == "litert" else micro.run_micro
    return micro.run_operator(code, [micro.fed(x)], micro.result(x.shape, out), options, runtime)


def assert_sweep(function, cases, expected, concrete=2):
    """`function(x, out)` gives `expected`: on all `cases` with traced parameters, on the first with concrete."""

    def run(stacked, codes):
        known = [function(jq.QArray(c, x.qparams), out).codes for c, (x, out) in zip(codes, cases)]
        return jax.vmap(lambda x, out: function(x, out).codes)(*stacked), known

    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *cases)
    traced, known = jax.jit(run)(stacked, [x.codes for x, _ in cases[:concrete]])
    for kind, results in (("traced", np.asarray(traced)), ("concrete", known)):
        for (x, out), codes, wanted in zip(cases, results, expected):
            np.testing.assert_array_equal(codes, wanted, f"with {kind} {x.qparams} to {out}", strict=True)


def assert_within(y, reals, steps):
    """The codes of `y` are at most `steps` from the unrounded place of `reals` in its range."""
    out = y.qparams
    exact = np.clip(reals / np.float64(out.scale) + np.asarray(out.zero_point), out.qmin, out.qmax)
    np.testing.assert_array_less(np.abs(np.asarray(y.codes) - exact), steps + 1e-9)
