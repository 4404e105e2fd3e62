"""The pixel-space stages of an edit: each forward model, with its fitting beside it."""
