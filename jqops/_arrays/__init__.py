"""Quantized arrays: their parameters, layouts, windows and sharding."""
