"""A table of text cells, written for the terminal, LaTeX and Markdown; and CSV. Users' text stays text in each."""

import math
import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

import pandas as pd

from raybat import terminal
from raybat.evaluation.intervals import Interval

WIDTH = 110  # of the terminal's text; FaceForensics++'s five manipulations and their mean fit
_LATEX = str.maketrans(
    {char: "\\" + char for char in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "†": r"$^\dagger$",
        "\n": " ",
    }
)
_FORMULA = re.compile(r"^(?=\s*[=+\-@])")


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    title: str = ""
    bold: frozenset[tuple[int, int]] = frozenset()  # row and column

    def marked(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        """The rows, escaped. In a bold cell, the text takes the place of the `%s` in `bold`."""
        return [
            [bold % escape(cell) if (y, x) in self.bold else escape(cell) for x, cell in enumerate(row)]
            for y, row in enumerate(self.rows)
        ]


def number(value: float, sign: str = "") -> str:
    return "-" if math.isnan(value) else f"{round(value, 3) + 0:{sign}.3f}"  # adding 0 turns -0.0 into 0.0


def with_interval(interval: Interval, sign: str = "") -> str:
    value, low, high = (number(own, sign) for own in interval)
    return value if "-" in (value, low) else f"{value} [{low}, {high}]"


def with_deviation(mean: float, deviation: float) -> str:
    return number(mean) + ("" if math.isnan(deviation) else f" ± {deviation:.3f}")


def paragraphs(lines: Iterable[str]) -> str:
    return "\n".join(textwrap.fill(line, WIDTH, break_long_words=False, break_on_hyphens=False) for line in lines)


def text(table: Table) -> str:
    """Bold is a star. Columns that do not fit go on below, beside the first column again."""
    columns = list(zip(table.header, *table.marked(str, "%s*"), strict=True))
    widths = [max(map(len, column)) + 2 for column in columns]
    blocks = [[0]]
    for x in range(1, len(columns)):
        if len(blocks[-1]) > 1 and sum(widths[own] for own in blocks[-1]) + widths[x] - 2 > WIDTH:
            blocks.append([0])
        blocks[-1].append(x)
    grids = (list(zip(*(columns[x] for x in block), strict=True)) for block in blocks)
    drawn = "\n\n".join(terminal.table(header, rows) for header, *rows in grids)
    return f"{table.title}\n{drawn}" if table.title else drawn


def _latex_text(cell: str) -> str:
    return terminal.printable(cell).translate(_LATEX)


def latex(*tables: Table) -> str:
    """One tabular for booktabs, with a block for each table. They share the first one's header."""

    def line(cells: Iterable[str]) -> str:
        """Each cell is a group, so that one that starts with [ or * is not read as an option of the line above."""
        return " & ".join("{" + cell + "}" for cell in cells) + r" \\"

    header = tables[0].header
    lines = [rf"\begin{{tabular}}{{{'l' * len(header)}}}", r"\toprule", line(map(_latex_text, header))]
    for table in tables:
        lines.append(r"\midrule")
        if table.title:
            lines.append(rf"\multicolumn{{{len(header)}}}{{l}}{{\emph{{{_latex_text(table.title)}}}}} \\")
        lines += map(line, table.marked(_latex_text, r"\textbf{%s}"))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def markdown_text(name: str) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"([\\`*_\[\]<>|&~#!$@]|:(?=\S))", r"\\\1", " ".join(terminal.printable(name).split()))


def markdown(tables: Sequence[Table], notes: Sequence[str]) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    parts = []
    for table in tables:
        top = [line(map(markdown_text, table.header)), "|---" * len(table.header) + "|"]
        rows = map(line, table.marked(markdown_text, "**%s**"))
        parts += [f"### {markdown_text(table.title)}", "\n".join([*top, *rows])]
    return "\n\n".join([*parts, *map(markdown_text, notes)]) + "\n"


def spreadsheet(rows: pd.DataFrame) -> bytes:
    """CSV in which text that a spreadsheet would run as a formula starts with an apostrophe."""

    @cache
    def safe(value: object) -> str:
        return _FORMULA.sub("'", terminal.printable(str(value)))

    words = rows.select_dtypes(exclude="number")
    return (
        rows.assign(**{name: words[name].map(safe) for name in words}).rename(columns=safe).to_csv(index=False).encode()
    )
