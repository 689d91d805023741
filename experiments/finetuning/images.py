"""An image model learns handwritten digits, and is to keep reading photographs.

The model is a pretrained encoder under one head for twenty classes: ten of CIFAR-100 and MNIST's ten. The
head is fitted on frozen features. Fine-tuning then sees labelled digits, and photographs without labels.
"""

import collections
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro
from sklearn.linear_model import LogisticRegression

import natgrad
from experiments.common import RESULTS, write_record
from experiments.continual.shrinking import smaller_cifar100, write_backbone
from experiments.finetuning.methods import peer
from natgrad.data import load_dataset
from natgrad.finetuning.problem import KeptRows, TuningProblem
from natgrad.finetuning.rows import Rows, width

_CLASSES, _ROWS = 10, 16


@dataclass(frozen=True)
class Options:
    mnist: Path | None = None
    """A folder of MNIST's IDX files; without it they are downloaded."""
    cifar100: Path | None = None
    """CIFAR-100's archive, or its images as train/CLASS/ and test/CLASS/; without it, it is downloaded."""
    backbone: str = "facebook/dinov2-small"
    """An image encoder on huggingface.co, or a folder."""
    side: int = 84
    """The pixels a side that the encoder reads."""
    count: int = 400
    """The training images of each kind. The test sets have 300."""
    steps: int = 50
    """The steps, of 16 images each."""
    plain_rates: tuple[float, ...] = (1e-4, 3e-4, 1e-3)
    """The rates of plain LoRA."""
    replay: tuple[tuple[float, float], ...] = ((3e-4, 1.0),)
    """The rates and strengths of self-replay."""
    out: Path = RESULTS / "finetuning"
    """The folder for the record."""
    work: Path = Path("runs") / "finetuning"
    """The folder for the smaller copies of the data and the encoder."""


def images(options: Options) -> dict[str, natgrad.Batch]:
    """The old and new images, for training and for testing, all 32 × 32 × 3."""
    cifar = np.load(smaller_cifar100(options.cifar100, options.work, per_class=(100, 30)))
    mnist, found = load_dataset("mnist", data_dir=options.mnist), {}
    for part, count in (("train", options.count), ("test", 300)):
        x, y = cifar[f"x_{part}"], cifar[f"y_{part}"]
        rows = np.random.default_rng(0).permutation(np.flatnonzero(y < _CLASSES))[:count]
        found[f"old_{part}"] = natgrad.Batch(x[rows].astype(np.float32) / 255, y[rows])
        x, y = (getattr(mnist, f"{part}_{name}")[:count] for name in "xy")
        x = np.pad(x.reshape(-1, 28, 28, 1), ((0, 0), (2, 2), (2, 2), (0, 0))).repeat(3, -1)
        found[f"new_{part}"] = natgrad.Batch(x, y + _CLASSES)
    return found


def main(options: Options) -> None:
    write_backbone(options.backbone, options.work / "encoder", options.side)
    encoder, data = natgrad.pretrained.load_backbone(options.work / "encoder"), images(options)
    encode, frozen = jax.jit(encoder.apply), jax.device_put(encoder.params)

    def features(weights: Any, name: str) -> np.ndarray:
        return np.vstack(
            [encode(weights, x) for x in np.array_split(data[name].inputs, len(data[name].inputs) // 20)]
        )

    names = ("old_train", "new_train")
    head = LogisticRegression(C=0.01, max_iter=500)
    head.fit(
        np.vstack([features(frozen, name) for name in names]), np.hstack([data[x].targets for x in names])
    )
    params = {
        "encoder": frozen,
        "kernel": head.coef_.T.astype(np.float32),
        "bias": head.intercept_.astype(np.float32),
    }
    model = natgrad.Model(
        lambda p, x: encoder.apply(p["encoder"], x) @ p["kernel"] + p["bias"],
        natgrad.likelihoods.Categorical(),
    )
    logits, runs = {}, {}

    def score(name: str, tuned: Any, seconds: float, **more: float) -> None:
        for test in ("old_test", "new_test"):
            logits[name, test] = features(tuned["encoder"], test) @ tuned["kernel"] + tuned["bias"]
            right = logits[name, test].argmax(1) == data[test].targets
            loss = -model.likelihood.log_prob(logits[name, test], data[test].targets)
            more |= {f"{test}_accuracy": right.mean(), f"{test}_loss": loss.mean()}
        kl = model.likelihood.kl(logits["before", "old_test"], logits[name, "old_test"]).mean()
        runs[name] = {key: float(x) for key, x in (more | {"old_test_kl": kl, "seconds": seconds}).items()}
        sizes = {key: getattr(options, key) for key in ("side", "count", "steps")}
        write_record(
            "images", {"backbone": Path(options.backbone).name, **sizes, "runs": runs}, directory=options.out
        )
        print(name, runs[name], flush=True)

    score("before", params, 0)
    keep, train, start = natgrad.Batch(data["old_train"].inputs), data["new_train"], time.process_time()
    result = natgrad.finetune(model, params, train, keep=keep, steps=options.steps, batch_size=_ROWS)
    score("natgrad", result.params, time.process_time() - start, reported_kl=result.kl, error=result.kl_error)
    problem, kept = (
        TuningProblem.of(model, params, train, 16, None),
        KeptRows.of(Rows.of(model, [keep], "keep")),
    )
    peers: dict[str, Any] = {f"plain,rate={x:g}": {"rate": x} for x in options.plain_rates}
    peers |= {
        f"replay,rate={x:g},strength={y:g}": {"rate": x, "strength": y, "kept": kept}
        for x, y in options.replay
    }
    for name, own in peers.items():
        start, rows = time.process_time(), Rows.of(model, [train], "train")
        steps = peer(problem, rows, steps=options.steps, entries=_ROWS * width(train), seed=0, **own)
        score(
            name, problem.change.merge(collections.deque(steps, maxlen=1).pop()), time.process_time() - start
        )


if __name__ == "__main__":
    main(tyro.cli(Options))
