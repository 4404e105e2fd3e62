"""The region stage: nested stage sequences, blended by masks that follow image content."""
