"""Wins back accuracy from the calibration data alone, by changing the weights and the ranges.

First `equalization` evens out the channels. Then `refiner` runs the float model and the rounded one side by side, a
layer at a time. `fitting` makes each linear layer give the float layer's results from the values that really reach it,
so that it also makes up for errors before it, and `clipping` narrows each range. `storage` keeps the new kernels and
biases in the model's own variables.
"""
