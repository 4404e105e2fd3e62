"""Helpers that run inside the server's executor, by way of devkit.graph.call."""
