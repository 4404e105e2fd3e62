"""Markdown tables."""

from collections.abc import Mapping

type Rows = dict[str, dict[str, str]]  # cells by row name, then by column name


def format_table(corner: str, rows: Mapping[str, Mapping[str, str]]) -> str:
    columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
    lines = [[corner, *columns], ["---"] * (len(columns) + 1)]
    lines += [[name, *(cells.get(c, "") for c in columns)] for name, cells in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
