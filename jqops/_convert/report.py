"""What `diagnose` found, as a table and as a plot."""

from __future__ import annotations

import dataclasses
import os
from typing import Any, Literal

from .._util.plots import new_figure, save_figure
from .._util.text import printable, table
from .rules import Rule

_NAME_WIDTH, _SHOWN = 44, 15


@dataclasses.dataclass(frozen=True)
class LayerHarm:
    path: str
    part: Literal["weights", "activations"]
    bits: int
    harm: float
    cause: str
    remedy: Rule | None


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """What `diagnose` found. Printing it gives a table of the worst layers.

    Attributes:
        error: that of the model's results with everything rounded: the root mean square difference from float, over
            the root mean square of the float results. One healthy 8-bit layer has 0.01, and 1 leaves nothing.
        layers: a record for each layer's weights and for its activations, the most harmful first, with the fields
            `path`; `part`, "weights" or "activations"; `bits`; `harm`, the error if nothing else were rounded;
            `cause`, one of "an outlier channel", "outlier values", "saturation" and "few bits"; and `remedy`, a `Rule`
            to put after yours, or None if no width would help.
    """

    error: float
    layers: tuple[LayerHarm, ...]

    def __str__(self) -> str:
        rows = [
            (printable(x.path, _NAME_WIDTH), x.part, str(x.bits), f"{x.harm:.4f}", x.cause, str(x.remedy or ""))
            for x in self.layers[:_SHOWN]
        ]
        lines = [table(("layer", "part", "bits", "harm", "cause", "remedy"), rows, "<<>><<")]
        if rest := self.layers[_SHOWN:]:
            lines.append(f"and {len(rest)} more, with a harm of at most {rest[0].harm:.4f} each")
        return "\n".join([*lines, self._verdict()])

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A Matplotlib figure of the worst layers' harm, also saved to `path` if given. Needs the `plot` extra."""
        worst = self.layers[: 2 * _SHOWN]
        figure = new_figure(10, 1.5 + 0.25 * len(worst))
        axes = figure.subplots()
        for part, color in (("weights", "tab:blue"), ("activations", "tab:orange")):
            if places := [at for at, layer in enumerate(worst) if layer.part == part]:
                bars = axes.barh(places, [worst[at].harm for at in places], color=color, label=part)
                axes.bar_label(bars, [worst[at].cause for at in places], padding=3, fontsize="small")
                axes.legend(loc="lower right")
        axes.set_yticks(range(len(worst)), [printable(x.path, _NAME_WIDTH) for x in worst], parse_math=False)
        axes.margins(x=0.2, y=0.01)
        axes.invert_yaxis()
        axes.set_xlabel("harm: the error of the model's results if nothing else were rounded")
        figure.suptitle(self._verdict(), fontsize="medium")
        return save_figure(figure, path)

    def _verdict(self) -> str:
        return f"With everything rounded, the error is {self.error:.3f}. Harms add up as squares."
