"""Times contestants alternately, and reports ratios."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import jax
import numpy as np

# One under `taskset -c 0`, which shows what a peer owes to its threading.
THREADS = min(2, len(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else 2
OURS = "jqops"
# Long enough for a runtime's spinning workers to go to sleep.
_IDLE_SECONDS = 0.15
_BURST_SECONDS = 0.12


@dataclasses.dataclass(frozen=True)
class Row:
    """Our figure beside the peers'. `goal` bounds our ratio to the first peer."""

    work: str
    figures: dict[str, float]
    goal: float | None = None
    unit: str = "ms"

    @property
    def ratio(self) -> float:
        ours, first, *_ = self.figures.values()
        return ours / first


def race(contestants: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Milliseconds a call: the median over alternating rounds, each the median of a short burst."""
    samples: dict[str, list[float]] = {name: [] for name in contestants}
    for call in contestants.values():
        jax.block_until_ready(call())
    for _ in range(rounds):
        for name, call in contestants.items():
            time.sleep(_IDLE_SECONDS)
            burst: list[float] = []
            while sum(burst) < _BURST_SECONDS or (len(burst) < 3 and sum(burst) < 1):
                start = time.perf_counter()
                call()
                burst.append(time.perf_counter() - start)
            samples[name].append(statistics.median(burst))
    return {name: 1e3 * statistics.median(times) for name, times in samples.items()}


def blocking(function: Callable[..., jax.Array], *arguments: object) -> Callable[[], object]:
    """A contestant that calls a function giving one JAX array, and waits for it."""
    return lambda: function(*arguments).block_until_ready()


def require_equal(work: str, actual: object, expected: object) -> None:
    np.testing.assert_array_equal(actual, expected, f"{work}: the codes differ, so no timing is worth having")


def machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    processor = next(
        (line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine()
    )
    packages = ("jax", "flax", "ai-edge-litert", "onnxruntime", "qwix", "llvmlite")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return f"{processor}, {THREADS} of {os.cpu_count()} cores; Python {platform.python_version()}, {versions}"


def table(rows: Iterable[Row]) -> str:
    lines = ["| Work | jqops | Peers (our ratio to each) | Goal |", "|---|---|---|---|"]
    for row in rows:
        (_, ours), *peers = row.figures.items()
        others = "; ".join(f"{name} {figure:.3g} (**{ours / figure:.2f}**)" for name, figure in peers)
        goal = "" if row.goal is None else f"≤ {row.goal}: {'met' if row.ratio <= row.goal else 'missed'}"
        lines.append(f"| {row.work} | {ours:.3g} {row.unit} | {others} | {goal} |")
    return "\n".join(lines)


def plot(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 1.5 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{row.work} / {list(row.figures)[1]}" for row in rows]
    colours = ["tab:red" if row.goal is not None and row.ratio > row.goal else "tab:blue" for row in rows]
    axes.bar_label(axes.barh(labels, [row.ratio for row in rows], color=colours), fmt="%.2f", padding=2)
    axes.scatter(
        [np.nan if row.goal is None else row.goal for row in rows], labels, marker="|", color="k", label="goal"
    )
    axes.axvline(1, color="grey", linewidth=0.5)
    axes.set(xscale="log", xlabel="jqops over the peer (less is better)", ylim=(len(rows), -1))
    axes.legend()
    figure.suptitle(title, fontsize=8)
    figure.savefig(path, dpi=120)
