"""The adaptive look: color curves that are computed from each image. See docs/styles.md."""
