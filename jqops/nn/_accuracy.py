"""`diagnose` and `search_rules`, for Flax models."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from flax import linen, nnx

from .._convert import diagnose as diagnosing
from .._convert import search
from .._convert.calibration import calibrate
from .._convert.conversion import check_options
from .._convert.examples import Examples
from .._convert.network import Network
from .._convert.program import Converter
from .._convert.refine.forecast import forecast
from .._convert.report import Diagnosis
from .._convert.rules import Rule
from .._targets import DEFAULT_TARGET, TargetLike, get_target
from ._sources import open_model


def diagnose(
    float_model: nnx.Module | linen.Module,
    calibration_batches: Iterable[Any],
    *,
    rules: Sequence[Rule] = (),
    calibration: str = "minmax",
    percentile: float = 99.99,
    target: TargetLike = DEFAULT_TARGET,
    call_kwargs: Mapping[str, Any] | None = None,
    progress: bool | None = None,
) -> Diagnosis:
    """Ranks the layers by the harm that rounding each does to the model's results, weights and activations apart.

    It judges the model that `quantize_model` makes from the same arguments, without `refine`, on a bounded sample of
    the batches. One backward pass estimates every harm, and the worst are then measured by running the model.

    >>> import numpy as np
    >>> from flax import nnx
    >>> from jqops import nn
    >>> rngs, x = nnx.Rngs(0), np.random.default_rng(0).normal(size=(32, 8))
    >>> float_model = nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs))
    >>> worst = nn.diagnose(float_model, [x], rules=[nn.Rule("layers/1", weight_bits=2)]).layers[0]
    >>> worst.path, worst.part, worst.cause, worst.remedy
    ('layers/1', 'weights', 'few bits', Rule('layers/1', weight_bits=8))
    """
    check_options("diagnose", rules, calibration, percentile)
    source, variables = open_model(float_model, call_kwargs or {})
    weights, target = [variable.get_raw_value() for variable in variables], get_target(target)
    examples = Examples(converter := Converter(source, weights, tuple(rules), target._one_scale))
    batches = examples.watching(calibration_batches)
    found = calibrate(
        converter, weights, batches, target=target, method=calibration, percentile=percentile, progress=progress
    )
    return diagnosing.diagnose(examples.pieces(), weights, found.bounds, target._one_scale, progress)


def search_rules(
    float_model: nnx.Module | linen.Module,
    calibration_batches: Iterable[Any],
    *,
    weight_bits: float | None = None,
    wide_activations: float | None = None,
    rules: Sequence[Rule] = (),
    target: TargetLike = DEFAULT_TARGET,
    call_kwargs: Mapping[str, Any] | None = None,
    progress: bool | None = None,
) -> list[Rule]:
    """Rules that spend a budget of bits where they help most, for `quantize_model(..., refine=True)`.

    Args:
        weight_bits: the most that the mean over all weights may be, from 2 to 8. None leaves the weights alone.
        wide_activations: the greatest share of activation values that may have 16 bits, from 0 to 1. None leaves
            the activations alone.
        rules: what is settled already. The result ends with these, and they count toward the budgets.

    The other arguments are as for `quantize_model`.

    >>> import numpy as np
    >>> from flax import nnx
    >>> from jqops import nn
    >>> rngs, x = nnx.Rngs(0), np.random.default_rng(0).normal(size=(32, 8))
    >>> float_model = nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs))
    >>> nn.search_rules(float_model, [x], weight_bits=6, rules=[nn.Rule("layers/0", weight_bits=8)])
    [Rule('*', weight_bits=4), Rule('layers/0', weight_bits=8)]
    """
    check_options("search_rules", rules)
    if weight_bits is None and wide_activations is None:
        raise ValueError("search_rules: got no budget. Pass weight_bits=5, say, or wide_activations=0.25, or both.")
    for name, value, low, high in (("weight_bits", weight_bits, 2, 8), ("wide_activations", wide_activations, 0, 1)):
        if value is not None and not (isinstance(value, numbers.Real) and low <= float(value) <= high):
            raise ValueError(f"search_rules: got {name}={value!r}. Expected a number from {low} to {high}.")
    source, variables = open_model(float_model, call_kwargs or {})
    weights, target = [variable.get_raw_value() for variable in variables], get_target(target)
    if wide_activations and target._one_scale:
        raise ValueError(
            f"search_rules: got wide_activations={wide_activations!r}, but {target.name!r} has no 16 bits."
        )

    def converter_for(more: Sequence[Rule]) -> Converter:
        return Converter(source, weights, (*more, *rules), target._one_scale)

    # The weights are tried at one width, and their harm at the others is worked out from that.
    tried = [] if weight_bits is None else [Rule("*", weight_bits=max(math.floor(weight_bits), 4))]
    examples = Examples(converter := converter_for(tried))
    batches = examples.watching(calibration_batches)
    bounds = calibrate(converter, weights, batches, target=target, progress=progress).bounds
    pieces = examples.pieces()
    network, harms = pieces[0].network, forecast(pieces, weights, bounds, weight_bits is not None, progress)

    def converted(more: Sequence[Rule]) -> Network:
        return Network(converter_for(more).prepare(pieces[0].arguments)[0])

    found = [] if weight_bits is None else search.weight_rules(network, harms, rules, weight_bits)
    if wide_activations is not None:
        found += search.activation_rules(network, harms, rules, wide_activations, converted)
    return [*found, *rules]
