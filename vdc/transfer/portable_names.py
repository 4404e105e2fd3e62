"""Rewrites relative paths so that every file system stores each as a distinct file."""

import posixpath
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import count

MAX_COMPONENT_BYTES = 230  # of 255, which leaves room for a number and a name suffix
MAX_SUFFIX_LENGTH = 10
# Also lone surrogates, and the trailing dots and spaces that Windows drops.
_INVALID_CHARACTER = re.compile(r'[<>:"/\\|?*\x00-\x1f\x7f\ud800-\udfff]|[. ]\Z')
_RESERVED_ON_WINDOWS = re.compile(
    r"^(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³])(?= *(\.|\Z))", re.IGNORECASE
)


def make_portable_component(name: str) -> str:
    """Return `name` with `_` for each invalid character, and shortened before its suffix."""
    stem, suffix = posixpath.splitext(name)
    if len(suffix) > MAX_SUFFIX_LENGTH:
        stem, suffix = name, ""
    byte_count = MAX_COMPONENT_BYTES - len(suffix.encode(errors="replace"))
    stem = stem.encode(errors="replace")[:byte_count].decode(errors="ignore")
    return _RESERVED_ON_WINDOWS.sub(r"\1_", _INVALID_CHARACTER.sub("_", stem + suffix)) or "_"


def make_portable_names(names: Iterable[str]) -> list[str]:
    """Return a POSIX path for each of `names`, distinct regardless of case and normalization."""
    portable_names, taken_keys = [], set()
    for name in names:
        path = "/".join(map(make_portable_component, name.split("/")))
        candidates = iterate_numbered_names(*posixpath.splitext(path))
        portable_names.append(next(c for c in candidates if _fold_name(c) not in taken_keys))
        taken_keys.add(_fold_name(portable_names[-1]))
    return portable_names


def iterate_numbered_names(stem: str, suffix: str = "") -> Iterator[str]:
    """Yield `a.jpg`, `a (2).jpg`, `a (3).jpg` and so on."""
    yield stem + suffix
    yield from (f"{stem} ({number}){suffix}" for number in count(2))


def _fold_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
