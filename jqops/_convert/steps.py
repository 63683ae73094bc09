"""The operators that a model is made of, before they have code types."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._arrays.qparams import QParams
from .._core.operator import Shape
from .origins import Origin
from .terms import Term, in_order

LINEAR = frozenset({"conv2d", "conv_transpose2d", "dense"})
VIEWS = frozenset({"reshape", "transpose"})
# These give their first operand, but for what they do in training.
IDENTITIES = frozenset({"dropout", "stop_gradient", "guided", "measure"})
# These round nothing, so they take whatever type arrives.
MOVES = VIEWS | IDENTITIES | {"strided_slice", "pad", "gather", "resize_nearest"}
# The result is some of the first operand's values.
SELECTING = MOVES | {"max_pool2d", "reduce_max", "reduce_min"}
# Devices cannot rescale in these, so the operands and the result share one range.
SHARING = frozenset({"concatenate", "minimum", "maximum"})
# The operator itself prescribes the result's parameters.
PRESCRIBED = frozenset({"sigmoid", "tanh", "softmax", "log_softmax", "embed", "argmax"})
BROADCASTING = frozenset({"add", "subtract", "multiply", "minimum", "maximum", "mask"})

_MOST_COPIES_JOINED = 8


class Measured(NamedTuple):
    """A BatchNorm, whose input is not stored once it is folded."""

    mark: Term
    # What makes that input of the first operand of the step that it is folded into.
    replay: tuple[Step, ...] = ()


@dataclasses.dataclass(eq=False, repr=False)
class Step:
    """One operator; `op` is the name of its public function, where it has one."""

    op: str
    # Terms are constants, and None is an absent bias or scale.
    inputs: tuple[Any, ...]
    shape: Shape
    origin: Origin
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The parameters, for each code type, of a result whose values are known without measuring them.
    grid: Callable[[Any], QParams] | None = None
    # The value of the float model that it computes, if there is one.
    term: Term | None = None
    # The BatchNorms whose statistics its constants hold.
    norms: tuple[Measured, ...] = ()

    # Filled in by `formats`.
    name: str = ""
    # The name without the number that tells it from earlier ones.
    family: str = ""
    # The type of the codes; None for floats and indices.
    dtype: Any = None
    weight_bits: int = 8
    range_name: str | None = None
    # Whether an average pool has a range of its own.
    rescales: bool = False

    @property
    def inherits(self) -> bool:
        """Whether the result has the parameters of the first operand."""
        return self.op in SELECTING or (self.op in ("avg_pool2d", "resize_bilinear") and not self.rescales)

    @property
    def shares(self) -> bool:
        return self.op in SHARING and self.grid is None

    @property
    def setter(self) -> Step:
        """The step that chose the parameters of this one's result."""
        step = self
        while step.inherits:
            step = step.inputs[0]
        return step

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def sources(self) -> list[Step]:
        return [x for x in self.inputs if isinstance(x, Step)]


Value: TypeAlias = Step | Term


def ordered(results: Iterable[Step]) -> list[Step]:
    return in_order(results, lambda step: step.sources)


def count_readers(results: Sequence[Step]) -> collections.Counter[Step]:
    return collections.Counter([*results, *(x for step in ordered(results) for x in step.sources)])


def readers_of(results: Sequence[Step]) -> dict[Step, list[Step | None]]:
    """None stands for the caller, who reads the results."""
    found: dict[Step, list[Step | None]] = {step: [None] * results.count(step) for step in ordered(results)}
    for step in found:
        for x in step.sources:
            found[x].append(step)
    return found


def path_of(origin: Origin, name: str) -> str:
    return "/".join(filter(None, (origin.layer, name)))


def sole_producer(x: Step, has_one_reader: Callable[[Step], bool]) -> tuple[Step | None, list[Step]]:
    """The step that computes `x` for this reader alone, and the views between, last first."""
    views = []
    while has_one_reader(x) and x.op in VIEWS:
        views.append(x)
        x = x.inputs[0]
    return x if has_one_reader(x) and x.grid is None else None, views


def unary(op: str, x: Step, origin: Origin, **options: Any) -> Step:
    return Step(op, (x,), x.shape, origin, options)


def binary(op: str, a: Value, b: Value, origin: Origin, grid: Any = None, **options: Any) -> Step:
    return Step(op, (a, b), np.broadcast_shapes(a.shape, b.shape), origin, options, grid)


def affine(x: Step, scale: Term | None, offset: Term | None, origin: Origin) -> Step:
    """x · scale + offset, with constants of x's rank."""
    shape = np.broadcast_shapes(*(part.shape for part in (x, scale, offset) if part is not None))
    return Step("affine", (x, scale, offset), shape, origin)


