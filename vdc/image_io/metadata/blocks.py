"""An image's metadata, independent of its file format."""

from dataclasses import dataclass, field

from .omissions import Omission

COMMENT_KEYWORD = "Comment"


@dataclass
class Metadata:
    """Blocks are sanitized, and empty if absent. Writers add what they drop to `omissions`."""

    exif: bytes = b""  # a TIFF stream, without the "Exif" prefix
    xmp: bytes = b""
    resources: dict[int, bytes] = field(default_factory=dict)  # Photoshop's, with IPTC, by ID
    texts: list[tuple[str, bytes]] = field(default_factory=list)  # (keyword, UTF-8 text)
    pixels_per_inch: tuple[float, float] | None = None  # (horizontal, vertical), outside EXIF
    omissions: set[Omission] = field(default_factory=set)

    def report_unsupported(self, *blocks: object) -> None:
        """Note a loss, unless all of `blocks` are empty."""
        if any(blocks):
            self.omissions.add(Omission.UNSUPPORTED_METADATA)
