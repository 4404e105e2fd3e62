"""One module for each file format, with a `decode_*` and an `encode_*` function."""
