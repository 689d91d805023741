"""Fine-tune a pretrained GPT-2 on new text, with and without EWC, and plot what it forgets.

The old text is the prose of Python's language reference, which ships with Python. The sampled Fisher comes
from one part of it and the loss from another. The record is saved after every run, and the same command
resumes. It needs `huggingface_hub` and `tokenizers`; `--check-logits` also needs `transformers` and `torch`.
"""

import hashlib
import time
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro

import natgrad
from experiments.common import RESULTS, peak_memory, read_record, write_record
from experiments.continual import gpt2
from natgrad.continual.reports.style import COLORS, figure, save_figure
from natgrad.likelihoods import Categorical

NAME, REPOSITORY = "language_model", "distilbert/distilgpt2"
LABELS = {"none": "no penalty", "diagonal": "diagonal EWC", "kfac": "K-FAC EWC"}


@dataclass(frozen=True)
class Settings:
    length: int = 64
    """Tokens in a row."""
    rows: int = 4
    """Rows in a batch."""
    steps: int = 12
    learning_rate: float = 2e-4
    """Adam's highest rate. It rises for a quarter of the steps, and then falls linearly."""
    fisher_batches: int = 12
    test_batches: int = 4
    evaluations: int = 2
    """How often a run measures both held-out losses."""
    seed: int = 0


def old_text() -> str:
    """The running prose of Python's reference: each paragraph once, without code, tables or headings."""
    paragraphs = (p for _, topic in sorted(topics.items()) for p in topic.split("\n\n"))
    prose = (" ".join(p.split()) for p in paragraphs if p[:1].isalpha() and p.endswith(".") and len(p) > 200)
    return "\n\n".join(dict.fromkeys(prose))


