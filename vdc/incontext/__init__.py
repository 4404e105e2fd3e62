"""Editing by example in context (ImageBrush, Sun et al. 2023), with no learning per edit."""
