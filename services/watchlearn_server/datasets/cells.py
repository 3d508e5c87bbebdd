"""Parsers for a column of cells as people and programs write them: numbers, lists, times."""

import contextlib
import json
import re
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from watchlearn_server.datasets.limits import ByteBudget

type Series = Any  # pandas is slow to import, so each function imports it.

_KEYWORDS = {"true": "1", "yes": "1", "false": "0", "no": "0", "": None, "nan": None}
_LIST_KEYWORDS = {"true": "1", "false": "0", "none": "nan", "null": "nan"}
# Parentheses need a comma and a space, because accountants write -1,5 as (1,5).
_LIST_START = re.compile(r"\s*((array|tensor)\()?\[|\s*\(.*,[\s)]", re.IGNORECASE)
_REPR_WRAPPER = re.compile(r"(?:array|tensor)\((\[.*\])[^\[\]]*\)", re.DOTALL)
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")
_LIST_ITEM = re.compile(r"[^\s,\[\]]+")
_SPACE_SEPARATOR = re.compile(r"[^\s,\[]\s+[^\s,\]]")
_PARENTHESES_TO_BRACKETS = str.maketrans("()\N{MINUS SIGN}", "[]-")


class CellError(Exception):
    def __init__(self, row: int, reason: str) -> None:
        self.row, self.reason = row, reason


def _create_cell_error(cells: Series, row: int, reason: str) -> CellError:
    return CellError(row, f"{str(cells.iloc[row])[:40]!r} {reason}")


def _reject_cells(cells: Series, is_invalid: Any, reason: str) -> None:
    for row in np.flatnonzero(is_invalid):
        raise _create_cell_error(cells, int(row), reason)


def _normalize_text(cells: Series) -> Series:
    return (
        cells.astype("string")
        .str.normalize("NFKC")
        .str.strip()
        .str.lower()
        .str.replace("\N{MINUS SIGN}", "-")
    )


def parse_values(cells: Series, has_decimal_comma: bool) -> NDArray[Any]:
    """[row] for a column of numbers, or [row, ...] for a column of lists."""
    if cells.dtype.kind not in "biuf" and cells.notna().any():
        first_value = cells.iloc[cells.notna().argmax()]
        if _LIST_START.match(str(first_value)):
            return _parse_lists(cells)
    return _parse_numbers(cells, has_decimal_comma)