def split(ids: list[int], train_batches: int, settings: Settings) -> tuple[list[natgrad.Batch], ...]:
    """Training batches drawn from the first four fifths of a text, and held-out ones from the rest."""
    width, rng = settings.length + 1, np.random.default_rng(settings.seed)
    rows = np.array(ids[: len(ids) // width * width], np.int32).reshape(-1, width)
    parts = []
    for part, batches in zip(
        np.split(rows, [len(rows) * 4 // 5]), (train_batches, settings.test_batches), strict=True
    ):
        if len(part) < batches * settings.rows:
            raise SystemExit(
                f"A text of {len(ids):,} tokens is too short for {batches} batches; ask for fewer."
            )
        chosen = rng.permutation(part)[: batches * settings.rows].reshape(batches, settings.rows, width)
        parts.append(
            [
                natgrad.Batch(batch[:, :-1], batch[:, 1:], np.ones_like(batch[:, 1:], np.float32))
                for batch in chosen
            ]
        )
    return tuple(parts)


def logit_difference(model: natgrad.Model, params: Any, ids: np.ndarray) -> dict[str, float]:
    """How far our logits are from those of the `transformers` implementation."""
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        theirs = (
            AutoModelForCausalLM.from_pretrained(REPOSITORY).eval()(torch.tensor(ids).long()).logits.numpy()
        )
    with jax.default_matmul_precision("highest"):
        error = np.abs(jax.jit(model.apply)(params, ids) - theirs).max()
    if not error < 1e-4 * np.abs(theirs).max():
        raise SystemExit(f"The logits differ from those of transformers by {error:.2g}.")
    return {"largest_difference": error, "largest_logit": np.abs(theirs).max(), "tokens": ids.size}


class FineTuner:
    """Adam on the new text from the pretrained weights. One compiled step serves every strength."""

    def __init__(self, model: natgrad.Model, settings: Settings) -> None:
        self.settings, self.loss = settings, jax.jit(model.loss)
        # Without a warm-up, Adam's first step moves every weight by the full rate before a penalty can act.
        rise, steps = max(1, settings.steps // 4), settings.steps
        peak = settings.learning_rate
        self.tx = optax.adam(lambda i: peak * jnp.minimum((i + 1) / rise, (steps - i) / (steps - rise + 1)))

        @partial(jax.jit, donate_argnums=(0, 1))
        def step(
            params: Any, state: Any, batch: natgrad.Batch, penalty: natgrad.EWC | None
        ) -> tuple[Any, Any]:
            grads = jax.grad(lambda p: model.loss(p, batch) + (0 if penalty is None else penalty(p)))(params)
            updates, state = self.tx.update(grads, state)
            return optax.apply_updates(params, updates), state

        self.step = step

    def losses(self, params: Any, tests: dict[str, list[natgrad.Batch]]) -> dict[str, float]:
        return {text: fmean(float(self.loss(params, b)) for b in batches) for text, batches in tests.items()}

    def run(
        self,
        params: Any,
        penalty: natgrad.EWC | None,
        train: list[natgrad.Batch],
        tests: dict[str, list[natgrad.Batch]],
    ) -> list[dict[str, float]]:
        params, curve = jax.tree.map(jnp.copy, params), []
        state, every = self.tx.init(params), max(1, len(train) // self.settings.evaluations)
        for step, batch in enumerate(train, 1):
            params, state = jax.block_until_ready(self.step(params, state, batch, penalty))
            if step % every == 0 or step == len(train):
                curve.append({"step": step, **self.losses(params, tests)})
        return curve


def plot(record: dict[str, Any], path: Path) -> None:
    start = record["pretrained"]
    with figure(size=(5.6, 3.4)) as (fig, ax):
        for color, (structure, label) in zip(COLORS, LABELS.items(), strict=False):
            runs = sorted(
                (r for r in record["runs"] if r["structure"] == structure), key=lambda r: r["strength"]
            )
            for run, marker in zip(runs, "os^Dv" * len(runs), strict=False):
                new, old = (
                    np.array([p[text] for p in [start, *run["curve"]]], float) for text in ("new", "old")
                )
                name = label + (f", λ = {run['strength']:g}" if run["strength"] else "")
                ax.plot(new, old, color=color, linewidth=0.7, marker=marker, markevery=[-1], label=name)
        ax.plot(start["new"], start["old"], "k*", markersize=9, label="pretrained")
        ax.set(
            xlabel="Held-out loss on the new text (nats a token)",
            ylabel="Held-out loss on the old text (nats a token)",
        )
        ax.set_title(f"distilgpt2 during {record['settings']['steps']} steps of fine-tuning")
        fig.legend(loc="outside right center")
        save_figure(fig, path)


def main(
    new_text: Path,
    diagonal: tuple[float, ...] = (100.0, 10_000.0),
    kfac: tuple[float, ...] = (10.0, 1000.0),
    check_logits: bool = False,
    out: Path = RESULTS / "continual",
    settings: tyro.conf.OmitArgPrefixes[Settings] = Settings(),
) -> None:
    """Run what the record lacks, and write language_model.json and language_model.png.

    Args:
        new_text: A UTF-8 file to fine-tune on, such as Tiny Shakespeare.
        diagonal: Strengths of diagonal EWC.
        kfac: Strengths of K-FAC EWC.
        check_logits: Compare the Flax model with the one in `transformers`.
        out: The folder for the record and the figure.
    """
    try:
        texts = {"old": old_text(), "new": new_text.read_text(encoding="utf-8")}
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Cannot read --new-text: {error}") from None
    checksums = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in texts.items()}
    identity = {"model": REPOSITORY, "settings": asdict(settings), "sha256": checksums}
    record = read_record(NAME, directory=out) or identity | {"new_text": new_text, "fisher": {}, "runs": []}
    if any(record[key] != value for key, value in identity.items()):
        raise SystemExit(
            f"{out / NAME}.json has other settings or texts. Remove it, or choose another --out."
        )

    def save() -> None:
        record["peak_bytes"] = max(record.get("peak_bytes", 0), peak_memory())
        write_record(NAME, record, directory=out, packages=("tokenizers", "transformers", "torch"))

    net, params, tokenizer = gpt2.load(REPOSITORY)
    model = natgrad.Model(net.apply, Categorical())
    old, old_test = split(tokenizer.encode(texts["old"]).ids, settings.fisher_batches, settings)
    new, new_test = split(tokenizer.encode(texts["new"]).ids, settings.steps, settings)
    tuner, tests = FineTuner(model, settings), {"old": old_test, "new": new_test}
    if check_logits:
        record["logit_check"] = logit_difference(model, params, old_test[0].inputs)
    if "pretrained" not in record:
        record["pretrained"] = tuner.losses(params, tests)
    save()

    for structure, strengths in {"none": (0.0,), "diagonal": diagonal, "kfac": kfac}.items():
        done = {run["strength"] for run in record["runs"] if run["structure"] == structure}
        F = None
        for strength in sorted(set(strengths) - done):
            if F is None and structure != "none":
                start, key = time.perf_counter(), jax.random.key(settings.seed)
                F = jax.block_until_ready(
                    natgrad.fisher(model, params, old, structure=structure, estimator="sampled", key=key)
                )
                seconds, size = time.perf_counter() - start, sum(leaf.nbytes for leaf in jax.tree.leaves(F))
                record["fisher"][structure] = {
                    "tokens": F.count,
                    "seconds": seconds,
                    "bytes": size,
                    "trace": F.trace(),
                }
            start = time.perf_counter()
            curve = tuner.run(
                params, None if F is None else natgrad.EWC(F, anchor=params, strength=strength), new, tests
            )
            seconds = time.perf_counter() - start
            record["runs"].append(
                {"structure": structure, "strength": strength, "seconds": seconds, "curve": curve}
            )
            save()
            print(f"{LABELS[structure]}, λ = {strength:g}:", curve[-1], flush=True)
    print(f"pretrained: old {record['pretrained']['old']:.3f}, new {record['pretrained']['new']:.3f}")
    print(f"peak memory: {record['peak_bytes'] / 1e9:.1f} GB")
    plot(record, out / f"{NAME}.png")


if __name__ == "__main__":
    tyro.cli(main)
