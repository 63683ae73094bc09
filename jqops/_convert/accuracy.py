"""The second check of a conversion: with rounding, the results are still near the float model's."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays.qparams import QParams
from .._arrays.sharding import automatically_sharded
from .._targets import Target
from . import widths
from .execution import Run
from .functions import in_float
from .program import Program
from .rules import Rule
from .steps import LINEAR, MOVES, Step

# Root mean square errors, over the root mean square of the float results. A healthy 8-bit layer has 0.01.
RUINED, DEGRADED = 0.5, 0.25
_EXAMPLES, _MOST_BATCHES = 64, 8
# One small result can be far off by chance.
_FEWEST_TO_REFUSE = 8


class AccuracyWarning(UserWarning):
    """A converted model is far from the float model on the calibration data.

    >>> import warnings
    >>> from jqops import nn
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", nn.AccuracyWarning)
    """


class _Sample(NamedTuple):
    program: Program
    inputs: list[Any]
    expected: list[jax.Array]


@dataclasses.dataclass
class Samples:
    """A few calibration batches, drawn evenly from however many there are, with the float model's results."""

    kept: list[_Sample] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self._offered, self._room, self._random = 0, 0, np.random.default_rng(0)

    def offer(self, program: Program, inputs: Sequence[Any], expected: list[jax.Array]) -> None:
        self._room = self._room or int(np.clip(_EXAMPLES // (*inputs[0].shape, 1)[0], 2, _MOST_BATCHES))
        self._offered += 1
        place = len(self.kept) if len(self.kept) < self._room else int(self._random.integers(self._offered))
        if place < self._room:  # a copy, since a loader may fill the same array again
            copies = jax.block_until_ready([jnp.copy(jnp.asarray(x)) for x in inputs])
            self.kept[place : place + 1] = [_Sample(program, copies, expected)]


class _Verdict(NamedTuple):
    error: float
    can_refuse: bool
    what: str


def check(
    samples: Samples,
    weights: Sequence[Any],
    ranges: Mapping[str, QParams],
    target: Target,
    rules: Sequence[Rule],
) -> None:
    """Raises for a ruined result under the default widths, and warns of any other that is poor."""

    # The ranges are constants here, which compiles in a fraction of the time that the trainable model takes.
    @jax.jit(static_argnums=0)
    def measure(program: Program, inputs: Any, weights: Any, expected: Any) -> Any:
        def compared(inputs: Any, state: Any) -> tuple[list[Any], Any]:
            run = Run(state[0], inputs, target, ranges)
            run.execute(program.steps)
            return [], _sums(program, [run.values[step] for step in program.results], state[1])

        return automatically_sharded(compared, inputs, (weights, expected))[1]

    sums: dict[tuple[int, str], np.ndarray] = {}
    for program, inputs, expected in samples.kept:
        found = jax.device_get(measure(program, inputs, weights, expected))
        sums |= {key: sums.get(key, 0) + value.astype(np.float64) for key, value in found.items()}
    program = samples.kept[0].program
    verdicts = [verdict for key, value in sums.items() for verdict in _verdicts(program, *key, value)]
    worst = max(verdicts, key=lambda verdict: (verdict.can_refuse and verdict.error > RUINED, verdict.error))
    if worst.error <= DEGRADED:
        return
    step = _worst_step(samples.kept[0], weights, ranges, target)
    message = (
        f"quantize_model: on the calibration data, the error of {worst.what} is {worst.error:.2f}, where 0.01 is "
        f"healthy and 1 leaves nothing. It grows most at {step.name!r}, in {step.origin}. Try {_remedy(step)}; or "
        "calibration='mse', if a few values are far larger than the rest; or training the converted model."
    )
    by_default = all(rule.weight_bits is None and rule.activation_bits is None for rule in rules)
    if by_default and worst.can_refuse and worst.error > RUINED:
        raise ValueError(f"{message} To convert it as it is, pass check_accuracy=False.")
    warnings.warn(message, AccuracyWarning, stacklevel=3)


def _remedy(step: Step) -> str:
    path = step.origin.paths[-1] or "*"
    if step.op in LINEAR and step.weight_bits < 8:
        return f"rules=[..., nn.Rule({path!r}, weight_bits=8)]"
    if step.dtype == np.int16:
        return "bringing its operands to like sizes, or a Rule with keep_float=True for it"
    return f"rules=[nn.Rule({path!r}, activation_bits=16)], or that for more layers"


def _verdicts(program: Program, position: int, part: str, sums: np.ndarray) -> list[_Verdict]:
    count, errors, squares, deviations = sums
    what = f"result {position}" if len(program.results) > 1 else "the result"
    what = f"{part!r} within {what}" if part else what
    if not program.trace.results[position].is_float:
        return [_Verdict(errors / count, count >= 2 * _FEWEST_TO_REFUSE, f"{what} (the share of other indices)")]
    if not errors:
        return [_Verdict(0, False, what)]
    error = math.sqrt(errors / squares) if squares and math.isfinite(errors) else math.inf
    verdicts = [_Verdict(error, count >= _FEWEST_TO_REFUSE and squares > 0, f"{what} (its RMS over float's)")]
    # A large offset hides what varies around it. An untrained model varies little, so this refuses none.
    if deviations > 1e-10 * squares and errors > RUINED**2 * deviations:
        verdicts.append(_Verdict(math.sqrt(errors / deviations), False, f"{what} (its RMS over float's deviation)"))
    return verdicts


def _sums(program: Program, actual: list[Any], expected: list[Any]) -> dict[tuple[int, str], jax.Array]:
    """For each result, and each part that is joined into one: the count, and three sums of squares."""
    found = {}
    for position, (step, y, wanted) in enumerate(zip(program.results, actual, expected)):
        exact = not jnp.issubdtype(wanted.dtype, jnp.floating)
        errors = (y != wanted if exact else y - wanted.astype(y.dtype)).astype(jnp.float32)
        wanted = wanted.astype(jnp.float32)
        for part, places in {"": jnp.ones((1,) * y.ndim, bool), **_places_of_parts(step)}.items():
            chosen = ~jnp.isnan(wanted) & places
            mean = jnp.mean(wanted, where=chosen)
            squares = (jnp.sum(jnp.square(x), where=chosen) for x in (errors, wanted, wanted - mean))
            found[position, part] = jnp.stack([jnp.sum(chosen, dtype=jnp.float32), *squares])
    return found


def _places_of_parts(result: Step) -> dict[str, jax.Array]:
    """Where each part of a joined result lies. A small part counts for nothing in the whole."""
    joins, parts = widths.joined_parts(result)
    if not joins or len(parts) < 2 or len(parts) > 16:
        return {}
    labels = {part: jnp.full(part.shape, at + 1, jnp.float32) for at, part in enumerate(parts)}

    def labelled(step: Any) -> Any:
        if not isinstance(step, Step):
            return jnp.zeros(step.shape, jnp.float32) if step.is_float else step.value
        if step not in labels:
            moves = step.op in MOVES and step.op not in ("pad", "guided") and all(map(_is_known, step.inputs[1:]))
            follows = moves or step.op in ("concatenate", "dequantize", "requantize")
            labels[step] = in_float(step, [*map(labelled, step.inputs)]) if follows else jnp.zeros(step.shape)
        return labels[step]

    return {part.name: labelled(result) == at + 1 for at, part in enumerate(parts)}


def _is_known(operand: Any) -> bool:
    return not isinstance(operand, Step) and operand.is_fixed


def _worst_step(sample: _Sample, weights: Sequence[Any], ranges: Mapping[str, QParams], target: Target) -> Step:
    """The step after which the error, averaged over the channels, has grown most.

    Floats rounded to the codes show that as well as the integer arithmetic does, and compile in far less time.
    """
    steps = sample.program.steps

    def errors(inputs: Any, state: Any) -> tuple[list[Any], list[Any]]:
        (weights, ranges), found = state, []
        exact, rounded = Run(weights, inputs, target), Run(weights, inputs, target)
        for step in steps:
            if step.op in LINEAR:
                kernel = rounded.value(step.inputs[1])
                largest = jnp.abs(kernel).max(range(kernel.ndim - 1), keepdims=True) + np.float32(1e-30)
                rounded.values[step.inputs[1]] = _on_grid(kernel, largest / (2 ** (step.weight_bits - 1) - 1))
            for run in (exact, rounded):
                run.execute([step])
            expected = exact.values[step]
            if step.range_name is not None:
                qparams = ranges[step.range_name]
                codes = qparams.qmin, qparams.qmax
                ends = [(code - qparams.zero_point).astype(np.float32) * qparams.scale for code in codes]
                # What lies outside a range may be what no reader needs.
                expected = jnp.clip(expected, *ends)
                rounded.values[step] = _on_grid(jnp.clip(rounded.values[step], *ends), qparams.scale)
            elif step.op in ("sigmoid", "tanh", "softmax"):
                rounded.values[step] = _on_grid(rounded.values[step], np.float32(256.0**-step.dtype.itemsize))
            found.append(_channel_error(rounded.values[step], expected))
        return [], found

    measure = jax.jit(lambda inputs, state: automatically_sharded(errors, inputs, state)[1])
    found = dict(zip(steps, jax.device_get(measure(sample.inputs, (weights, dict(ranges))))))
    growth = {step: found[step] - max((found[x] for x in step.sources), default=0) for step in steps}
    return max(steps, key=lambda step: (step.dtype is not None and step.op not in MOVES, np.nan_to_num(growth[step])))


def _on_grid(x: jax.Array, step: Any) -> jax.Array:
    return jnp.round(x / step) * step


def _channel_error(actual: jax.Array, expected: jax.Array) -> jax.Array:
    actual, expected = (jnp.asarray(x).astype(jnp.float32) for x in (actual, expected))
    errors, sizes = (jnp.sum(jnp.square(x), range(x.ndim - 1)) for x in (actual - expected, expected))
    return jnp.sqrt(jnp.minimum(errors / jnp.maximum(sizes, np.float32(1e-30)), 1)).mean()
