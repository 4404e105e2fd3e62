"""The text that an output directory keeps about the job that made it."""

import hashlib

from ..edit import Edit
from ..image_io import ExportSettings
from ..planning import ApplyOptions
from ..serialization.condition import compute_edit_digest
from .descriptions import describe_edit

ID_LENGTH = 16  # hexadecimal digits


def format_job_record(
    edit: Edit, options: ApplyOptions, quality: int, export: ExportSettings, has_region: bool
) -> str:
    """Return one "name: value" line for each setting.

    The text may go to a client, so it omits the edit's summary, which can name files and paths.
    """
    values = {
        "edit": " ".join(edit.name.split()) or "not loaded from a file",
        "effects": ", ".join(describe_edit(edit)) or "a slight change of colour",
        "edit id": hashlib.sha256(compute_edit_digest(edit).encode()).hexdigest()[:ID_LENGTH],
        "strength": f"{options.strength:g}",
        "stages": options.stages,
        "inversion correction": options.inversion_correction,
        "match": options.match,
        "reference": "none" if options.reference is None else "an image",
        "region": "a mask" if has_region else "as the edit finds it",
        "format": export.format,
        "quality": quality,
        "long edge": f"at most {export.long_edge_px} px" if export.long_edge_px else "original",
        "colour space": export.color_space,
        "metadata": export.metadata,
        "name suffix": export.name_suffix or "none",
    }
    lines = (f"{name}: {value}\n" for name, value in values.items())
    return "".join(["These images were edited with VDC.\n\n", *lines])
