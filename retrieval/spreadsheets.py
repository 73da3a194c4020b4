"""Reads CSV and Excel files. Every cell is a string until it is parsed as a number."""

import csv
import io
import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, time
from functools import cached_property, lru_cache
from itertools import islice
from math import isfinite
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from retrieval.errors import InputError, wrap_input_errors
from retrieval.paths import is_file

MAX_BYTES = 64 * 2**20
MAX_ROWS = 1_000_000
MAX_COLUMNS = 256
MAX_TITLE_ROWS = 50
SEPARATORS = ",;\t|"
_FORMULA_ERRORS = ("#n/a", "#ref!", "#value!", "#name?", "#div/0!", "#num!", "#null!", "#spill!")
MISSING_VALUES = frozenset({"", "na", "n/a", "nan", "null", *_FORMULA_ERRORS})
"""How programs spell a cell without a value."""

type ColumnName = str | tuple[str, ...]
"""A column's name, or all the names that it goes by. Case, spaces and punctuation do not count."""

_Line = tuple[int, list[str]]

_TEXT_FORMULA = re.compile(r'^="([^"]*)"$')  # how exports make Excel keep leading zeros

_FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)}

# A number by its decimal mark, with the other mark or a space between thousands.
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{other}\s']\d{{3}})+)([{mark}]\d*)?(?<=[\d{mark}])(e[+-]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


@dataclass(frozen=True, eq=False)
class Sheet:
    """The non-empty rows under one header. `header` is spelled as in the file."""

    name: str  # empty for a CSV, and for a workbook with no other sheet that holds data
    file_name: str
    header: tuple[str, ...]
    lines: tuple[_Line, ...]

    def __str__(self) -> str:
        return _format_source(self.name, self.file_name)

    def __contains__(self, column: ColumnName) -> bool:
        return self.find_column(column) is not None

    def find_column(self, column: ColumnName) -> int | None:
        """Return the index of `column`, under the first of its names that the header has."""
        for name in _get_aliases(column):
            if indexes := self._positions.get(normalise_column_name(name)):
                if len(indexes) > 1:
                    raise InputError(f"two columns are named {name} in {self}")
                return indexes[0]
        return None

    @cached_property
    def decimal_marks(self) -> frozenset[str]:
        """The marks that some cell shows to be decimal: 1,5 does, and 1,500 does not."""
        cells = {cell for _, line in self.lines for cell in line if "," in cell or "." in cell}
        return frozenset(next(iter(r)) for r in map(_parse_number, cells) if len(r) == 1)

    @cached_property
    def _positions(self) -> Mapping[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.header):
            positions.setdefault(normalise_column_name(name), []).append(position)
        return positions


@dataclass(frozen=True, eq=False)
class Spreadsheet:
    """The rows of every sheet that has the required columns, each under its own header.

    The caller must show `unread_sheets` to the user: one message per other sheet that holds data.
    """

    name: str
    sheets: tuple[Sheet, ...]
    unread_sheets: tuple[str, ...] = ()

    def __len__(self) -> int:
        return sum(len(sheet.lines) for sheet in self.sheets)

    def __iter__(self) -> Iterator[SpreadsheetRow]:
        return (SpreadsheetRow(self, sheet, *line) for sheet in self.sheets for line in sheet.lines)

    def __contains__(self, column: ColumnName) -> bool:
        return any(column in sheet for sheet in self.sheets)


@dataclass(frozen=True, eq=False, slots=True)
class SpreadsheetRow:
    """`line` is the row's number as a spreadsheet shows it."""

    table: Spreadsheet
    sheet: Sheet
    line: int
    cells: Sequence[str]

    def __str__(self) -> str:
        return f"row {self.line} of {self.sheet}"

    @property
    def location(self) -> str:
        """The row's number, and its sheet if the workbook has several."""
        return f"{self.line} of sheet {self.sheet.name!r}" if self.sheet.name else str(self.line)

    def make_error(self, message: object) -> InputError:
        return InputError(f"{message} ({self})")

    def get_string(self, column: ColumnName, *, required: bool = False) -> str:
        """Return the stripped cell, or "" if it is absent; InputError if empty and `required`."""
        position = self.sheet.find_column(column)
        text = "" if position is None or position >= len(self.cells) else self.cells[position]
        if required and not text:
            raise self.make_error(f"{_get_aliases(column)[0]} is empty")
        return text

    def get_float(self, column: ColumnName) -> float:
        """Parse the cell, with a decimal point or comma. InputError if invalid or ambiguous."""
        text, name = self.get_string(column, required=True), _get_aliases(column)[0]
        values = _parse_number(text)
        if len(set(values.values())) > 1:
            marks = self.sheet.decimal_marks or ({"."} if "." in text else set())
            if len(marks) != 1:
                raise self.make_error(
                    f"{name} is ambiguous: {text} may be {values[',']:g} or {values['.']:g}; "
                    "use decimal points throughout, and nothing between thousands"
                )
            return values[next(iter(marks))]
        if not values:
            raise self.make_error(f"{name} is not a number")
        return next(iter(values.values()))


