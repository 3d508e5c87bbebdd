"""An Excel workbook: a row for each step, on one of its worksheets."""

import csv
import io

from watchlearn.models.datasets import Layout
from watchlearn_server import sheets
from watchlearn_server.datasets.formats.delimited import DelimitedTable, find_header
from watchlearn_server.datasets.formats.source import SourceFile
from watchlearn_server.datasets.table import FILE_FIELD, Table


def matches_file(file: SourceFile) -> bool:
    return "[Content_Types].xml" in file.member_names


def open_table(file: SourceFile, layout: Layout) -> Table:
    header = find_header(sheets.read_candidate_tables(file.content, None, FILE_FIELD), layout)
    rows = sheets.read_candidate_tables(file.content, header.source, FILE_FIELD)[header.source]
    text = io.StringIO()
    csv.writer(text).writerows(row for _, row in rows)
    return DelimitedTable("xlsx", text.getvalue().encode(), ",", header, layout)
