"""Geometric registration of a before image to its after image."""
