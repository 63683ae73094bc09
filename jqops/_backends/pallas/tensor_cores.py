"""How a block sums one tile of int8 products on each generation of NVIDIA's tensor cores.

Both pipeline TMA loads into shared memory, and hand the sums to the epilogue in strips of columns.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..._arithmetic.staging import Value
from .platforms import UnsupportedError

# The columns that the epilogue takes at a time, so that its terms fit in registers beside the sums.
STRIP = 64
WARPGROUP_SUMS = 128 * 128  # half of a warpgroup's registers
_SHARED_BYTES = 226 * 1024  # a block's limit, less room for barriers

# Takes the warpgroup's number, and a function from a strip's first column to its sums.
Finish = Callable[[Value, Callable[[int], jax.Array]], None]


@dataclasses.dataclass(frozen=True)
class _Block:
    m: int
    n: int
    k: int
    # Over all results, for one element.
    result_bytes: int

    def __post_init__(self) -> None:
        if self.n > 256 or self.m * self.n > 2 * WARPGROUP_SUMS or self.stages < 2:
            raise UnsupportedError(
                f"tiles of m={self.m}, n={self.n} and k={self.k} do not fit a GPU. Keep n within 256, m·n "
                f"within {2 * WARPGROUP_SUMS}, and (m + n)·k within {self.room(1) // 2}."
            )

    @property
    def warpgroups(self) -> int:
        """How many share the tile's rows."""
        return 1

    @property
    def stages(self) -> int:
        """How many steps' operands are in shared memory at once.

        If three fit twice over, two blocks share a multiprocessor: one's epilogue hides in the other's sums.
        """
        alone, shared = (self.room(blocks) // ((self.m + self.n) * self.k) for blocks in (1, 2))
        return min(shared if shared >= 3 else alone, 4)

    def room(self, blocks: int) -> int:
        return _SHARED_BYTES // blocks - self.m * STRIP * self.result_bytes

    def pipeline(self, operands: Sequence[Any], tile: Sequence[Value], delay_release: int = 0) -> Any:
        """The options of a pipeline along K, for the tile at these block indices."""

        def spec(size: int, index: Value) -> Any:
            options: Any = {"transforms": swizzled(self.k, np.dtype(np.int8)), "delay_release": delay_release}
            return plgpu.BlockSpec((size, self.k), lambda step: (index, step), **options)

        return {
            "grid": (operands[0].shape[1] // self.k,),
            "in_specs": list(map(spec, (self.m, self.n), tile)),
            "max_concurrent_steps": self.stages,
        }


class Hopper(_Block):
    """wgmma, with the sums in registers. Past 128×128 they take two warpgroups, and a third does the loads."""

    layout: ClassVar = plgpu.Layout.WGMMA

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.m % (64 * self.warpgroups):
            raise UnsupportedError(f"two warpgroups cannot share a tile of m={self.m}. Use 128 or 256.")

    @property
    def warpgroups(self) -> int:
        return 1 if self.m * self.n <= WARPGROUP_SUMS else 2

    @property
    def launch(self) -> dict[str, Any]:
        return {} if self.warpgroups == 1 else {"num_threads": 3, "thread_name": "warpgroup"}

    def run(self, operands: Sequence[Any], tile: Sequence[Value], finish: Finish) -> None:
        alone, height = self.warpgroups == 1, self.m // self.warpgroups
        group: Value = np.int32(0) if alone else lax.axis_index("warpgroup")
        # A lone warpgroup leaves one product in flight while it waits for the next operands.
        options = self.pipeline(operands, tile, delay_release=int(alone))

        def step(_: Any, a: Any, b: Any, total_ref: Any) -> Any:
            plgpu.wgmma(total_ref, a if alone else a.at[pl.ds(group * height, height)], b.transpose((1, 0)))
            plgpu.wgmma_wait(int(alone))
            return total_ref

        def compute(accumulate: Callable[[Any], Any]) -> None:
            def sum_products(total_ref: Any) -> jax.Array:
                accumulate(total_ref)
                return total_ref[...]

            total = pl.run_scoped(sum_products, plgpu.ACC((height, self.n), np.dtype("int32")))
            finish(group, lambda start: total[:, start : start + STRIP])

        if alone:
            compute(lambda ref: plgpu.emit_pipeline(lambda s, a, b: step(s, a, b, ref), **options)(*operands))
        else:
            plgpu.emit_pipeline_warp_specialized(
                step,
                memory_registers=40,
                num_compute_wgs=2,
                wg_axis="warpgroup",
                compute_context=compute,
                **options,
            )(*operands)


class Blackwell(_Block):
    """tcgen05, which replaces wgmma, with the sums in tensor memory."""

    layout: ClassVar = plgpu.Layout.TCGEN05
    launch: ClassVar[dict[str, Any]] = {}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.m != 128:
            raise UnsupportedError(f"got a tile of m={self.m}, but on Blackwell it must be 128.")

    def run(self, operands: Sequence[Any], tile: Sequence[Value], finish: Finish) -> None:
        def compute(total_ref: Any, barriers: Any) -> None:
            def step(indices: Any, a: Any, b: Any) -> None:
                # With a barrier for each stage, none completes twice before a slow warp has seen it once.
                done = barriers.at[lax.rem(indices[0], np.int32(self.stages))]
                plgpu.tcgen05_mma(total_ref, a, b.transpose((1, 0)), done, accumulate=indices[0] > 0)
                plgpu.barrier_wait(done)

            plgpu.emit_pipeline(step, **self.pipeline(operands, tile))(*operands)
            finish(np.int32(0), lambda start: plgpu.async_load_tmem(total_ref.at[:, start : start + STRIP]))
            plgpu.wait_load_tmem()

        barriers = plgpu.Barrier(num_barriers=self.stages, orders_tensor_core=True)
        pl.run_scoped(compute, plgpu.TMEM((self.m, self.n), np.int32), barriers)


def swizzled(width: int, dtype: np.dtype) -> tuple[Any, Any]:
    """The arrangement of a matrix in shared memory that tensor cores read, and that spares bank conflicts."""
    swizzle = min(width * dtype.itemsize, 128)
    tiling = (8, swizzle // dtype.itemsize)
    return plgpu.TilingTransform(tiling), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
