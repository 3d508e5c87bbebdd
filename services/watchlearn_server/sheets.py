"""From a CSV or xlsx file to rows of text, each with its number in the file; and back to CSV."""

import contextlib
import csv
import io
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from watchlearn.errors import InvalidInput, LimitExceeded
from watchlearn.models.base import format_suggestion

MAX_UNPACKED_BYTES = 2**30
MAX_HEADER_ROW = 50  # Rows, so that a title and notes may stand above it.
Rows = Iterator[tuple[int, list[str]]]


def normalize_key(name: str) -> str:
    """A column's name in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", name).casefold()


def is_archive(content: bytes) -> bool:
    return content.startswith(b"PK\3\4")


def open_archive(content: bytes, field: str) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise InvalidInput.at(field, f"the file is damaged: {error}") from None
    if sum(each.file_size for each in archive.infolist()) > MAX_UNPACKED_BYTES:
        raise LimitExceeded("the file unpacks to more than 1 GiB")
    return archive


def decode_text(content: bytes, field: str) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInput.at(
            field, "the file is not UTF-8; save it as CSV UTF-8, or xlsx"
        ) from None


def _iterate_text_rows(text: str, separator: str, field: str) -> Rows:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        yield from ((reader.line_num, row) for row in reader)
    except csv.Error as error:
        raise InvalidInput.at(field, f"row {reader.line_num}: {error}") from None


def read_candidate_tables(content: bytes, sheet: str | None, field: str) -> dict[str, Rows]:
    """The candidate parses of the file into rows: one for each separator, or for each worksheet."""
    if not is_archive(content):
        text = decode_text(content, field)
        return {separator: _iterate_text_rows(text, separator, field) for separator in ",;\t|"}
    open_archive(content, field)
    workbook = _open_workbook(content, field, data_only=True)
    if sheet is not None and sheet not in workbook.sheetnames:
        advice = format_suggestion(sheet, workbook.sheetnames)
        raise InvalidInput.at("sheet", f"there is no such sheet; {advice}")
    formulas = _open_workbook(content, field, data_only=False)
    return {
        worksheet.title: _iterate_worksheet_rows(worksheet, formulas[worksheet.title], field)
        for worksheet in workbook.worksheets
        if sheet in (None, worksheet.title)
    }


@contextlib.contextmanager
def _translate_workbook_errors(field: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, LookupError, OSError, ValueError, SyntaxError) as error:
        raise InvalidInput.at(field, f"the file is not a readable xlsx workbook: {error}") from None


def _open_workbook(content: bytes, field: str, data_only: bool) -> Any:
    """With `data_only`, a formula's cell has its cached value. Without it, it has the formula."""
    import openpyxl

    with _translate_workbook_errors(field):
        workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=data_only)
    for worksheet in workbook.worksheets:
        worksheet.reset_dimensions()  # Some writers state too small a size, which would hide rows.
    return workbook


def _iterate_worksheet_rows(values: Any, formulas: Any, field: str) -> Rows:
    """A formula without a cached value is refused: it would read as an empty cell."""
    formula_rows = enumerate(formulas.rows, 1)
    with _translate_workbook_errors(field):
        for number, row in enumerate(values.rows, 1):
            # A formula whose cached value is empty text has the type "str".
            empty = [
                i for i, cell in enumerate(row) if cell.value is None and cell.data_type != "str"
            ]
            if empty:
                formula_row = next(each for other, each in formula_rows if other == number)
                for cell in (formula_row[i] for i in empty if formula_row[i].data_type == "f"):
                    raise InvalidInput.at(
                        field,
                        f"cell {cell.coordinate} of sheet {values.title!r} is a formula with no "
                        "cached value; open the workbook in a spreadsheet program, and save it",
                    )
            yield number, ["" if cell.value is None else str(cell.value) for cell in row]


def write_csv(rows: Sequence[Mapping[str, Any]]) -> bytes:
    text, names = io.StringIO(), list({name: None for row in rows for name in row})
    writer = csv.writer(text)
    writer.writerow(map(_escape_formula, names))
    writer.writerows([_escape_formula(row.get(name)) for name in names] for row in rows)
    return text.getvalue().encode()


def _escape_formula(value: Any) -> Any:
    """Text that a spreadsheet would take for a formula gets the apostrophe that keeps it text."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
