"""Blocked memory layouts: Hexagon's, Ethos-U's, NCHWc, and your own."""

from .._arrays.layout import Layout
from .._arrays.packed import Packed
from ._named import NAMES, get_layout
from ._packing import from_data, pack, unpack

__all__ = ["NAMES", "Layout", "Packed", "from_data", "get_layout", "pack", "unpack"]
