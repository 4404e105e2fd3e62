"""Renders a user's text, in any script. Pillow has no font fallback, so Pango does it."""

import html
from pathlib import Path

from PIL import Image

from ..image_io.libraries import import_pyvips

# Many servers have no fonts. The system's supply the scripts that this one lacks, such as Chinese.
FONT_PATH = Path(__file__).with_name("fonts") / "DejaVuSans.ttf"
MAX_CHARACTER_COUNT = 400


def render_label(text: str, size_px: int, width_px: int, max_height_px: int) -> Image.Image:
    """Return the coverage of `text` in mode L, wrapped, with its middle elided until it fits."""
    text = " ".join(text.encode(errors="replace").decode().split())
    text = "".join(char for char in text if char >= " ")  # markup cannot hold control characters
    half_count = min(len(text), MAX_CHARACTER_COUNT) // 2
    while True:
        is_complete = 2 * half_count + 1 >= len(text)
        elided = text if is_complete else f"{text[:half_count]}…{text[-half_count:]}"
        rendered = import_pyvips().Image.text(
            html.escape(elided),
            font=f"DejaVu Sans {size_px}",
            fontfile=str(FONT_PATH),
            width=width_px,
            wrap="word-char",
        )
        if rendered.height <= max_height_px or half_count <= 1:
            size = rendered.width, rendered.height
            return Image.frombytes("L", size, bytes(rendered.write_to_memory()))
        half_count = int(0.9 * half_count)