@lru_cache(maxsize=1024)
def normalise_column_name(name: str) -> str:
    """Return a column's name in the form that is compared: `X Min` and `x_min` give `xmin`."""
    return re.sub(r"[\W_]", "", name.casefold())


def read_spreadsheet(
    path: Path, *required_columns: ColumnName, fallback_encoding: str = ""
) -> Spreadsheet:
    """Read every visible sheet. Its header is its first row with all `required_columns`.

    A CSV that is not Unicode is refused, unless there is a `fallback_encoding`.
    """
    if not is_file(path):
        raise InputError(f"there is no file at {path}")
    _check_size(path, path.stat().st_size)
    content = path.read_bytes()
    if not content:
        raise InputError(f"{path.name} is empty")
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path.name} is an old or locked Excel file: save it as .xlsx or CSV")
    if content.startswith(b"PK\x03\x04"):
        return _read_workbook(path, content, required_columns)
    missing = list(required_columns)
    for lines in _split_by_each_separator(path, content, fallback_encoding):
        try:
            return Spreadsheet(path.name, (_read_sheet("", path.name, lines, required_columns),))
        except _MissingColumnsError as error:
            missing = min(missing, error.columns, key=len)
    raise _MissingColumnsError(path.name, missing)


class _MissingColumnsError(InputError):
    def __init__(self, source: str, columns: list[ColumnName]) -> None:
        names = ", ".join(" or ".join(_get_aliases(column)) for column in columns)
        super().__init__(f"{source} has no column named {names}")
        self.columns = columns


def _read_workbook(
    path: Path, content: bytes, required_columns: Sequence[ColumnName]
) -> Spreadsheet:
    worksheets = list(_load_worksheets(path, content))
    sheets, unread_sheets, errors = [], [], []
    for title, is_visible, lines in worksheets:
        name = title if len(worksheets) > 1 else ""
        if not is_visible:
            unread_sheets.append(f"Sheet {title!r} of {path.name} was not read: it is hidden.")
            continue
        try:
            sheets.append(_read_sheet(name, path.name, lines, required_columns))
        except _MissingColumnsError as error:
            errors.append(error)
            names = ", ".join(repr(_get_aliases(column)[0]) for column in error.columns)
            message = f"it has no column {names}"
            unread_sheets.append(f"Sheet {title!r} of {path.name} was not read: {message}.")
    if not sheets:
        fallback = InputError(f"{path.name} has no visible sheet that holds data")
        raise min(errors, key=lambda error: len(error.columns), default=fallback)
    return Spreadsheet(path.name, tuple(sheets), tuple(unread_sheets))


def _read_sheet(
    name: str, file_name: str, lines: Iterable[_Line], required_columns: Sequence[ColumnName]
) -> Sheet:
    source = _format_source(name, file_name)
    filled = (line for line in lines if any(line[1]))
    fewest_missing = list(required_columns)
    for _, header in _iterate_header_candidates(filled):
        keys = set(map(normalise_column_name, header))
        aliases = ((c, map(normalise_column_name, _get_aliases(c))) for c in required_columns)
        missing = [column for column, names in aliases if keys.isdisjoint(names)]
        if not missing:
            return Sheet(name, file_name, tuple(header), _read_rows(source, header, filled))
        fewest_missing = min(fewest_missing, missing, key=len)
    raise _MissingColumnsError(source, fewest_missing)


def _format_source(sheet_name: str, file_name: str) -> str:
    return f"sheet {sheet_name!r} of {file_name}" if sheet_name else file_name


def _iterate_header_candidates(lines: Iterator[_Line]) -> Iterator[_Line]:
    """Yield the lines that may be the header. A wrong separator can make quotes look unclosed."""
    with suppress(InputError):
        yield from islice(lines, MAX_TITLE_ROWS)


def _get_aliases(column: ColumnName) -> tuple[str, ...]:
    return (column,) if isinstance(column, str) else column


