"""The table of results, for the terminal and as CSV, Markdown and LaTeX. Users' names stay plain text."""

import csv
import io
import re
from typing import Any, NamedTuple

import numpy as np
from rich import box
from rich.table import Table
from rich.text import Text

from natgrad.continual.methods import Method, steps_of
from natgrad.continual.metrics import mean_and_error, scores
from natgrad.continual.records import Record, Run

_PERCENT = {
    "average": "accuracy %",
    "forgetting": "forgetting",
    "backward transfer": "backward transfer",
    "ece": "ECE %",
    "scaled ece": "scaled ECE %",
}
_SETTINGS = {"steps": "", "rate": "g", "strength": "g", "damping": "g"}
_SETTINGS |= {"emphasis": "", "unit trace": "", "loss": ""}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}
_LATEX |= {character: "\\" + character for character in "&%$#_{}"} | {"λ": r"$\lambda$"}


class Series(NamedTuple):
    """One method of one record, under the name that tables and figures show."""

    label: str
    method: Method
    record: Record

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.record.results(self.method) if run.status == "finished"]


def one_line(text: str) -> str:
    """`text` with a space for each control character."""
    return "".join(character if character.isprintable() else " " for character in text)


def series_of(records: Record | dict[str, Record]) -> list[Series]:
    """The methods of one record, or those of several, each after its record's name."""
    named = {"": records} if isinstance(records, Record) else {f"{k}: ": v for k, v in records.items()}
    return [Series(one_line(k + m.name), m, record) for k, record in named.items() for m in record.methods]


def _protocol(record: Record) -> str:
    s = record.settings
    return one_line(
        f"{record.data}, {s.stream}, {s.scenario}-incremental, {s.tasks} task{'s' * (s.tasks != 1)}"
    )


def caption(series: list[Series]) -> str:
    """The data, stream and scenario of `series`."""
    return "; ".join(dict.fromkeys(_protocol(one.record) for one in series))


def summarize(records: Record | dict[str, Record]) -> list[dict[str, Any]]:
    """A row for each method: the mean of each score over the seeds that finished, and its standard error.

    Scores are fractions, and None where they do not apply. Several records are given as {name: record}.
    """
    rows = []
    for one in series_of(records):
        method, record, runs = one.method, one.record, one.finished
        row: dict[str, Any] = {"method": one.label, "protocol": _protocol(record), "seeds": len(runs)}
        row["diverged"] = len(record.results(method)) - len(runs)
        measured = [
            ({"average": scores(run.accuracy)["average"]} if method.joint else scores(run.accuracy))
            | {
                name: errors[-1]
                for name, errors in (("ece", run.ece), ("scaled ece", run.scaled_ece))
                if errors
            }
            | {"seconds": run.seconds}
            for run in runs
        ]
        for name in (*_PERCENT, "seconds"):
            values = [each[name] for each in measured if name in each]
            mean, error = map(float, mean_and_error(values)) if values else (None, None)
            row[name], row[f"{name} error"] = mean, error if len(values) > 1 else None
        if method.loss == "squared":  # the outputs are no logits until a temperature scales them
            row["ece"] = row["ece error"] = None
        row["stored bytes"] = round(np.mean([run.stored_bytes for run in runs])) if runs else None
        row["steps"] = steps_of(method, record.settings.steps)
        row |= {k: record.chosen.get(method.name, {}).get(k) for k in ("rate", "strength", "damping")}
        row["emphasis"] = one_line(", ".join(f"{k} {v:g}" for k, v in method.emphasis.items())) or None
        row["unit trace"] = method.unit_trace or None
        rows.append(row | {"loss": method.loss if method.loss == "squared" else None})
    return rows


def _cells(rows: list[dict[str, Any]]) -> list[list[str]]:
    """The heading and the rows as text, without the columns that are empty."""

    def percent(row: dict[str, Any], name: str) -> str:
        if row[name] is None:
            return "diverged" if name == "average" and row["diverged"] else ""
        error = row[f"{name} error"]
        return f"{100 * row[name]:z.1f}" + ("" if error is None else f" ± {100 * error:.1f}")

    columns = {"method": [row["method"] for row in rows]}
    columns |= {heading: [percent(row, name) for row in rows] for name, heading in _PERCENT.items()}
    for name, spec in ({"seconds": ".1f", "stored bytes": ","} | _SETTINGS).items():
        columns[name] = ["" if row[name] is None else format(row[name], spec) for row in rows]
    columns["seeds"] = [f"{r['seeds']}" + f" (+{r['diverged']} diverged)" * bool(r["diverged"]) for r in rows]
    kept = ([heading, *cells] for heading, cells in columns.items() if any(cells))
    return [list(row) for row in zip(*kept, strict=True)]


def terminal_table(records: Record | dict[str, Record]) -> Table:
    """The table for `rich`, without the settings of each method."""
    heading, *body = _cells(summarize(records))
    title = Text(caption(series_of(records)))
    table = Table(
        title=title, box=box.SIMPLE_HEAD, title_justify="left", padding=(0, 1, 0, 0), show_edge=False
    )
    shown = [i for i, name in enumerate(heading) if name not in _SETTINGS]
    for index in shown:
        table.add_column(heading[index].replace(" ", "\n", 1), justify="right" if index else "left")
    for row in body:
        table.add_row(*(Text(row[index]) for index in shown))
    return table


def export_tables(records: Record | dict[str, Record]) -> dict[str, str]:
    """The text of each table file, by its suffix."""
    rows, title = summarize(records), caption(series_of(records))
    cells, buffer = _cells(rows), io.StringIO()

    def inert(value: Any) -> Any:  # a spreadsheet would run these as formulas
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value

    def markdown(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&$~#]", r"\\\g<0>", text)

    def latex(text: str) -> str:
        return text.translate(str.maketrans(_LATEX))

    csv.writer(buffer, lineterminator="\n").writerows([rows[0], *(map(inert, row.values()) for row in rows)])
    md = [f"| {' | '.join(map(markdown, row))} |" for row in cells]
    md.insert(1, "|---|" + "--:|" * (len(cells[0]) - 1))
    tex = [" & ".join(map(latex, row)) + r" \\" for row in cells]
    tex = [
        rf"\begin{{tabular}}{{l{'r' * (len(cells[0]) - 1)}}}",
        rf"\multicolumn{{{len(cells[0])}}}{{l}}{{{latex(title)}}} \\",
        *(r"\hline", tex[0], r"\hline", *tex[1:], r"\hline", r"\end{tabular}"),
    ]
    return {
        "csv": buffer.getvalue(),
        "md": "\n".join([markdown(title), "", *md, ""]),
        "tex": "\n".join(tex) + "\n",
    }
