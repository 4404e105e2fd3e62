"""The kinds of data in a source file that its result does not carry."""

from collections.abc import Callable
from enum import Enum, auto


class Omission(Enum):
    """Journals store the names."""

    PREVIEW = auto()
    GAIN_MAP = auto()
    DEPTH_MAP = auto()
    MOTION_CLIP = auto()
    CONTENT_CREDENTIALS = auto()
    SECONDARY_IMAGES = auto()
    LAYERS = auto()
    LAB_ENCODING = auto()
    VENDOR_DATA = auto()
    DAMAGED_METADATA = auto()
    UNSUPPORTED_METADATA = auto()
    TRANSPARENCY = auto()
    EXTRA_CHANNELS = auto()


# Returns a metadata block without stale data, or b"" to drop it. Adds what it removed to the set.
type Sanitizer = Callable[[bytes, set[Omission]], bytes]
