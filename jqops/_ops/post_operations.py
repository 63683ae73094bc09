"""Activations of conv and dense that do not fuse into the final clamp."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays.qparams import QParams
from .._core.operator import Operand
from .._targets import TargetLike
from .sigmoid import sigmoid
from .unary import PROBABILITIES, qparams_of

# Spans the int16 sigmoid's table, ±10.7, with a multiplier of exactly 4.
_LOGITS = QParams(1 / 3072, 0, np.int16)


def sigmoid_after(linear: Callable[[Any], Operand], x: Operand, out: Any, target: TargetLike) -> Operand:
    """The sigmoid of a layer on `x`; `linear(qparams)` runs the layer into those parameters.

    The value is off by less than 3 · 2^−15 before it is rounded to `out`, which defaults to the fixed
    parameters of a sigmoid of `x`'s type.
    """
    if isinstance(out, str):
        raise ValueError(
            f"activation='sigmoid' cannot be combined with out={out!r}. Pass out=jq.QParams(...), or drop it."
        )
    if qparams_of(x) is None:
        return sigmoid(linear(out), target=target)
    logits = linear(_LOGITS)
    return sigmoid(logits, out=PROBABILITIES[x.dtype] if out is None else out, target=target)
