"""CSV files as spreadsheets save them: lists of files, and other detectors' scores."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePosixPath

from raybat.errors import RaybatError
from raybat.storage import Location

Row = dict[str, str]
_SEPARATOR_LINE = re.compile(r'\s*"?sep=(.)"?[,;\t]*(?=\r|\n)', re.IGNORECASE)


def read_text(file: Location) -> str:
    try:
        return file.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise RaybatError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


def csv_rows(file: Location) -> Iterator[tuple[str, Row]]:
    """The rows that are not blank, by lower-case column name, each with its place for messages."""
    text = read_text(file)
    if declared := _SEPARATOR_LINE.match(text):
        separator, text = declared[1], text[declared.end() :]
    else:
        separator = max(",;\t|", key=text.lstrip().partition("\n")[0].count)  # the header's
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    header: list[str] = []
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            where = f"{file}, line {reader.line_num}"
            if not any(cells):
                continue
            if not header:
                header = _column_names(cells, where)
                continue
            if any(cells[len(header) :]):
                raise RaybatError(
                    f"{where} has {len(cells)} cells, and the first row names {len(header)} columns. "
                    f"The header must come first, and a cell that holds '{separator}' needs quotes."
                )
            cells += [""] * (len(header) - len(cells))
            yield where, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise RaybatError(f"{file}, line {reader.line_num}: {error}") from None


def _column_names(cells: list[str], where: str) -> list[str]:
    names = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise RaybatError(f"{where}: two columns are called {name}.")
    return names


def parse_decimal(cell: str) -> float:
    """A number with a decimal point or a decimal comma. Raises ValueError for anything else."""
    return float(cell.replace(",", "."))


def clean_path(path: str) -> str:
    """A listed path, as the tree spells paths."""
    return str(PurePosixPath(path.strip().replace("\\", "/")))
