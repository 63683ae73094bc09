"""In which order to run operators, and where to put their results, so that they need the least memory."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

# Bounds on the searches, which keep them to about a second.
_ORDER_EFFORT, _MOST_CHOICES, _PLAN_EFFORT = 20_000, 8, 8_000


class Task(NamedTuple):
    reads: Collection[int]
    writes: Collection[int]
    # The bytes that it needs only while it runs.
    scratch: int = 0


class Buffer(NamedTuple):
    size: int
    # It is needed from the one time to the other, both included.
    first: int
    last: int


class _Partial(NamedTuple):
    peak: int
    live: int
    ready: tuple[int, ...]
    # The last task, and the same pair for those before it.
    trail: tuple


def lowest_peak_order(tasks: Sequence[Task], sizes: Mapping[int, int], kept: Collection[int]) -> list[int]:
    """An order of `tasks`, by a beam search over the sets that can be done. Values without a size take no memory.

    A value lives from its task, or from the start, until its last reader; those in `kept` live to the end.
    """
    reads = [{x for x in task.reads if x in sizes} for task in tasks]
    writers = {x: at for at, task in enumerate(tasks) for x in task.writes}
    needs = [sum({1 << writers[x] for x in own if x in writers}) for own in reads]
    readers, followers = collections.defaultdict[int, int](int), [set[int]() for _ in tasks]
    for at, own in enumerate(reads):
        for x in own:
            readers[x] |= 1 << at
            if x in writers:
                followers[writers[x]].add(at)
    written = [sum(sizes.get(x, 0) for x in task.writes) for task in tasks]
    # No order gets below this, so lower peaks are all as good.
    floor = max((sum(sizes[x] for x in reads[at]) + written[at] + t.scratch for at, t in enumerate(tasks)), default=0)
    given = sum(sizes[x] for x in {*readers, *kept} if x in sizes and x not in writers)
    beam = {0: _Partial(floor, given, tuple(at for at, mask in enumerate(needs) if not mask), ())}
    for _ in tasks:
        found: dict[int, _Partial] = {}
        for done, (peak, live, ready, trail) in beam.items():
            for at in ready[:_MOST_CHOICES]:
                after, highest = done | 1 << at, max(peak, live + written[at] + tasks[at].scratch)
                if after not in found or highest < found[after].peak:
                    freed = sum(sizes[x] for x in reads[at] if x not in kept and not readers[x] & ~after)
                    opened = sorted(each for each in followers[at] if not needs[each] & ~after)
                    rest = (*opened, *(each for each in ready if each != at))
                    found[after] = _Partial(highest, live + written[at] - freed, rest, (at, trail))
        beam = dict(sorted(found.items(), key=lambda entry: entry[1][:2])[: max(_ORDER_EFFORT // len(tasks), 1)])
    order, ((*_, trail),) = [], beam.values()
    while trail:
        at, trail = trail
        order.append(at)
    return order[::-1]


def usage(buffers: Sequence[Buffer]) -> np.ndarray:
    """The bytes that are needed at each time."""
    changes = np.zeros(max((buffer.last for buffer in buffers), default=0) + 2, np.int64)
    for size, first, last in buffers:
        changes[first] += size
        changes[last + 1] -= size
    return changes.cumsum()[:-1]


def first_fit(buffers: Sequence[Buffer], order: Iterable[int], fixed: Mapping[int, int] | None = None) -> np.ndarray:
    """Offsets: those that are `fixed`, and for each buffer in `order`, the lowest that is free while it lives."""
    sizes, firsts, lasts = np.array(buffers, np.int64).reshape(-1, 3).T
    offsets = np.full(len(buffers), -1, np.int64)
    for at, offset in (fixed or {}).items():
        offsets[at] = offset
    for at in order:
        (others,) = np.nonzero((offsets >= 0) & (firsts <= lasts[at]) & (lasts >= firsts[at]))
        others = others[offsets[others].argsort()]
        # Where the gap before each of them begins, and the space above them all.
        gaps = np.concatenate([[0], np.maximum.accumulate(offsets[others] + sizes[others])])
        offsets[at] = gaps[np.append(offsets[others] - gaps[:-1] >= sizes[at], True).argmax()]
    return offsets


def tight_offsets(buffers: Sequence[Buffer]) -> np.ndarray:
    """The best of several first fits. Each moves the buffer that reached highest in the one before to the front."""
    needed, sizes = usage(buffers), np.array([buffer.size for buffer in buffers])
    crowding = [int(needed[first : last + 1].max()) for _, first, last in buffers]
    keys = ([(-most, -b.size) for most, b in zip(crowding, buffers)], [(b.first, -b.size) for b in buffers], -sizes)
    fits = []
    for key in keys:
        order = sorted(range(len(buffers)), key=key.__getitem__)
        for _ in range(min(_PLAN_EFFORT // len(buffers), 20) + 1):
            fits.append(first_fit(buffers, order))
            if (ends := fits[-1] + sizes).max() == needed.max():
                return fits[-1]
            order.insert(0, order.pop(order.index(int(ends.argmax()))))
    return min(fits, key=lambda offsets: (offsets + sizes).max())
