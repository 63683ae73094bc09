"""Compiles a graph that is called directly on a CPU. For a small one, a call costs as much as the arithmetic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from ..._ir.structure import Structure

# Up to this many elements in a tensor, waking a second thread costs more than it saves.
_SMALL_TENSOR = 1 << 16
# Larger constants are operands of products, which would have them copied out of the table.
_LARGEST_POOLED = 4096
_WORDS_IN_CACHE_LINE = 16


def is_only_device_a_cpu() -> bool:
    """Whether a program that is called at once, on concrete inputs, is sure to be lowered for one CPU."""
    return jax.default_backend() == "cpu" and jax.device_count() == 1


def jit_for_cpu(function: Callable[[Any], Any], **options: Any) -> Callable[[Any], Any]:
    """`function`, compiled with AVX-512 at its full width. Only an outermost `jit` takes compiler options."""
    return jax.jit(function, compiler_options={"xla_cpu_prefer_vector_width": 512, **options})


def is_small(structure: Structure, inputs: Sequence[Any]) -> bool:
    """Whether every loop over these inputs is too short to share between threads."""
    declared = sum(math.prod(structure.tensors[index].shape) for index in structure.inputs)
    largest = max((math.prod(structure.tensors[index].shape) for index in structure.producers), default=0)
    return largest * sum(math.prod(x.shape) for x in inputs) <= _SMALL_TENSOR * declared


def jit_small(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`function`, compiled without parallel loops."""

    def program(inputs: Any) -> Any:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(inputs)
        results = jax.core.eval_jaxpr(traced.jaxpr, _pooled(traced.consts), *jax.tree.leaves(inputs))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return jit_for_cpu(program, xla_disable_hlo_passes="cpu-parallel-task-assigner")


def outside_traces(program: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`program`, run at once on concrete inputs even while a function is being traced."""
    with jax.core.eval_context():
        untraced = get_opaque_trace_state()

    def call(inputs: Any) -> Any:
        if get_opaque_trace_state() == untraced:  # a quarter of the context's cost
            return program(inputs)
        with jax.core.eval_context():
            return program(inputs)

    return call


def _pooled(constants: Sequence[Any]) -> list[Any]:
    """The constants, with the int32 arrays as slices of one table. Every call allocates a handle for each buffer."""
    chosen = {
        at: np.asarray(x) for at, x in enumerate(constants) if x.dtype == np.int32 and 1 < x.size <= _LARGEST_POOLED
    }
    rows = [np.pad(x.ravel(), (0, -x.size % _WORDS_IN_CACHE_LINE)) for x in chosen.values()]
    table = jax.lax.optimization_barrier(np.concatenate([np.zeros(0, np.int32), *rows]))
    pooled = list(constants)
    for (at, x), start in zip(chosen.items(), itertools.accumulate(map(len, rows), initial=0)):
        pooled[at] = jax.lax.slice(table, (start,), (start + x.size,)).reshape(x.shape)
    return pooled
