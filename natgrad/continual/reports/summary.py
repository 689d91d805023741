"""The table of results, for the terminal and as CSV, Markdown and LaTeX. Users' names stay plain text."""

from typing import Any, NamedTuple

import numpy as np
from rich import box
from rich.table import Table
from rich.text import Text

from natgrad.continual.methods import Method, steps_of
from natgrad.continual.records import Record, Run
from natgrad.continual.reports.markup import as_csv, as_latex, as_markdown
from natgrad.continual.reports.metrics import averages_so_far, forward_transfer, mean_and_error, scores

_PERCENT = {
    "average": "accuracy %",
    "forgetting": "forgetting",
    "backward transfer": "backward transfer",
    "average incremental": "average incremental",
    "forward transfer": "forward transfer",
    "pooled": "pooled %",
    "pooled incremental": "pooled incremental",
    "ece": "ECE %",
    "scaled ece": "scaled ECE %",
}
_SETTINGS = (
    "steps",
    "rate",
    "strength",
    "damping",
    "emphasis",
    "unit trace",
    "loss",
    "replay",
    "expand",
    "skip",
    "covariance",
)
COLUMNS = (
    "method",
    "protocol",
    "seeds",
    "diverged",
    "outdated",
    *_PERCENT,
    "seconds",
    "stored bytes",
    *_SETTINGS,
)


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
    kind = f"{s.scenario}-incremental{' regression' * s.regression}"
    return one_line(f"{record.data}, {s.stream}, {kind}, {s.tasks} task{'s' * (s.tasks != 1)}")


def caption(series: list[Series]) -> str:
    """The data, stream and scenario of `series`."""
    return "; ".join(dict.fromkeys(_protocol(one.record) for one in series))


def score_name(series: list[Series]) -> str:
    """What the records' `accuracy` holds."""
    return " or ".join(
        dict.fromkeys("R²" if one.record.settings.regression else "accuracy" for one in series)
    )


def summarize(records: Record | dict[str, Record]) -> list[dict[str, Any]]:
    """A row for each method: the mean of each score over the seeds that finished, and its standard error.

    Scores are fractions, and None where they do not apply. Several records are given as {name: record}.
    """
    every, rows = series_of(records), []
    metrics, hyperparameters = _own_columns(every)
    for one in every:
        method, record, runs = one.method, one.record, one.finished
        row: dict[str, Any] = {"method": one.label, "protocol": _protocol(record), "seeds": len(runs)}
        row["diverged"] = len(record.results(method)) - len(runs)
        row["outdated"] = method.name in record.outdated
        measured = [_measured(method, run) for run in runs]
        for name in (*_PERCENT, *metrics, "seconds"):
            values = [each[name] for each in measured if name in each]
            whole = values and len(values) == len(runs)  # a mean over only some seeds would mislead
            mean, error = map(float, mean_and_error(values)) if whole else (None, None)
            row[name], row[f"{name} error"] = mean, error if len(values) > 1 else None
        row["stored bytes"] = round(np.mean([run.stored_bytes for run in runs])) if runs else None
        chosen = record.chosen.get(method.name, {})
        rows.append(row | _settings(method, record) | {name: chosen.get(name) for name in hyperparameters})
    return rows


def _own_columns(series: list[Series]) -> tuple[list[str], list[str]]:
    """The names of the metrics and of the hyperparameters that these methods add."""
    metrics = [name for one in series for run in one.finished for name in run.metrics]
    hyperparameters = [name for one in series for name in one.method.hyperparameters if name not in COLUMNS]
    return list(dict.fromkeys(metrics)), list(dict.fromkeys(hyperparameters))


