"""`quantize_model`, and the module that it returns."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx, traverse_util

from .._graph.tuning import capturing
from .._qparams import QParams
from .._sharding import automatically_sharded
from .._targets import DEFAULT_TARGET, Target, TargetLike, get_target
from ._convert import calibration as calibrating
from ._convert.execution import Run
from ._convert.program import Converter, Program
from ._convert.rules import Rule
from ._convert.sources import open_model
from ._linen import linen_view
from ._ranges import Range, RangeMode

# Raised when the paths or the meaning of a model's state change.
CHECKPOINT_FORMAT = 1


def quantize_model(
    float_model: nnx.Module | linen.Module,
    calibration_batches: Iterable[Any],
    *,
    rules: Sequence[Rule] = (),
    calibration: str = "minmax",
    percentile: float = 99.99,
    ranges: RangeMode = "fixed",
    target: TargetLike = DEFAULT_TARGET,
    call_kwargs: Mapping[str, Any] | None = None,
    rngs: nnx.Rngs | None = None,
    progress: bool | None = None,
) -> QuantizedModel:
    """A quantization-aware copy of a float Flax model, in eval mode. The float model is not changed.

    Its forward pass is the target's integer arithmetic, and its gradients reach the float weights straight
    through. BatchNorm keeps its running statistics; its scale and bias go on training.

    Args:
        float_model: an NNX module, or a Linen module as `module.bind(variables)`.
        calibration_batches: inputs of the model, without labels: arrays, or tuples of its arguments. They are
            read once, and not kept.
        rules: which layers get other widths than 8 bits, or stay in float.
        calibration: a range covers all values ("minmax"), leaves out the tails beyond `percentile`
            ("percentile"), or has the least squared error ("mse").
        ranges: in train mode they stay "fixed", follow a "moving" average of the extremes, or are "learned".
        target: whose arithmetic to use.
        call_kwargs: keyword arguments for the model's `__call__`, such as {"train": False}.
        rngs: seeds dropout; by default `nnx.Rngs(0)`.
        progress: whether to show a progress bar; by default, only on a terminal or in a notebook.

    Raises:
        ValueError: for what cannot be converted, naming the layer and the line.

    >>> import numpy as np, jqops as jq
    >>> from flax import nnx
    >>> from jqops import nn
    >>> x = np.eye(3, dtype=np.float32)
    >>> model = nn.quantize_model(nnx.Sequential(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), nnx.relu), [x])
    >>> [(node.name, node.op.name, node.op.activation) for node in jq.capture(model, x).nodes]
    [('layers/0', 'dense', 'relu')]
    """
    if calibration not in calibrating.METHODS:
        raise ValueError(f"quantize_model: got calibration={calibration!r}. Choose one of {calibrating.METHODS}.")
    if ranges not in ("fixed", "moving", "learned"):
        raise ValueError(f"quantize_model: got ranges={ranges!r}. Choose 'fixed', 'moving' or 'learned'.")
    if not 50 < percentile <= 100:
        raise ValueError(f"quantize_model: got percentile={percentile!r}. Expected a number in (50, 100], like 99.99.")
    if not isinstance(rules, Sequence) or not all(isinstance(rule, Rule) for rule in rules):
        raise TypeError(f"quantize_model: got rules={rules!r}. Expected a list of nn.Rule.")
    source, variables = open_model(float_model, call_kwargs or {})
    weights, target = [variable.get_value() for variable in variables], get_target(target)
    converter = Converter(source, weights, tuple(rules))
    program, bounds = calibrating.calibrate(
        converter,
        weights,
        calibration_batches,
        target=target,
        method=calibration,
        percentile=percentile,
        progress=progress,
    )
    if ranges != "moving" and (empty := [name for name, (low, high) in bounds.items() if low == high == 0]):
        warnings.warn(
            f"quantize_model: {empty[:4]} gave only zeros in calibration, as a zero-initialized layer does, and what "
            "they learn will be clipped. To train them, pass ranges='moving'.",
            stacklevel=2,
        )
    tracked = {name: Range(ranges, initial=bounds[name], dtype=step.dtype) for name, step in program.ranges.items()}
    stream = (rngs or nnx.Rngs(0))["dropout"].fork() if program.has_dropout else None
    model = QuantizedModel(converter, variables, tracked, stream, target)
    model.eval()
    return model


class QuantizedModel(nnx.Module):
    """What `quantize_model` returns: floats in, floats out, and integers between.

    Attributes:
        weights: the float model's variables, in nested dicts under their old paths.
        ranges: a `Range` for each activation, by the name of the operator that gives it.
    """

    def __init__(
        self,
        converter: Converter,
        variables: Sequence[nnx.Variable],
        ranges: dict[str, Range],
        rngs: nnx.RngStream | None,
        target: Target,
    ) -> None:
        self._converter, self.target, self.deterministic = converter, target, False
        self.weights = nnx.data(traverse_util.unflatten_dict(dict(zip(converter.source.paths, variables))))
        self.ranges, self.rngs = nnx.data(ranges), nnx.data(rngs)
        self.checkpoint_format = nnx.Variable(jnp.array(CHECKPOINT_FORMAT, jnp.int32))

    def __call__(self, *inputs: Any, rngs: nnx.Rngs | None = None) -> Any:
        """The model's results for inputs of any shape that the float model takes.

        In train mode, moving ranges take in this batch after it has run. `rngs` replaces the model's own.
        """
        program, arrays = self._converter.prepare(inputs)
        calibrating.check_same_ranges(program, self.ranges, arrays)
        variables = traverse_util.flatten_dict(self.weights)
        weights = [variables[path].get_value() for path in self._converter.source.paths]
        stream = self.rngs if rngs is None or self.rngs is None else rngs["dropout"]
        stream = None if self.deterministic else stream
        watched = frozenset(name for name, tracked in self.ranges.items() if tracked.observing)
        if capturing.get() and (watched or stream is not None):
            raise ValueError("capture: the model has dropout or moving ranges in train mode. Call model.eval() first.")
        key = None if stream is None else stream()
        qparams = {name: tracked.qparams for name, tracked in self.ranges.items()}
        results, extremes = _forward(program, self.target, watched, weights, qparams, key, arrays)
        for name, bounds in extremes.items():
            self.ranges[name].observe(bounds)
        return program.output_tree.unflatten(results)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Follows `nnx.view`.

        Args:
            deterministic: whether to leave dropout out.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    def as_linen(self) -> tuple[linen.Module, dict[str, Any]]:
        """A Linen module and its variables, for a training loop that is written around `apply`.

        The module is called as `apply(variables, *inputs, train=False)`. A Linen model's collections keep
        their paths. Ranges are in the collection "ranges", and dropout draws from the stream "dropout".
        """
        return linen_view(self, self._converter.source.has_collections)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _forward(
    program: Program,
    target: Target,
    watched: frozenset[str],
    weights: Sequence[jax.Array],
    ranges: Mapping[str, QParams],
    key: jax.Array | None,
    inputs: Sequence[jax.Array],
) -> tuple[list[jax.Array], dict[str, jax.Array]]:
    def forward(inputs: Sequence[jax.Array], state: Any) -> Any:
        weights, ranges, key = state
        # The kernels do less when they know that a zero point is zero.
        ranges = {name: q.replace(zero_point=0) if q.dtype == np.int16 else q for name, q in ranges.items()}
        run = Run(weights, inputs, target, ranges, watched, key)
        run.execute(program.steps)
        return [run.values[step] for step in program.results], calibrating.extremes_of(program, run)

    return automatically_sharded(forward, inputs, (weights, ranges, key))
