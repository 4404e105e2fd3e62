"""Scales the parts of a learned edit, and returns an ordinary edit."""
