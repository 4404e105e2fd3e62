"""The file formats of edits and prompt models, and atomic writes."""
