"""Reads, filters and rebuilds the metadata of image files."""
