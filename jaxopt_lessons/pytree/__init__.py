"""Pytrees: paths, selection by pattern, NNX variables, dataclasses and shape checks."""
