"""A pandas table as terminal text, Markdown or CSV. Whatever a cell holds stays text.

A cell is a string, a number, an interval as a pair of numbers, or missing.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import pandas as pd
from tabulate import tabulate

from twingpt.console import printable

Format = str | Callable[[float], str]
Formats = Mapping[str, Format]
"""By column: a format specification such as `.3f`, or a function."""

MISSING = "-"
_STARTS_AS_NUMBER = re.compile(r"[-+=]?\d[\d,.]*(\s|%|x|$)")
_NUMBER = re.compile(r"[-+]?\d[\d,]*\.?\d*(e[-+]?\d+)?%?")


@dataclass(frozen=True)
class Cells:
    """A table in words, not yet escaped."""

    header: list[str]
    rows: list[list[str]]
    numeric: list[bool]


def cells(frame: pd.DataFrame, formats: Formats = {}) -> Cells:
    header = [str(name) for name in frame.columns]
    rows = [
        [_cell(value, formats.get(name)) for name, value in zip(header, row, strict=True)]
        for row in frame.itertuples(index=False)
    ]
    numeric = [
        all(row[index] == MISSING or _STARTS_AS_NUMBER.match(row[index]) for row in rows)
        for index in range(len(header))
    ]
    return Cells(header, rows, numeric)


def terminal(frame: pd.DataFrame, formats: Formats = {}) -> str:
    return _laid_out(cells(frame, formats), one_line, "simple")


def markdown(frame: pd.DataFrame, formats: Formats = {}) -> str:
    return _laid_out(cells(frame, formats), markdown_text, "pipe")


def csv(frame: pd.DataFrame) -> str:
    """Numbers keep all their digits, and an interval takes two columns."""
    columns: dict[str, list[object]] = {}
    for name, column in frame.items():
        title, values = _no_formula(str(name)), column.tolist()
        if any(isinstance(value, tuple) for value in values):
            for index, end in enumerate(("low", "high")):
                ends = [value[index] if isinstance(value, tuple) else None for value in values]
                columns[f"{title} {end}"] = ends
        else:
            columns[title] = [_no_formula(v) if isinstance(v, str) else v for v in values]
    # With CRLF, the standard's line end, a lone CR inside a cell is quoted too.
    return pd.DataFrame(columns, dtype=object).to_csv(index=False, lineterminator="\r\n")


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def markdown_text(text: str) -> str:
    """Text that renders as it reads, on one line: no tag, link, heading, formula or new cell."""
    return re.sub(r"[\\`*_\[\]|#~$<&]", _escaped, one_line(text))


def _escaped(found: re.Match[str]) -> str:
    # Not every renderer takes a backslash before these, but all take an entity.
    entities = {"<": "&lt;", "&": "&amp;", "~": "&#126;", "$": "&#36;"}
    return entities.get(found[0], "\\" + found[0])


def _no_formula(text: str) -> str:
    """A spreadsheet runs a cell that starts with one of these, unless a quote comes first."""
    risky = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
    return "'" + text if risky else text


def _cell(value: Any, form: Format | None) -> str:
    if isinstance(value, tuple):
        return " to ".join(_cell(end, form) for end in value)
    if pd.isna(value):
        return MISSING
    if isinstance(value, bool) or not isinstance(value, Real):
        return str(value)
    if callable(form):
        return form(float(value))
    whole = isinstance(value, Integral) or abs(float(value)) >= 1000
    return format(value, form or (",.0f" if whole else ".4f"))


def _laid_out(table: Cells, escape: Callable[[str], str], layout: str) -> str:
    return tabulate(
        [[escape(cell) for cell in row] for row in table.rows],
        headers=[escape(name) for name in table.header],
        tablefmt=layout,
        colalign=["right" if numeric else "left" for numeric in table.numeric if table.rows],
        disable_numparse=True,
    )