def _parse_numbers(cells: Series, has_decimal_comma: bool) -> NDArray[np.float64]:
    """NaN where a cell is empty."""
    import pandas

    if cells.dtype.kind in "biuf":
        return np.asarray(cells, np.float64)
    text = _normalize_text(cells).replace(_KEYWORDS)
    for grouping, point in (",", "."), (".", ","), (" ", ","), (" ", "."):
        pattern = rf"[-+]?\d{{1,3}}([{grouping}]\d{{3}})+[{point}]\d+"
        has_both = text.str.fullmatch(pattern, na=False)
        text = text.mask(has_both, text[has_both].str.replace(grouping, "", regex=False))
    has_comma = text.str.contains(",", regex=False, na=False)
    if has_comma.any():
        is_grouped = text.str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", na=False)
        has_point = text.str.contains(".", regex=False, na=False)
        if has_point.any() or (is_grouped.equals(has_comma) and not has_decimal_comma):
            reason = "is ambiguous; write numbers without thousands separators"
            _reject_cells(cells, has_comma, reason)
        text = text.str.replace(",", ".")
    values = pandas.to_numeric(text, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    _reject_cells(cells, np.isnan(values) & text.notna(), "is not a number")
    return np.asarray(values)


def _parse_lists(cells: Series) -> NDArray[np.float64]:
    """Lists of one shape, as JSON, Python, NumPy or torch prints them. NaN for an empty cell."""
    values, first_structure = np.empty(0), ""
    for row, cell in zip(np.flatnonzero(cells.notna()), cells.dropna(), strict=True):
        try:
            structure, items = _tokenize_list(str(cell))
            if not first_structure:
                first_structure, shape = structure, _get_list_shape(structure)
                ByteBudget().reserve(8 * len(cells) * len(items))
                values = np.full((len(cells), *shape), np.nan)
            if structure != first_structure:
                raise ValueError(f"should be a list of shape {list(shape)}, like the first")
            values[row].flat = _parse_list_items(items)
        except ValueError as error:
            raise _create_cell_error(cells, int(row), str(error)) from None
    return values


def _tokenize_list(cell: str) -> tuple[str, list[str]]:
    """The brackets with a 0 for each item, and the items."""
    text = cell.strip().lower()
    if "(" in text:
        text = _NUMPY_SCALAR.sub(r"\1", text)
        text = wrapped[1] if (wrapped := _REPR_WRAPPER.fullmatch(text)) else text
    text = text.translate(_PARENTHESES_TO_BRACKETS)
    if "..." in text:
        raise ValueError("was abbreviated when it was printed; write it with tolist()")
    if "," in text and _SPACE_SEPARATOR.search(text):
        raise ValueError("is ambiguous; write a list with decimal points, such as [0.5, 1.5]")
    return re.sub(r"[\s,]", "", _LIST_ITEM.sub("0", text)), _LIST_ITEM.findall(text)


def _get_list_shape(structure: str) -> tuple[int, ...]:
    try:
        return np.array(json.loads(re.sub(r"(?<=[0\]])(?=[0\[])", ",", structure))).shape
    except ValueError, RecursionError:
        raise ValueError("is not a rectangular list of numbers") from None


def _parse_list_items(items: list[str]) -> list[float]:
    try:
        return [float(_LIST_KEYWORDS.get(item, item)) for item in items]
    except ValueError:
        raise ValueError("is not a list of numbers") from None


def parse_labels(cells: Series, has_decimal_comma: bool) -> NDArray[np.int64]:
    """An integer code for each label. An empty cell repeats the label above it."""
    with contextlib.suppress(CellError):
        if cells.dtype.kind not in "iu":
            cells = type(cells)(_parse_numbers(cells, has_decimal_comma))
    if cells.dtype.kind not in "iuf":
        cells = _normalize_text(cells).replace("", None)
    return np.asarray(cells.ffill().factorize()[0])


def parse_times(cells: Series, has_decimal_comma: bool) -> NDArray[np.float64]:
    """Numbers as they are, and dates or times of day in seconds."""
    _reject_cells(cells, cells.isna(), "should be a time")
    if cells.dtype.kind in "mM":
        return _get_seconds(cells - cells.min())
    with contextlib.suppress(CellError):
        return _parse_numbers(cells, has_decimal_comma)
    candidates = _parse_date_candidates(cells.astype("string").str.strip())
    complete = [times for times in candidates if not np.isnan(times).any()]
    if not complete:
        is_invalid = min(map(np.isnan, candidates), key=np.sum)
        reason = "is not a time like the others; write them as 2027-01-31 12:00:00"
        _reject_cells(cells, is_invalid, reason)
    decrease_counts = [int((np.diff(times) < 0).sum()) for times in complete]
    best, *alternatives = (
        times
        for times, count in zip(complete, decrease_counts, strict=True)
        if count == min(decrease_counts)
    )
    for other in alternatives:
        differs = np.abs(np.diff(best - other, prepend=best[0] - other[0])) > 1
        _reject_cells(cells, differs, "could have the day or the month first; write 2027-01-31")
    return best


def _get_seconds(durations: Series) -> NDArray[np.float64]:
    return np.asarray(durations.dt.total_seconds(), np.float64)


def _parse_date_candidates(text: Series) -> list[NDArray[np.float64]]:
    import pandas

    if text.str.fullmatch(r"\d+:\d\d:\d\d([.,]\d+)?").all():
        return [_get_seconds(pandas.to_timedelta(text.str.replace(",", "."), errors="coerce"))]
    candidates = []
    for options in {"format": "ISO8601"}, {"dayfirst": False}, {"dayfirst": True}:
        with warnings.catch_warnings(action="ignore"):
            dates = pandas.to_datetime(text, utc=True, errors="coerce", **options)
        candidates.append(_get_seconds(dates - dates.min()))
        if not np.isnan(candidates[0]).any():
            break
    return candidates
