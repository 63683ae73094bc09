"""Reads and writes .tflite files, and says what they need of a board. Needs the `tflite` extra."""

from ._footprint import Footprint, LayerMemory, footprint
from ._load import load
from ._save import save
from ._vela import NpuFootprint, NpuLayer

__all__ = ["Footprint", "LayerMemory", "NpuFootprint", "NpuLayer", "footprint", "load", "save"]
