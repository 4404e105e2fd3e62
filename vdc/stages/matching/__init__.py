"""The `match` option: moves an image to the exposure and white balance of a target image."""
