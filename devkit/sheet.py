"""Contact sheets."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from vdc.ops.conversion import to_pil
from vdc.reporting.report_image import BACKGROUND_COLOR, TEXT_COLOR

GAP, LINE = 8, 20


def write_sheet(rows: Sequence[dict[str, Tensor]], path: Path, side: int = 256) -> None:
    """Each row maps a caption to an IMAGE."""
    width, height = side + GAP, side + LINE + GAP
    sheet = Image.new(
        "RGB", (width * max(map(len, rows)) + GAP, height * len(rows) + GAP), BACKGROUND_COLOR
    )
    draw = ImageDraw.Draw(sheet)
    for row, images in enumerate(rows):
        for column, (caption, image) in enumerate(images.items()):
            left, top = GAP + column * width, GAP + row * height
            draw.text((left, top), caption, TEXT_COLOR, font_size=14)
            padded = ImageOps.pad(
                to_pil(image.movedim(-1, 1)), (side, side), color=BACKGROUND_COLOR
            )
            sheet.paste(padded, (left, top + LINE))
    path.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(path)
