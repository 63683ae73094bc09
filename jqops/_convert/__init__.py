"""From a float model to quantized operators, whatever framework it is written in.

`tracing` makes terms of its jaxpr, `lowering` recognizes operators in them, `fusion` merges those, `formats` gives
each its code type and range, and `execution` runs the result. `calibration` measures the ranges, and `equality` and
`accuracy` compare the result with the float model.
"""
