"""Figures, without pyplot's global state."""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import Any

from .files import write_atomically


def new_figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Plots need Matplotlib. Install the `plot` extra, or pip install matplotlib.") from error
    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: Any, path: str | os.PathLike[str] | None) -> Any:
    """Gives the figure back, saved in the format of the suffix if there is a path."""
    if path is not None:
        image = io.BytesIO()
        figure.savefig(image, format=Path(path).suffix[1:] or "png")
        write_atomically(path, image.getvalue())
    return figure
