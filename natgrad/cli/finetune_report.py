"""The report of `natgrad finetune`, as text and as a figure."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from natgrad.continual.reports.style import figure, save_figure
from natgrad.files import write_atomically

_SHOWN = 200  # characters, from the end of a prompt


def report(record: dict[str, Any]) -> str:
    """The loss, the KL and the samples. Users' text is quoted, with its control characters spelt out."""
    result, settings = record["result"], record["settings"]
    held_out = result["held_out_texts"]
    rows = (
        f"{held_out:,} held-out texts"
        if held_out
        else "the training texts, which are too few to hold any out"
    )
    lines = [
        f"Tuned {_quoted(record['model'])} for {settings['steps']:,} steps on {_quoted(result['data'])}, "
        f"which has {result['tokens']:,} tokens to learn.",
        "",
        f"New loss, in nats a token, on {rows}:",
        f"  {result['loss_before']:.4f} before, {result['loss']:.4f} after",
        f"Old KL, in nats a token, with its standard error. The budget is {settings['max_kl']:g}.",
    ]
    for kept in result["kls"]:
        seen = "" if kept["unseen"] else " (too short to split, so training saw these rows)"
        lines.append(f"  {kept['kl']:.4f} +- {kept['error']:.4f} on {_quoted(kept['text'])[1:-1]}{seen}")
    for sample in result["samples"]:
        prompt = "..." * (len(sample["prompt"]) > _SHOWN) + sample["prompt"][-_SHOWN:]
        lines += ["", f"Prompt: {_quoted(prompt)}"]
        lines += [f"Before: {_quoted(sample['before'])}", f"After:  {_quoted(sample['after'])}"]
    return "\n".join(lines) + "\n"


def write_report(record: dict[str, Any], folder: Path) -> None:
    """report.txt and report.png."""
    write_atomically(folder / "report.txt", report(record).encode(errors="backslashreplace"))
    result, history = record["result"], record["result"]["history"]
    steps, own = np.arange(1, len(history["loss"]) + 1), result["kls"][0]
    with figure(1, 2) as (fig, (new, old)):
        new.plot(steps, history["loss"], linewidth=0.8, label="each step's batch")
        where = "held out" if result["held_out_texts"] else "all training text"
        new.plot(
            [0, steps[-1]], [result["loss_before"], result["loss"]], "o", label=f"{where}, before and after"
        )
        new.set(title="New text", xlabel="step", ylabel="loss (nats a token)")
        old.plot(steps, history["kl"], linewidth=0.8, label="measured in training")
        old.errorbar(steps[-1], own["kl"], own["error"], fmt="o", label="finished, on unseen samples")
        old.axhline(
            record["settings"]["max_kl"], color="black", linestyle="--", linewidth=0.8, label="budget"
        )
        old.set(title="Old behaviour", xlabel="step", ylabel="KL (nats a token)", ylim=(0, None))
        new.legend()
        old.legend()
        save_figure(fig, folder / "report.png")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