def reshape(x: Step, shape: Sequence[int], origin: Origin) -> Step:
    shape = tuple(map(int, shape))
    return x if x.shape == shape else Step("reshape", (x,), shape, origin, {"shape": shape})


def transpose(x: Step, axes: Sequence[int], origin: Origin) -> Step:
    axes = tuple(map(int, axes))
    if axes == tuple(range(x.ndim)):
        return x
    return Step("transpose", (x,), tuple(x.shape[axis] for axis in axes), origin, {"axes": axes})


def sliced(x: Step, slices: dict[int, slice], origin: Origin) -> Step:
    parts = [slices.get(axis, slice(None)) for axis in range(x.ndim)]
    kept = [range(size)[part] for size, part in zip(x.shape, parts)]
    if kept == [*map(range, x.shape)]:
        return x
    starts, stops, strides = zip(*((part.start, part.stop, part.step) for part in parts))
    options = {"starts": starts, "stops": stops, "strides": strides}
    return Step("strided_slice", (x,), tuple(map(len, kept)), origin, options)


def concatenate(parts: Sequence[Value], axis: int, origin: Origin) -> Step:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return Step("concatenate", tuple(parts), tuple(shape), origin, {"axis": axis})


def take(x: Step, indices: Value, axis: int, origin: Origin) -> Step:
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return Step("gather", (x, indices), shape, origin, {"axis": axis})


def broadcast(x: Step, shape: Shape, origin: Origin) -> Step:
    """`x`, of the same rank, really repeated to `shape`."""
    for axis, size in enumerate(shape):
        if x.shape[axis] != size and size <= _MOST_COPIES_JOINED:
            x = concatenate([x] * size, axis, origin)
        elif x.shape[axis] != size:
            x = take(x, Term("literal", (), (size,), np.int32, {"value": np.zeros(size, np.int32)}), axis, origin)
    return x


def without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def regrouped(x: Step, old: Shape, new: Shape, origin: Origin) -> Step:
    """`x`, which stands for its broadcast to `old`, reshaped to `new`. It is repeated only if need be."""
    if without_ones(old) != without_ones(new):
        return reshape(broadcast(x, old, origin), new, origin)
    sizes = (size for size, whole in zip(x.shape, old) if whole != 1)
    return reshape(x, [1 if whole == 1 else next(sizes) for whole in new], origin)


def moved(term: Term, x: Step) -> Step:
    """The result of a term that only rearranges `x`. Like `x`, it may stand for its own broadcast."""
    origin, params, old = term.origin, term.params, term.inputs[0].shape
    if term.op == "broadcast_in_dim":
        sizes = dict(zip(params["broadcast_dimensions"], x.shape))
        return reshape(x, [sizes.get(axis, 1) for axis in range(term.ndim)], origin)
    if term.op == "transpose":
        return transpose(x, params["permutation"], origin)
    if term.op == "stop_gradient":
        return unary("stop_gradient", x, origin)
    if term.op in ("reshape", "squeeze", "expand_dims"):
        return regrouped(x, old, term.shape, origin)
    return reshape(sliced(broadcast(x, old, origin), _slices(term), origin), term.shape, origin)


def moves(term: Term) -> bool:
    """Whether `moved` takes it."""
    views = ("broadcast_in_dim", "transpose", "stop_gradient", "reshape", "squeeze", "expand_dims")
    if term.op == "dynamic_slice":
        return all(start.is_fixed for start in term.inputs[1:])
    return term.op in (*views, "slice", "rev", "split", "unstack")


def _slices(term: Term) -> dict[int, slice]:
    params = term.params
    if term.op == "rev":
        return dict.fromkeys(params["dimensions"], slice(None, None, -1))
    if term.op in ("split", "unstack"):
        at = params["position"]
        sizes = params.get("sizes", [1] * (at + 1))
        return {params["axis"]: slice(int(sum(sizes[:at])), int(sum(sizes[: at + 1])))}
    if term.op == "dynamic_slice":
        room = np.subtract(term.inputs[0].shape, term.shape)
        starts = np.clip([int(start.value) for start in term.inputs[1:]], 0, room).tolist()
        return {axis: slice(start, start + term.shape[axis]) for axis, start in enumerate(starts)}
    bounds = zip(params["start_indices"], params["limit_indices"], params["strides"] or [1] * term.ndim)
    return {axis: slice(*map(int, part)) for axis, part in enumerate(bounds)}
