"""Reads a CSV or TSV table as people save it: finds its delimiter, its header and its numbers."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lstmconv.errors import UsageError, located
from lstmconv.formats.arrays import reading
from lstmconv.ir import Array

Row = list[str]

_SAMPLED_ROWS = 200
_DELIMITERS = "\t;|,"
"""The comma is last, as it may be a decimal mark beside any of the others."""
_SPACES = " '\u2019\u00a0\u202f"
_NUMBERS = {
    mark: re.compile(
        rf"[-+\u2212]?(?:(?:[1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{3}})+|\d+)(?:[{mark}]\d*)?"
        rf"|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    )
    for mark, group in (".,", ",.")
}
"""This is how a number looks with each decimal mark."""
_DATE = re.compile(r"\d[-/.:]\d+[-/.:]\d")
_MONTH = re.compile(r"(0[1-9]|1[0-2])\.(19|20)\d\d")
"""Beside decimal commas, 01.2024 is a date."""
_TRUTHS = {"true": 1.0, "false": 0.0}
_GAPS = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-", "?"}
_SUMMARY = re.compile(
    r"((grand |sub-?)?totals?|sum|mean|average|avg|median|min(imum)?|max(imum)?|count|std(ev)?):?",
    re.IGNORECASE,
)
_SAVE_AGAIN = "save it again as CSV, with a row for each step and a column for each feature"


@dataclass(frozen=True)
class Column:
    number: int
    """This counts from 1."""
    name: str
    cells: Any
    """This pandas series is indexed by the lines of the file."""
    numbers: Array | None
    """A cell that holds no number is NaN here. A column of text has None."""

    def __str__(self) -> str:
        return f"column {self.name!r}" if self.name else f"column {self.number}"

    def values(self) -> Array:
        """Return the numbers, or else the texts. Every row must have one."""
        is_missing = self.cells.isna() if self.numbers is None else ~np.isfinite(self.numbers)
        self._refuse(np.asarray(is_missing))
        return self.cells.to_numpy(str) if self.numbers is None else self.numbers

    def as_numbers(self) -> Array:
        self._refuse(np.full(len(self.cells), self.numbers is None))
        return self.values()

    def without_last_row(self) -> "Column":
        numbers = None if self.numbers is None else self.numbers[:-1]
        return replace(self, cells=self.cells.iloc[:-1], numbers=numbers)

    def _refuse(self, is_wrong: Array) -> None:
        if not is_wrong.any():
            return
        line, cell = self.cells.index[is_wrong.argmax()], str(self.cells.iloc[is_wrong.argmax()])
        what = "has a gap" if cell.lower() in _GAPS else f"holds {cell!r}, which is no number,"
        more = f", and on {is_wrong.sum() - 1:,} more" if is_wrong.sum() > 1 else ""
        hint = "fill in a value, delete the row, or split the table there into a folder of files"
        raise UsageError(f"{self} {what} on line {line}{more}", hint=hint)


@dataclass(frozen=True)
class Table:
    columns: Sequence[Column]
    """Columns with no name and no values are left out."""
    skipped_lines: int
    """So many lines with text stand above the rows, apart from the header."""
    totals_lines: Sequence[int]
    """These last lines sum up the others, and are left out."""

    @property
    def rows(self) -> int:
        return len(self.columns[0].cells)

    @property
    def empty_rows(self) -> int:
        """Count those between the others, where each may stand for a missing step."""
        lines = self.columns[0].cells.index
        return int(lines[-1] - lines[0]) + 1 - len(lines)


def read_table(path: Path) -> Table:
    with located(str(path)):
        try:
            return _table(_in_utf8(path))
        except (csv.Error, ValueError) as error:
            why = f"this cannot be read as a table: {str(error).rpartition('error: ')[2].strip()}"
            raise UsageError(why, hint=_SAVE_AGAIN) from error


def _in_utf8(path: Path) -> bytes:
    from bs4.dammit import UnicodeDammit

    with reading(path):
        data = path.read_bytes()
    return (UnicodeDammit(data, user_encodings=["utf-8", "cp1252"]).unicode_markup or "").encode()


def _table(data: bytes) -> Table:
    import pandas

    delimiter = _delimiter(data)
    sample = [*islice(_rows(data, delimiter), _SAMPLED_ROWS)]
    header, start = _header(sample)
    width = _width(sample, header, start)
    mark = _decimal_mark(enumerate(islice(_rows(data, delimiter), start, None), start), delimiter)
    frame = pandas.read_csv(
        io.BytesIO(data),
        sep=delimiter,
        decimal=mark,
        names=range(max(width, *map(len, sample[start:]))),
        skiprows=start,
        skipinitialspace=True,
        skip_blank_lines=False,
        keep_default_na=False,
        na_values=[""],
        low_memory=False,
    )
    frame.index += start + 1
    frame = frame.dropna(how="all")
    is_used = frame.notna().any()
    names = _names(header or [], frame[0], int(frame.columns[is_used][-1]) + 1)
    columns = [
        _column(k + 1, name, frame[k], mark) for k, name in enumerate(names) if name or is_used[k]
    ]
    above = [row for row in sample[:start] if any(row) and not row[0].startswith("sep=")]
    rows = len(frame)
    while rows > 1 and _ends_in_totals(columns):
        rows -= 1
        columns = [each.without_last_row() for each in columns]
    return Table(columns, len(above) - bool(header), frame.index[rows:].tolist())


def _names(header: Row, first_column: Any, width: int) -> Row:
    """R's header has no cell for the row numbers. Any other short header may be misplaced."""
    names = [name.removeprefix("#").strip() for name in header]
    if 0 < len(names) < width:
        counts = (np.arange(len(first_column)) + start for start in (0, 1))
        if len(names) < width - 1 or not any(np.array_equal(first_column, x) for x in counts):
            why = f"the rows have {width} cells, and the header has {len(names)}"
            raise UsageError(why, hint="a name for each column, and quotes around decimal commas")
        names = ["", *names]
    return names + [""] * (width - len(names))


