"""Tensor operations: filters, color, geometry, tiling, metrics and least squares."""
