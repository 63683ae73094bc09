"""`quantize_function`: the converter for any JAX function of a pytree of weights."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arithmetic.staging import is_traced
from .._graph.capture import parameter_names
from .._ir.ir import naming
from .._targets import DEFAULT_TARGET, Target, TargetLike
from . import domains
from .conversion import convert
from .forward import forward
from .origins import Origin
from .program import Converter
from .ranges import RangeMode, covering, followed
from .rules import Rule
from .tracing import Source

_FIELDS = ("low", "high", "batches")


def quantize_function(
    fn: Callable[..., Any],
    params: Any,
    calibration_batches: Iterable[Any],
    *,
    rules: Sequence[Rule] = (),
    calibration: str = "minmax",
    percentile: float = 99.99,
    ranges: RangeMode | None = None,
    target: TargetLike = DEFAULT_TARGET,
    check_accuracy: bool = True,
    progress: bool | None = None,
) -> tuple[Callable[..., tuple[Any, dict[str, Any]]], dict[str, Any]]:
    """A quantization-aware version of `fn(params, *inputs)`, and its state. It needs no Flax.

    It is called as `y, state = apply(params, state, *inputs, train=False)`, under any of JAX's transformations that
    the operators take. Its forward pass is the target's integer arithmetic, and its gradients reach `params` straight
    through. With `train=True`, the ranges in the new state have taken in the batch.

    Args:
        fn: a pure function, as it runs in inference.
        params: any pytree. Its arrays are the weights; other leaves, such as an Equinox module's functions, are fixed.
        calibration_batches: arrays, or tuples of `fn`'s arguments after `params`. They are read once.
        rules: they select by the weights' paths, such as "layers/0". An operator without weights belongs to the
            latest layer that leads to it.
        calibration: "minmax", "percentile" or "mse", as for `nn.quantize_model`.
        percentile: what "percentile" keeps.
        ranges: what they do with `train=True`: "elastic", "moving" or "fixed", as for `nn.quantize_model`.
        target: whose arithmetic to use.
        check_accuracy: whether to compare the results with `fn`'s, on some of the calibration batches.
        progress: whether to show a progress bar; by default, only on a terminal or in a notebook.

    >>> import jax, numpy as np, jqops as jq
    >>> params, x = {"hidden": {"w": np.eye(3, 2, dtype=np.float32)}}, np.eye(3, dtype=np.float32)
    >>> apply, state = jq.quantize_function(lambda params, x: jax.nn.relu(x @ params["hidden"]["w"]), params, [x])
    >>> [(node.name, node.op.name) for node in jq.capture(lambda x: apply(params, state, x)[0], x).nodes]
    [('hidden', 'dense')]
    """
    if not callable(fn):
        raise TypeError(f"quantize_function: got a {type(fn).__name__} first. Expected a function fn(params, *inputs).")
    if ranges == "learned":
        raise ValueError(
            "quantize_function: got ranges='learned', but the state takes no gradient. Choose 'elastic', 'moving' or "
            "'fixed'."
        )
    source = _FunctionSource(fn, params)
    weights = [*map(jnp.asarray, source.weights_of(params))]
    with _in_own_words():
        done = convert(
            "quantize_function",
            source,
            weights,
            calibration_batches,
            rules=rules,
            calibration=calibration,
            percentile=percentile,
            ranges=ranges,
            target=target,
            check_accuracy=check_accuracy,
            progress=progress,
        )
    apply = _Apply(done.converter, source, done.target, done.mode)
    tracked = {name: dict(zip(_FIELDS, map(jnp.float32, (*bounds, 1)))) for name, bounds in done.bounds.items()}
    # In a key, so that a state made under other rules shows under `jit` too.
    return apply, {"ranges": tracked, apply.stamp: jnp.zeros((), jnp.int32)}


class _FunctionSource(Source):
    def __init__(self, fn: Callable[..., Any], params: Any) -> None:
        leaves, tree = jax.tree.flatten_with_path(params)
        self._tree: Any = tree
        arrays = {at: x for at, (_, x) in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray | np.generic)}
        self._fn, self._shapes = fn, {at: x.shape for at, x in arrays.items()}
        self._fixed = {at: x for at, (_, x) in enumerate(leaves) if at not in arrays}
        self._names = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves]
        self.paths = [tuple(self._names[at].split("/")) for at in arrays]
        self.layers, self.parameters = {"", *map("/".join, self.paths)}, parameter_names(fn)[1:]

    def origin_of(self, index: int) -> Origin:
        path = self.paths[index]
        return Origin("/".join(path[:-1] or path), "/".join(path))

    def weights_of(self, params: Any) -> list[Any]:
        leaves, tree = jax.tree.flatten(params)
        if tree != self._tree:
            raise ValueError(
                f"quantize_function: got params of structure {tree!s:.200}, but converted {self._tree!s:.200}. "
                "Call apply(params, state, *inputs) with the whole pytree."
            )
        for at, x in enumerate(leaves):
            now, then = (np.shape(x), self._shapes[at]) if at in self._shapes else (x, self._fixed[at])
            if not is_traced(now) and now != then:
                raise ValueError(
                    f"quantize_function: {self._names[at]!r} is {now}, but was {then} when it was converted. Only the "
                    "values of arrays may change; convert again."
                )
        return [leaves[at] for at in self._shapes]

    def call(self, weights: Sequence[Any], inputs: Sequence[Any], mode: Hashable) -> tuple[Any, list[Any]]:
        leaves = self._fixed | dict(zip(self._shapes, weights))
        return self._fn(self._tree.unflatten(leaves[at] for at in sorted(leaves)), *inputs), list(weights)

    def training_modes(self) -> Iterator[Hashable]:
        return iter(())


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Apply:
    converter: Converter
    source: _FunctionSource
    target: Target
    mode: RangeMode

    @property
    def stamp(self) -> str:
        return f"rules_{self.converter.first_program.fingerprint:08x}"

    def __call__(self, params: Any, state: Any, *inputs: Any, train: bool = False) -> tuple[Any, dict[str, Any]]:
        weights, names = self.source.weights_of(params), self.converter.first_program.ranges.keys()
        if not (isinstance(state, Mapping) and self.stamp in state and state.get("ranges", {}).keys() == names):
            raise ValueError(
                "quantize_function: the state is not this function's, or was made under other rules. Call "
                "apply(params, state, *inputs) with the state that came with `apply`, or one that it returned."
            )
        if is_traced(train):
            raise TypeError("quantize_function: `train` is traced. Use jax.jit(apply, static_argnames='train').")
        with _in_own_words():
            program, arrays = self.converter.prepare(inputs)
            domains.check_inputs(program, arrays)
        qparams, tracked = {}, dict(state["ranges"])
        for name, x in program.ranges.items():
            with naming(f"the range {name!r}"):
                qparams[name] = covering(tracked[name]["low"], tracked[name]["high"], x.code_type)
        watched = frozenset(names if train and self.mode != "fixed" else ())
        results, (extremes, _) = forward(program, self.target, watched, False, weights, qparams, None, True, arrays)
        for name, bounds in extremes.items():
            tracked[name] = dict(zip(_FIELDS, followed(self.mode, [tracked[name][key] for key in _FIELDS], bounds)))
        return program.trace.output_tree.unflatten(results), {**state, "ranges": tracked}


@contextlib.contextmanager
def _in_own_words() -> Iterator[None]:
    """The converter's errors are worded for `nn.quantize_model`."""

    def reworded(text: Any) -> Any:
        return text.replace("quantize_model", "quantize_function").replace("nn.Rule", "jq.Rule")

    try:
        yield
    except (TypeError, ValueError) as error:
        error.args = tuple(reworded(x) if isinstance(x, str) else x for x in error.args)
        if hasattr(error, "__notes__"):
            error.__notes__ = [*map(reworded, error.__notes__)]
        raise
