"""From a float model to quantized operators, whatever framework it is written in.

`tracing` makes terms of its jaxpr, and `matching` emits `_ir` nodes for the operators that it finds in them. `fusion`
merges those, and `formats` gives each result its code type and the name of its range. The ranges and the weights stay
open until `execution` runs the nodes. `calibration` measures the ranges, and `equality` and `accuracy` compare the
result with the float model.
"""