def _parse_number(text: str) -> dict[str, float]:
    """Return the value of `text` under each decimal mark for which it is a valid number."""
    text = text.translate(_FULL_WIDTH_TO_ASCII).lower().replace("−", "-")
    values = {}
    for mark, pattern in _NUMBER_PATTERNS.items():
        if len(text) < 40 and pattern.fullmatch(text) and re.match(r"\D*\d", text.split("e")[0]):
            value = float(re.sub(rf"[^\de+\-{mark}]", "", text).replace(",", "."))
            if isfinite(value):
                values[mark] = value
    return values


def _strip_padding(cell: str) -> str:
    """Remove whitespace, NULs, zero-width spaces and direction marks from both ends."""
    return cell.strip().strip("\0\u200b\u200e\u200f\ufeff ")


def _check_size(path: Path, size: int, limit: int = MAX_BYTES) -> None:
    if size > limit:
        raise InputError(f"{path.name} is too large: over {limit // 2**20} MB; split it")


def _read_rows(name: str, header: list[str], lines: Iterable[_Line]) -> tuple[_Line, ...]:
    rows: list[_Line] = []
    for number, cells in lines:
        if len(rows) == MAX_ROWS:
            raise InputError(f"{name} is too long: over {MAX_ROWS:,} rows; split it")
        if any(cells[len(header) :]):
            hint = "put quotes around any that hold the separator"
            raise InputError(f"more cells than the header has; {hint} (row {number} of {name})")
        if cells != header:  # as where two exports were joined
            rows.append((number, cells))
    return tuple(rows)


def _split_by_each_separator(
    path: Path, content: bytes, fallback_encoding: str
) -> Iterator[Iterator[_Line]]:
    """Yield the text's lines as each separator would split them."""
    try:
        is_wide = content.startswith((BOM_UTF16_LE, BOM_UTF16_BE))  # Excel's "Unicode Text"
        text = content.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        if is_wide or not fallback_encoding:
            hint = "save it as CSV UTF-8 or .xlsx"
            raise InputError(f"{path.name} is not UTF-8 text: {hint}") from error
        text = content.decode(fallback_encoding, "replace")
    for separator in SEPARATORS:
        yield _split_lines(path, text, separator)


def _split_lines(path: Path, text: str, separator: str) -> Iterator[_Line]:
    # An extra line detects an unclosed quote, which consumes all the lines after it.
    sentinel = "\ud800"  # which no decoded text holds
    source = io.StringIO(f"{text}\n{sentinel}", newline="")
    reader, number = csv.reader(source, delimiter=separator, skipinitialspace=True), 0
    try:
        for number, cells in enumerate(reader, 1):
            if cells and cells[-1].endswith(sentinel):
                if cells != [sentinel]:
                    raise InputError(f"a quote is never closed (row {number} of {path.name})")
            else:
                yield number, [_TEXT_FORMULA.sub(r"\1", _strip_padding(cell)) for cell in cells]
    except csv.Error as error:
        message = "a cell is too long, or its quote is never closed"
        raise InputError(f"{message} (row {number + 1} of {path.name})") from error


def _load_worksheets(path: Path, content: bytes) -> Iterator[tuple[str, bool, list[_Line]]]:
    """Yield the title, visibility and lines of each worksheet that holds data."""
    import openpyxl

    with wrap_input_errors(f"{path.name} is not a readable Excel workbook"):
        unpacked = sum(member.file_size for member in ZipFile(io.BytesIO(content)).infolist())
        _check_size(path, unpacked, 4 * MAX_BYTES)
        for sheet in openpyxl.load_workbook(io.BytesIO(content), True, data_only=True).worksheets:
            sheet.reset_dimensions()  # some programs state a wrong extent
            rows = enumerate(islice(sheet.iter_rows(), 2**20), 1)
            lines = [(n, list(map(_format_cell, row[:MAX_COLUMNS]))) for n, row in rows if row]
            if any(any(cells) for _, cells in lines):
                yield sheet.title, sheet.sheet_state == "visible", lines


def _format_cell(cell: Any) -> str:
    """Return a cell as text, with the leading zeros that its format shows."""
    value = cell.value
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if type(value) in (int, float) and float(value).is_integer() and abs(value) < 1e15:
        zeros = len(cell.number_format) if set(cell.number_format) == {"0"} else 0
        return f"{int(value):0{zeros}d}"
    return "" if value is None else _strip_padding(str(value))
