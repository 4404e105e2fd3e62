"""Model selection: candidates, validation and evaluation."""
