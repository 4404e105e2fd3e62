"""Mixes two results by separate amounts for color and tone."""
