"""Reads .cube files, in Adobe's format or Resolve's, as edits."""

import codecs
import io
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from ..edit import Edit
from ..errors import LimitExceededError, VDCError
from ..reporting.descriptions import describe_cube
from ..stages.cube import MAX_MAGNITUDE, MAX_SIZES, CubeStage, CubeTable

MAX_FILE_MIB = 160  # holds the largest 3D LUT, at 15 decimals
MAX_HEADER_LINE_COUNT = 10_000
_KEYWORD_LINE = re.compile(r"\s*([A-Za-z_]\w*)\s*(.*)")

type Header = dict[str, str]  # each keyword, in upper case, with the rest of its line


def load_cube(path: Path) -> Edit:
    if path.stat().st_size > MAX_FILE_MIB << 20:
        raise VDCError(f"{path.name} is over the limit of {MAX_FILE_MIB} MiB: use a smaller LUT.")
    try:
        with _open_text(path) as file:
            header, header_line_count = _read_header(file)
            tables = list(_create_tables(header))
            row_counts = [len(table.entries) for table in tables]
            rows = _read_rows(file, header_line_count, sum(row_counts))
    except LimitExceededError as error:
        raise VDCError(f"{path.name} {error}: export it with fewer points.") from error
    except ValueError as error:
        raise VDCError(
            f"{path.name} is damaged or is not a .cube LUT, since {error}: "
            "export or download it again."
        ) from error
    for table, entries in zip(tables, rows.split(row_counts), strict=True):
        table.entries.copy_(entries)
    stage = CubeStage(tables)
    return Edit((stage,), describe_cube(stage, header.get("TITLE", "").strip('"')), name=path.stem)


def _open_text(path: Path) -> io.TextIOWrapper:
    """Only a title or a comment can be other than ASCII, so undecodable bytes are replaced."""
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return path.open(encoding="utf-16" if is_utf16 else "utf-8-sig", errors="replace")


def _read_header(file: io.TextIOWrapper) -> tuple[Header, int]:
    """Return the keywords before the first row of numbers, and the count of those lines."""
    header: Header = {}
    for line_count in range(MAX_HEADER_LINE_COUNT):
        line = file.readline()
        if keyword := _KEYWORD_LINE.match(line):
            header[keyword[1].upper()] = keyword[2].strip()
        elif not line or line.partition("#")[0].strip():
            return header, line_count
    raise ValueError(f"its first {MAX_HEADER_LINE_COUNT} lines hold no entry")


def _create_tables(header: Header) -> Iterator[CubeTable]:
    """Yield the 1D table and then the 3D one, as far as `header` declares them, without entries."""
    dimension_counts = [count for count in MAX_SIZES if f"LUT_{count}D_SIZE" in header]
    if not dimension_counts:
        raise ValueError("it does not start with LUT_3D_SIZE or LUT_1D_SIZE")
    # DOMAIN_MIN and DOMAIN_MAX describe the input, and so only the first table.
    domain = [
        _parse_numbers(header, keyword, 3) if keyword in header else [default] * 3
        for keyword, default in (("DOMAIN_MIN", 0.0), ("DOMAIN_MAX", 1.0))
    ]
    for count in dimension_counts:
        (size,) = _parse_numbers(header, f"LUT_{count}D_SIZE", 1)
        if size > MAX_SIZES[count]:
            raise LimitExceededError(f"a LUT_{count}D_SIZE of {size:g}", MAX_SIZES[count])
        if (keyword := f"LUT_{count}D_INPUT_RANGE") in header:
            domain = [[bound] * 3 for bound in _parse_numbers(header, keyword, 2)]
        if not size.is_integer():
            raise ValueError(f"LUT_{count}D_SIZE is {size}, which is not an integer")
        yield CubeTable(count, int(size), domain)
        domain = [[0.0] * 3, [1.0] * 3]


def _parse_numbers(header: Header, keyword: str, count: int) -> list[float]:
    if (numbers := _parse_line(header[keyword], count)) is None:
        expected = "a number" if count == 1 else f"{count} numbers"
        raise ValueError(f"{keyword} is {header[keyword][:40]!r}, which is not {expected}")
    return numbers


def _parse_line(line: str, count: int) -> list[float] | None:
    """Return None unless `line` holds `count` numbers."""
    try:
        numbers = [float(word) for word in line.partition("#")[0].split()]
    except ValueError:
        return None
    return numbers if len(numbers) == count else None


def _read_rows(file: io.TextIOWrapper, header_line_count: int, row_count: int) -> torch.Tensor:
    """Return (`row_count`, 3)."""
    file.seek(0)
    try:
        with warnings.catch_warnings(action="ignore"):  # on no rows, which is reported below
            rows = np.loadtxt(file, np.float32, skiprows=header_line_count, ndmin=2)
    except ValueError:
        rows = None
    if rows is None or (len(rows) and rows.shape[1] != 3):
        raise ValueError(f"{_locate_invalid_row(file, header_line_count)} is not three numbers")
    if len(rows) != row_count:
        raise ValueError(f"it has {len(rows)} entries, and its size calls for {row_count}")
    if not (np.abs(rows) <= MAX_MAGNITUDE).all():
        raise ValueError(f"an entry is NaN or beyond {MAX_MAGNITUDE:g}")
    return torch.from_numpy(rows)


def _locate_invalid_row(file: io.TextIOWrapper, header_line_count: int) -> str:
    file.seek(0)
    for number, line in enumerate(file, 1):
        is_row = number > header_line_count and line.partition("#")[0].strip()
        if is_row and _parse_line(line, 3) is None:
            return f"line {number}, {line.strip()[:40]!r},"
    return "an entry"
