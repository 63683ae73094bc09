"""A function of pytrees, seen as a function from one vector to another."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays.qarray import QArray, assemble, real_values
from .._arrays.qparams import QParams

_real_values = jax.jit(real_values)


def is_qarray(x: Any) -> bool:
    return isinstance(x, QArray)


def is_float(x: Any) -> bool:
    return isinstance(x, float) or (
        isinstance(x, jax.Array | np.ndarray | np.generic) and jnp.issubdtype(x.dtype, jnp.floating)
    )


class Elements:
    """Named arrays, numbered element by element."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self.names = list(arrays)
        self.shapes = [array.shape for array in arrays.values()]
        self.dtypes = [array.dtype for array in arrays.values()]
        ends = itertools.accumulate(map(math.prod, self.shapes), initial=0)
        self.size = sum(map(math.prod, self.shapes))
        self._spans = [slice(*span) for span in itertools.pairwise(ends)]

    def split(self, vector: np.ndarray) -> list[np.ndarray]:
        parts = zip(self._spans, self.shapes, self.dtypes)
        return [vector[span].astype(dtype).reshape(shape) for span, shape, dtype in parts]

    def describe(self, position: int) -> str:
        name, shape, span = next(part for part in zip(self.names, self.shapes, self._spans) if position < part[2].stop)
        index = tuple(map(int, np.unravel_index(position - span.start, shape)))
        return f"{name}, index {index}" if shape else name


def joined(arrays: Sequence[Any]) -> np.ndarray:
    return np.concatenate([np.asarray(array).ravel() for array in arrays], dtype=np.float64, casting="unsafe")


class Arguments:
    """The arguments of a function, and which of their leaves are checked."""

    def __init__(self, args: tuple[Any, ...], argnums: Sequence[int] | None, with_qarrays: bool) -> None:
        def is_leaf(x: Any) -> bool:
            return is_qarray(x) or (argnums is None and isinstance(x, QParams))

        keyed, self.structure = jax.tree.flatten_with_path(args, is_leaf=is_leaf)
        self.leaves = [leaf for _, leaf in keyed]
        checked = [
            (path[0].idx, at, f"argument {path[0].idx}{jax.tree_util.keystr(path[1:])}")
            for at, (path, leaf) in enumerate(keyed)
            if (argnums is None or path[0].idx in argnums) and (is_float(leaf) or (with_qarrays and is_qarray(leaf)))
        ]
        if argnums is not None:
            checked.sort(key=lambda entry: argnums.index(entry[0]))
        self.argnums = {argnum for argnum, _, _ in checked}
        self.positions = [at for _, at, _ in checked]
        self.values = [_as_reals(self.leaves[at]) for at in self.positions]
        self.elements = Elements({name: x for (_, _, name), x in zip(checked, self.values)})

    def quantized(self, values: Sequence[jax.Array]) -> tuple[Any, ...]:
        """The arguments at `values`. A QArray keeps its codes, and passes its gradient to its value."""
        leaves = list(self.leaves)
        for at, value in zip(self.positions, values):
            old = leaves[at]
            leaves[at] = assemble(old.codes, old.qparams, value) if is_qarray(old) else jnp.asarray(value)
        return jax.tree.unflatten(self.structure, leaves)

    def real(self, values: Sequence[jax.Array]) -> tuple[Any, ...]:
        """The arguments at `values`, with real values in place of every QArray."""
        leaves = [real_values(leaf) if is_qarray(leaf) else leaf for leaf in self.leaves]
        for at, value in zip(self.positions, values):
            leaves[at] = jnp.asarray(value)
        return jax.tree.unflatten(self.structure, leaves)


def _as_reals(leaf: Any) -> np.ndarray:
    array = np.asarray(_real_values(leaf) if is_qarray(leaf) else leaf)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))


def real_outputs(result: Any) -> dict[str, Any]:
    """The float arrays in `result` by name, with QArrays dequantized."""
    return {
        f"output{jax.tree_util.keystr(path)}": real_values(leaf) if is_qarray(leaf) else jnp.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(result, is_leaf=is_qarray)
        if is_qarray(leaf) or is_float(leaf)
    }


class Flat:
    """A function from the checked leaves to named arrays, called with and returning float64 vectors."""

    def __init__(self, function: Callable[[list[Any]], dict[str, jax.Array]], arguments: Arguments) -> None:
        self._function, self.inputs, self.x = function, arguments.elements, joined(arguments.values)
        self._forward: Any = jax.jit(self.listed)
        self._backward: Callable[..., Any] = jax.jit(self._vjp)
        self.traceable = True
        try:
            self._forward.eval_shape(arguments.values)
        except Exception:  # it needs concrete values; any other error comes back from the plain call
            self._forward, self._backward, self.traceable = self.listed, self._vjp, False
        if not self.traceable:
            self.listed(arguments.values)

    def listed(self, values: list[Any]) -> list[jax.Array]:
        named = self._function(values)
        self.outputs = Elements(named)
        return list(named.values())

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return joined(self._forward(self.inputs.split(x)))

    def pull_back(self, x: np.ndarray, cotangent: np.ndarray) -> np.ndarray:
        arguments = self.inputs.split(x), self.outputs.split(cotangent)
        try:
            return joined(self._backward(*arguments))
        except jax.errors.JAXTypeError:  # only the backward rule needs concrete values
            self._backward = self._vjp
        return joined(self._backward(*arguments))

    def _vjp(self, values: list[Any], cotangents: list[Any]) -> list[jax.Array]:
        return jax.vjp(self.listed, [*map(jnp.asarray, values)])[1]([*map(jnp.asarray, cotangents)])[0]