def _ends_in_totals(columns: Sequence[Column]) -> bool:
    """A spreadsheet's last row may say Total, or hold the sum of each column that it fills."""
    for column in columns:
        word = str(column.cells.iloc[-1])
        # A word that other rows have too is the name of a class.
        if _SUMMARY.fullmatch(word) and (column.cells == word).sum() == 1:
            return True
    numeric = (each.numbers for each in columns if each.numbers is not None)
    filled = [x for x in numeric if x.any() and not np.isnan(x[-1])]
    if len(filled) == 1 and abs(filled[0][-1]) <= np.abs(filled[0][:-1]).max():
        return False  # one small sum may be chance
    is_sum = (np.count_nonzero(x) > 4 and np.isclose(np.nansum(x[:-1]), x[-1]) for x in filled)
    return bool(filled) and all(is_sum)


def _rows(data: bytes, delimiter: str) -> Iterator[Row]:
    lines = io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")
    for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
        yield [cell.strip() for cell in row]


def _is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _NUMBERS.values())


def _is_amount(cell: str) -> bool:
    """A column of 45% or $3 is refused. Left out as text, another would take its place."""
    return _is_number(cell.strip("%$€£¥ \u00a0"))


def _delimiter(data: bytes) -> str:
    if stated := re.match(rb'"?sep=([ -~\t])', data):
        return stated[1].decode()
    for delimiter in _DELIMITERS + " ":
        rows = [row for row in islice(_rows(data, delimiter), _SAMPLED_ROWS) if any(row)]
        rows, numeric = rows[len(rows) // 2 :], [row for row in rows if any(map(_is_number, row))]
        if 2 * sum(len(row) > 1 for row in rows) > len(rows) and numeric:
            return ";" if delimiter == "," and _is_one_column(data) else delimiter
    return ";" if _is_one_column(data) else ","


def _is_one_column(data: bytes) -> bool:
    """Under a single name, 1,5 is one number and not two."""
    lines = [";".join(row) for row in islice(_rows(data, ";"), _SAMPLED_ROWS) if any(row)]
    start = next((k for k, line in enumerate(lines) if _is_number(line)), 0)
    return start > 0 and "," not in lines[start - 1] and all(map(_is_number, lines[start:]))


def _header(sample: Sequence[Row]) -> tuple[Row | None, int]:
    """Return the columns' names, if there are any, and the position of the first row of data."""
    counted = [row for row in sample if any(map(_is_number, row))]
    if not counted:  # a column of labels or dates alone is of no use
        raise UsageError("this table holds no numbers", hint=_SAVE_AGAIN)
    later = counted[len(counted) // 2 :]
    counts = Counter(k for row in later for k, cell in enumerate(row) if _is_number(cell))
    numeric = [k for k, count in counts.items() if 2 * count >= max(counts.values())]

    def cells(row: Row) -> Row:
        return [row[k] if k < len(row) else "" for k in numeric]

    def is_header(row: Row) -> bool:
        texts = sum(c.lower() not in _GAPS and not _is_number(c) for c in cells(row))
        return 2 * texts >= len(numeric) and sum(map(bool, cells(row))) >= len(numeric) - 1

    whole = next((k for k, row in enumerate(sample) if all(map(_is_number, cells(row)))), 0)
    headers = [k for k in range(whole) if is_header(sample[k])]
    best = max(headers, key=lambda k: _likeness_to_names(sample, k, headers[-1]), default=None)
    after = headers[-1] + 1 if headers else 0
    start = next(k for k in range(after, len(sample)) if any(map(_is_number, cells(sample[k]))))
    if best is not None:
        return sample[best], start
    if _has_numbers_as_names(sample, start):
        return sample[start], start + 1
    return None, start


def _likeness_to_names(sample: Sequence[Row], index: int, last: int) -> tuple[int, bool, int]:
    """The names are the fullest row. Among equals the first wins, as units follow names.

    A title may fill two cells, so among rows as short as that the last wins.
    """
    filled = sum(map(bool, sample[index]))
    return filled, all(map(any, sample[index:last])), -index if filled > 2 else index


def _has_numbers_as_names(sample: Sequence[Row], start: int) -> bool:
    """Say whether the first row is a header such as pandas' `0,1,2`, or `date,2023,2024`."""
    row, rest = sample[start], [each for each in sample[start + 1 :] if any(each)]
    numbers = [cell for cell in row if _is_number(cell)]
    if (
        not rest
        or not all(map(str.isdecimal, numbers))
        or np.any(np.diff([*map(int, numbers)]) < 1)
    ):
        return False
    has_date = any(_DATE.search(cell) for cell in row)
    is_count = numbers == [*map(str, range(len(numbers)))] and not has_date
    for name, *cells in zip(row, *rest):
        is_date = all(map(_DATE.search, cells))
        is_named = name.lower() not in _GAPS and not re.search(r"\d", name)
        if is_named and (is_date or (is_count and all(map(_is_number, cells)))):
            return True
    has_fractions = any(_is_number(cell) and not cell.lstrip("-").isdigit() for cell in rest[0])
    if is_count and row[0] and has_fractions != (len(numbers) > 2):
        why = f"line {start + 1} holds {', '.join(row[:4])}, which may be data or a header"
        raise UsageError(
            why, hint="a header with names in letters, above that line or in its place"
        )
    return is_count and (not row[0] or has_fractions)


def _width(sample: Sequence[Row], header: Row | None, start: int) -> int:
    """A row with a cell too many would move its numbers into other columns."""
    usual = Counter(len(row) for row in sample[start:] if any(row)).most_common(1)[0][0]
    width = max(usual, len(header or ()))
    for line, row in enumerate(sample[start:], start + 1):
        if any(row[width:]):
            why = f"line {line} has {len(row)} cells, and the others have {width}"
            raise UsageError(why, hint="put quotes around a cell that holds the delimiter")
    return width


def _decimal_mark(rows: Iterable[tuple[int, Row]], delimiter: str) -> str:
    """The first number that has only one reading decides for the whole table."""
    doubt = None
    for index, row in rows:
        for cell in (cell for cell in row if "," in cell or "." in cell):
            if _MONTH.fullmatch(cell):
                continue
            marks = [mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(cell)]
            if len(marks) == 1:
                return marks[0]
            if marks and ("," in cell or delimiter == ";"):
                doubt = doubt or (index + 1, cell)
    if doubt:
        line, cell = doubt
        whole, fraction = re.sub("[.,]", "", cell), cell.replace(",", ".")
        why = f"{cell!r} on line {line} may be {fraction} or {whole}, and no other number tells"
        hint = f"write it as {cell}0 if it has decimals; otherwise save it with no thousands marks"
        raise UsageError(why, hint=hint)
    return "."


def _column(number: int, name: str, cells: Any, mark: str) -> Column:
    if cells.dtype.kind in "biuf":
        return Column(number, name, cells, cells.to_numpy(float) if cells.count() else None)
    cells = cells.map(lambda cell: str(cell).strip() or None, na_action="ignore")
    some = [cell.lower() for cell in cells.dropna()[:_SAMPLED_ROWS]]
    some = [cell for cell in some if cell not in _GAPS]
    are_months = mark == "," and all(map(_MONTH.fullmatch, some))
    if are_months or 2 * sum(_is_amount(cell) or cell in _TRUTHS for cell in some) <= len(some):
        return Column(number, name, cells, None)
    plain = str.maketrans({**dict.fromkeys(".," + _SPACES), mark: ".", "\u2212": "-"})

    def parsed(cell: str) -> float:
        is_number = _NUMBERS[mark].fullmatch(cell)
        return float(cell.translate(plain)) if is_number else _TRUTHS.get(cell.lower(), np.nan)

    return Column(number, name, cells, cells.map(parsed, na_action="ignore").to_numpy(float))
