"""Converts names in a workflow to relative paths, by the same rules on every operating system."""

import re
from datetime import datetime
from pathlib import PureWindowsPath

from ..errors import VDCError

MAX_COMPONENT_BYTES = 150
_INVALID_ON_WINDOWS = re.compile(r'[<>:"|?*\x00-\x1f]|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.I)
# The tokens of ComfyUI's Save Image: %year% and the like, and %date:yyyy-MM-dd%.
_PATTERNS = {
    "year": "yyyy",
    "month": "MM",
    "day": "dd",
    "hour": "hh",
    "minute": "mm",
    "second": "ss",
}
_TOKEN = re.compile(rf"%(?:date:([^%]*)|({'|'.join(_PATTERNS)}))%")
_FIELDS = {pattern[0]: field for field, pattern in _PATTERNS.items()}


def split_prefix(prefix: str, suffix: str = "") -> tuple[str, ...]:
    """Return the directories and file stem of `prefix`, with its date tokens expanded."""
    name = _TOKEN.sub(lambda m: _format_date(m[1] or _PATTERNS.get(m[2], "")), prefix.strip())
    stem = name[: -len(suffix)] if suffix and name.lower().endswith(suffix) else name
    subject = f"The filename prefix {prefix!r}"
    components = split_relative_path(stem, subject, "a name such as edit or portraits/warm")
    for component in components:
        if _INVALID_ON_WINDOWS.search(component) or len(component.encode()) > MAX_COMPONENT_BYTES:
            raise VDCError(
                f"{subject} cannot be a file name: use one of at most {MAX_COMPONENT_BYTES} bytes, "
                'without < > : " | ? *.'
            )
    return tuple(component.lstrip(".") for component in components)  # a dot would hide the file


def split_relative_path(name: str, subject: str, remediation_hint: str) -> tuple[str, ...]:
    """Return the components of `name`, split at either slash. Raise if it escapes its parent."""
    path = PureWindowsPath(name)
    escapes = any(not part.strip(". ") or PureWindowsPath(part).drive for part in path.parts)
    if path.anchor or not path.parts or escapes:
        raise VDCError(f"{subject} is empty or leads out of the folder: use {remediation_hint}.")
    return path.parts


def _format_date(pattern: str) -> str:
    now = datetime.now()

    def format_field(letters: re.Match[str]) -> str:
        text = str(getattr(now, _FIELDS[letters[0][0]])).zfill(len(letters[0]))
        return text[-2:] if letters[0] == "yy" else text

    return re.sub(r"yyyy|yy|MM?|dd?|hh?|mm?|ss?", format_field, pattern)