def _measured(method: Method, run: Run) -> dict[str, float]:
    values = scores(run.accuracy) | {"average incremental": averages_so_far(run.accuracy).mean()}
    if run.initial:
        values["forward transfer"] = forward_transfer(run.accuracy, run.initial)
    if run.sizes:
        pooled = averages_so_far(run.accuracy, run.sizes)
        values |= {"pooled": pooled[-1], "pooled incremental": pooled.mean()}
    if method.joint:  # it has no order of tasks
        values = {name: value for name, value in values.items() if name in ("average", "pooled")}
    # Other outputs are no logits until a temperature scales them.
    if run.ece and method.head in (("linear", "gaussian") if method.loss != "squared" else ("gaussian",)):
        values["ece"] = run.ece[-1]
    if run.scaled_ece:
        values["scaled ece"] = run.scaled_ece[-1]
    last = {name: np.array(matrix[-1], float).mean() for name, matrix in run.metrics.items()}
    return (
        values
        | {name: value for name, value in last.items() if np.isfinite(value)}
        | {"seconds": run.seconds}
    )


def _settings(method: Method, record: Record) -> dict[str, Any]:
    chosen, trains = record.chosen.get(method.name, {}), method.frozen is not True
    return {
        "steps": steps_of(method, record.settings.steps) if trains else 0,
        **{name: chosen.get(name) if trains else None for name in ("rate", "strength", "damping")},
        "emphasis": one_line(", ".join(f"{k} {v:g}" for k, v in method.emphasis.items())) or None,
        "unit trace": method.unit_trace or None,
        "loss": method.loss if method.loss == "squared" else None,
        "replay": method.replay or None,
        "expand": method.expand or None,
        "skip": method.skip or None,
        "covariance": method.covariance if method.head == "gaussian" else None,
    }


def _cells(records: Record | dict[str, Record], with_settings: bool) -> list[list[str]]:
    """The heading and the rows as text, without the columns that are empty."""
    every, rows = series_of(records), summarize(records)
    metrics, hyperparameters = _own_columns(every)

    def measured(name: str, scale: float, spec: str) -> list[str]:
        def cell(row: dict[str, Any]) -> str:
            if row[name] is None:
                return "diverged" if name == "average" and row["diverged"] else ""
            return " ± ".join(
                format(scale * x, spec) for x in (row[name], row[f"{name} error"]) if x is not None
            )

        return [cell(row) for row in rows]

    def as_is(name: str, spec: str = "") -> list[str]:
        values = [row[name] for row in rows]
        return ["" if x is None else format(x, spec or "g" * isinstance(x, float)) for x in values]

    uneven = any(len(set(one.record.settings.classes_per_task)) > 1 for one in every)
    headings = _PERCENT | {"average": f"{score_name(every)} %"}
    columns = [("method", as_is("method"))]
    columns += [
        (text, measured(k, 100, "z.1f")) for k, text in headings.items() if uneven or "pooled" not in k
    ]
    columns += [(one_line(name), measured(name, 1, ".4g")) for name in metrics]
    columns += [("seconds", as_is("seconds", ".1f")), ("stored bytes", as_is("stored bytes", ","))]
    columns += [(one_line(name), as_is(name)) for name in (*_SETTINGS, *hyperparameters) if with_settings]
    columns += [
        ("seeds", [f"{r['seeds']}" + f" (+{r['diverged']} diverged)" * bool(r["diverged"]) for r in rows])
    ]
    columns += [("outdated", ["yes" * row["outdated"] for row in rows])]
    return [list(row) for row in zip(*([text, *cells] for text, cells in columns if any(cells)), strict=True)]


def terminal_table(records: Record | dict[str, Record]) -> Table:
    """The table for `rich`, without the settings of each method."""
    heading, *body = _cells(records, with_settings=False)
    title = Text(caption(series_of(records)))
    table = Table(
        title=title, box=box.SIMPLE_HEAD, title_justify="left", padding=(0, 1, 0, 0), show_edge=False
    )
    for index, text in enumerate(heading):
        table.add_column(Text(text.replace(" ", "\n", 1)), justify="right" if index else "left")
    for row in body:
        table.add_row(*map(Text, row))
    return table


def export_tables(records: Record | dict[str, Record]) -> dict[str, str]:
    """The text of each table file, by its suffix."""
    cells, title = _cells(records, with_settings=True), caption(series_of(records))
    return {"csv": as_csv(summarize(records)), "md": as_markdown(cells, title), "tex": as_latex(cells, title)}
