"""An image model learns handwritten digits, and is to keep reading photographs of clothes.

The model is a pretrained encoder under one head for twenty classes, those of Fashion-MNIST and of MNIST. The
head is fitted on frozen features. Fine-tuning then sees labelled digits, and clothes without labels.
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
from experiments.common import RESULTS, walked, write_record
from experiments.continual.shrinking import write_backbone
from experiments.finetuning.methods import peer
from natgrad.data import load_dataset
from natgrad.finetuning.problem import KeptRows, TuningProblem
from natgrad.finetuning.rows import Rows, width
from natgrad.finetuning.tuning import MAX_KL

_CLASSES, _ROWS, _CHUNK = 10, 16, 20


@dataclass(frozen=True)
class Options:
    mnist: Path | None = None
    """A folder of MNIST's IDX files; without it they are downloaded."""
    fashion_mnist: Path | None = None
    """The same for Fashion-MNIST."""
    backbone: str = "facebook/dinov2-small"
    """An image encoder on huggingface.co, or a folder."""
    side: int = 70
    """The pixels a side that the encoder reads."""
    counts: tuple[int, int, int] = (600, 200, 1000)
    """The images of each kind for training, for validation and for the test."""
    steps: int = 50
    """The steps, of 16 images each."""
    out: Path = RESULTS / "finetuning"
    """The folder for the record."""
    work: Path = Path("runs") / "finetuning"
    """The folder for a copy of the encoder that reads small images."""


def images(options: Options) -> dict[tuple[str, str], natgrad.Batch]:
    """The "old" and "new" images of each split."""
    sources = {"old": ("fashion-mnist", options.fashion_mnist), "new": ("mnist", options.mnist)}
    (train, validation, test), found = options.counts, {}
    for i, (kind, (name, folder)) in enumerate(sources.items()):
        data = load_dataset(name, data_dir=folder)
        splits = {
            "train": (data.train_x[:train], data.train_y[:train]),
            "validation": (data.train_x[-validation:], data.train_y[-validation:]),
            "test": (data.test_x[:test], data.test_y[:test]),
        }
        for split, (x, y) in splits.items():
            found[kind, split] = natgrad.Batch(x.reshape(-1, 28, 28, 1).repeat(3, -1), y + i * _CLASSES)
    return found


class Classifier:
    """The encoder under its fitted head."""

    def __init__(self, options: Options) -> None:
        write_backbone(options.backbone, options.work / "encoder", options.side)
        encoder, self.data = natgrad.pretrained.load_backbone(options.work / "encoder"), images(options)
        self._encode, frozen = jax.jit(encoder.apply), jax.device_put(encoder.params)
        train = [self.data[kind, "train"] for kind in ("old", "new")]
        head = LogisticRegression(C=0.1, max_iter=1000).fit(
            np.vstack([self._features(frozen, x) for x in train]), np.hstack([x.targets for x in train])
        )
        self.params = {
            "encoder": frozen,
            "head": np.float32(head.coef_.T),
            "bias": np.float32(head.intercept_),
        }
        self.model = natgrad.Model(
            lambda p, x: encoder.apply(p["encoder"], x) @ p["head"] + p["bias"],
            natgrad.likelihoods.Categorical(),
        )
        self._before = {x: self._logits(self.params, self.data["old", x]) for x in ("validation", "test")}

    def scores(self, params: Any, split: str) -> dict[str, float]:
        found, likelihood = {}, self.model.likelihood
        for kind in ("new", "old"):
            logits, labels = self._logits(params, self.data[kind, split]), self.data[kind, split].targets
            found[f"{kind}_accuracy"] = float((logits.argmax(1) == labels).mean())
            found[f"{kind}_loss"] = -float(likelihood.log_prob(logits, labels).mean())
        return found | {"old_kl": float(likelihood.kl(self._before[split], logits).mean())}

    def _features(self, encoder: Any, batch: natgrad.Batch) -> np.ndarray:
        chunks = np.array_split(batch.inputs, -(-len(batch.inputs) // _CHUNK))
        return np.vstack([self._encode(encoder, x) for x in chunks])

    def _logits(self, params: Any, batch: natgrad.Batch) -> Any:
        return self._features(params["encoder"], batch) @ params["head"] + params["bias"]


def main(options: Options) -> None:
    """Plain LoRA is tuned for the loss on digits. So is self-replay, among the settings within the budget."""
    classifier = Classifier(options)
    model, params, train = classifier.model, classifier.params, classifier.data["new", "train"]
    keep = natgrad.Batch(classifier.data["old", "train"].inputs)
    record = {name: getattr(options, name) for name in ("side", "counts", "steps")}
    record |= {"backbone": Path(options.backbone).name, "trials": [], "runs": {}}

    def test(name: str, tuned: Any, **more: Any) -> None:
        record["runs"][name] = more | classifier.scores(tuned, "test")
        write_record("images", record, directory=options.out)
        print(name, record["runs"][name], flush=True)

    test("before", params)
    start = time.process_time()
    ours = natgrad.finetune(model, params, train, keep=keep, steps=options.steps, batch_size=_ROWS)
    test("natgrad", ours.params, seconds=time.process_time() - start, kl=ours.kl, kl_error=ours.kl_error)

    problem, rows = TuningProblem.of(model, params, train, 16, None), Rows.of(model, [train], "train")
    kept, adapters = KeptRows.of(Rows.of(model, [keep], "keep")), {}

    def badness(setting: dict[str, float]) -> tuple[float, float]:
        replays = "strength" in setting
        sizes: Any = {"steps": options.steps, "entries": _ROWS * width(train), "seed": 0, **setting}
        adapter = collections.deque(peer(problem, rows, kept=kept if replays else None, **sizes), 1).pop()
        adapters[str(setting)], found = (
            adapter,
            classifier.scores(problem.change.merge(adapter), "validation"),
        )
        record["trials"].append(setting | found)
        return max(found["old_kl"], MAX_KL) * replays, found["new_loss"]

    plain = walked(badness, {"rate": 1e-3}, {"rate": 3.0})
    test("plain", problem.change.merge(adapters[str(plain)]), **plain)
    replay = walked(badness, {"rate": plain["rate"] / 3, "strength": 1.0}, {"rate": 3.0, "strength": 3.0})
    test("replay", problem.change.merge(adapters[str(replay)]), **replay)


if __name__ == "__main__":
    main(tyro.cli(Options))
