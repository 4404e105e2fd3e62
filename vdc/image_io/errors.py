"""Errors of image file reading and writing."""

from pathlib import Path

from ..errors import VDCError


class ImageFileError(VDCError):
    """One file cannot be read or written. A batch reports it and continues."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path} {reason}.")
        self.path, self.reason = path, reason


class UnsupportedImageError(Exception):
    """Raised by decoders, which have no path. The message completes "<path> ..."."""


class MissingLibraryError(VDCError):
    """A codec library cannot be imported."""
