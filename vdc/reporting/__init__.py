"""Display text and report images."""
