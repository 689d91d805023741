"""Fine-tune a pretrained GPT-2 on a new text, and compare what each penalty forgets at equal gain.

A lower rate, L2, diagonal EWC and K-FAC EWC are tuned by one search on validation text, and reported on test
text. The record is saved after every run, and the same command resumes.
"""

import hashlib
import math
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import tyro

from experiments.common import read_record, write_record
from experiments.continual import gpt2
from experiments.continual.language_model_report import plot, table
from experiments.continual.language_model_search import Result, Run, Search
from experiments.continual.language_model_training import FineTuner, Settings

NAME = "language_model"


@dataclass(frozen=True)
class Tuning:
    share: float = 0.9
    """The gain at which methods are compared, as a share of the most that plain fine-tuning gains."""
    halvings: int = 1
    """How often the interval around that gain is halved, at each method's best rate."""
    rate: float = 1e-3
    """The first rate tried."""
    l2: float = 0.01
    """The first strength tried for L2."""
    diagonal: float = 100.0
    """The first strength tried for diagonal EWC."""
    kfac: float = 1.0
    """The first strength tried for K-FAC EWC."""

    def __post_init__(self) -> None:
        if not 0 < self.share < 1:
            raise ValueError("--share must lie between 0 and 1.")
        if not all(0 < x < math.inf for x in (self.rate, self.l2, self.diagonal, self.kfac)):
            raise ValueError("--rate, --l2, --diagonal and --kfac must be positive.")


SETTINGS, TUNING = Settings(), Tuning()


class OutOfTime(Exception):
    """The time that this call was given has passed."""


class Log:
    """The record of all runs, which trains those that it lacks."""

    def __init__(self, tuner: FineTuner, identity: dict[str, Any], out: Path, deadline: float) -> None:
        self.tuner, self.out, self.deadline = tuner, out, deadline
        self.record = read_record(NAME, directory=out) or identity | {"fisher": {}, "runs": []}
        if changed := [key for key, value in identity.items() if self.record.get(key) != value]:
            raise ValueError(
                f"{out / NAME}.json differs in its {' and '.join(changed)}. Choose another --out."
            )

    def save(self) -> None:
        write_record(NAME, self.record, directory=self.out, packages=("tokenizers",))

    def measure(self, run: Run) -> Result:
        for result in self.record["runs"]:
            if Run(*(result[field] for field in Run._fields)) == run:
                return result
        result = self.tuner.measure(run)
        self.record["runs"].append(result)
        self.record["fisher"] |= self.tuner.fisher_costs
        self.record["pretrained"] = {
            part: {text: round(float(rows.mean()), 4) for text, rows in losses.items()}
            for part, losses in self.tuner.pretrained.items()
        }
        self.save()
        print(run, "validation:", result["validation"], flush=True)
        if time.monotonic() >= self.deadline:
            raise OutOfTime
        return result


def python_reference() -> str:
    """The running prose of Python's reference: each paragraph once, without code, tables or headings."""
    paragraphs = (p for _, topic in sorted(topics.items()) for p in topic.split("\n\n"))
    prose = (" ".join(p.split()) for p in paragraphs if p[:1].isalpha() and p.endswith(".") and len(p) > 200)
    return "\n\n".join(dict.fromkeys(prose))


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as that.") from None


def _compare(log: Log, tuning: Tuning) -> None:
    search = Search(log.measure, tuning.rate, tuning.share, tuning.halvings)
    tuned = {"plain": search.lower_rate()}
    tuned |= {name: search.penalty(name, getattr(tuning, name)) for name in ("l2", "diagonal", "kfac")}
    peak_rate = search.rate(search.peak)
    log.measure(Run("replay", peak_rate, 1.0))
    targets = {part: round(gain, 4) for part, gain in search.targets.items()}
    log.record |= {"tuning": asdict(tuning), "peak_rate": peak_rate, "target_gain": targets, "tuned": tuned}
    log.save()


def main(
    new_text: Path,
    old_text: Path | None = None,
    model: str = "distilbert/distilgpt2",
    out: Path = Path("runs") / NAME,
    minutes: float = math.inf,
    settings: tyro.conf.OmitArgPrefixes[Settings] = SETTINGS,
    tuning: tyro.conf.OmitArgPrefixes[Tuning] = TUNING,
) -> None:
    """Train the runs that the record lacks, print the table, and write language_model.json and .png.

    Args:
        new_text: A UTF-8 file to fine-tune on, such as Tiny Shakespeare.
        old_text: A UTF-8 file to remember. The default is the language reference that ships with Python.
        model: A GPT-2 on huggingface.co, or a folder that holds one.
        out: The folder for the record and the figure.
        minutes: Stop after the first run that ends later than this.
    """
    deadline = time.monotonic() + 60 * minutes
    texts = {"old": _read(old_text) if old_text else python_reference(), "new": _read(new_text)}
    checksums = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in texts.items()}
    identity = {"model": model, "settings": asdict(settings), "texts": checksums}
    log = Log(FineTuner(gpt2.find(model), texts, settings), identity, out, deadline)
    try:
        _compare(log, tuning)
    except OutOfTime:
        print(f"Unfinished after {len(log.record['runs'])} runs. Run the same command again.")
        return
    plot(log.record, out / f"{NAME}.png")
    print(table(log.record))


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except (OSError, ValueError, FloatingPointError) as error:
        raise SystemExit(str(error)) from None
