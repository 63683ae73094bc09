"""Formulations that XLA compiles well for one CPU. They do not shard, so any other platform gets the reference."""

from . import arithmetic, conv_gradient, linear, reduce

__all__ = ["arithmetic", "conv_gradient", "linear", "reduce"]
