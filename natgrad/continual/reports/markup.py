"""A table as CSV, Markdown or LaTeX, in which users' names stay plain text."""

import csv
import io
import re
from typing import Any

import tabulate

_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&$~#]")
# After the end of a row, LaTeX takes [ and * for options.
_LATEX = {"[": "{[}", "]": "{]}", "*": "{*}", "|": r"\textbar{}", "<": r"\textless{}", ">": r"\textgreater{}"}
_LATEX = tabulate.LATEX_ESCAPE_RULES | _LATEX | {"±": r"$\pm$", "λ": r"$\lambda$"}


def as_csv(rows: list[dict[str, Any]]) -> str:
    """`rows` under their keys, with an apostrophe before text that a spreadsheet would run as a formula."""

    def inert(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value

    names, buffer = list(dict.fromkeys(name for row in rows for name in row)), io.StringIO()
    table: list[list[Any]] = [names, *([row.get(name) for name in names] for row in rows)]
    csv.writer(buffer, lineterminator="\n").writerows(map(inert, row) for row in table)
    return buffer.getvalue()


def as_markdown(cells: list[list[str]], title: str) -> str:
    """A title, and a table whose heading is the first row of `cells`."""
    (title,), *cells = ([_MARKDOWN.sub(r"\\\g<0>", text) for text in row] for row in [[title], *cells])
    return f"{title}\n\n{_laid_out(cells, 'pipe')}\n"


def as_latex(cells: list[list[str]], title: str) -> str:
    """A `tabular` that needs no package, with the title across its top."""
    rules = str.maketrans(_LATEX)
    table = _laid_out([[text.translate(rules) for text in row] for row in cells], "latex_raw")
    begin, rest = table.split("\n", 1)
    across = rf"\multicolumn{{{len(cells[0])}}}{{l}}{{{title.translate(rules)}}} \\"
    return f"{begin}\n{across}\n{rest}\n"


def _laid_out(cells: list[list[str]], style: str) -> str:
    """Names to the left and figures to the right, all as they are spelled: a method "1e3" is no number."""
    sides = ["left"] + ["right"] * (len(cells[0]) - 1)
    table = tabulate.tabulate(cells, "firstrow", style, disable_numparse=True, colalign=sides)
    return re.sub(" +", " ", table)  # without padding, a changed figure changes one line of the file
