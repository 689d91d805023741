"""Fine-tune a GPT-2 on a new text under a penalty, and measure what it gains and what it forgets."""

import time
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import natgrad
from experiments.continual import gpt2
from experiments.continual.language_model_search import Result, Run
from natgrad.likelihoods import Categorical
from natgrad.operators import Diagonal, Operator

Terms = list[tuple[float, natgrad.Batch]]  # the batches in one step's loss, each with its weight

HELD_OUT = ("validation", "test")
WARM_UP = 0.1  # of the steps. Without it Adam moves every weight by the full rate before a penalty can act.
READING_ROWS = 16  # in a batch that is only read: enough to keep the products efficient


@dataclass(frozen=True)
class Settings:
    blocks: int | None = 1
    """How many of the top blocks are trained. None trains the whole model, which wants a GPU."""
    mlps: bool = False
    """Train those blocks' MLPs as well as their attention. K-FAC's penalty then takes four times the work."""
    steps: int = 100
    rows: int = 2
    """Rows in a training batch."""
    length: int = 32
    """Tokens in a row."""
    fisher_rows: int = 256
    """Rows of the old text that the Fisher, or replay, may read."""
    validation_rows: int = 32
    """Rows of each text on which rates are chosen."""
    test_rows: int = 64
    """Rows of each text on which the result is reported."""
    seed: int = 0

    def __post_init__(self) -> None:
        least = {"steps": 1, "rows": 1, "length": 1, "fisher_rows": 1, "validation_rows": 2, "test_rows": 2}
        for name, bound in least.items():
            if getattr(self, name) < bound:
                raise ValueError(f"--{name.replace('_', '-')} must be at least {bound}.")


def split(name: str, ids: np.ndarray, train_rows: int, settings: Settings) -> dict[str, np.ndarray]:
    """Ids [rows, length + 1], drawn from a text's first eight tenths, its ninth and its last."""
    width, rng = settings.length + 1, np.random.default_rng(settings.seed)
    rows = ids[: len(ids) // width * width].reshape(-1, width)
    counts = {"train": train_rows, "validation": settings.validation_rows, "test": settings.test_rows}
    pools, parts = np.split(rows, [len(rows) * 8 // 10, len(rows) * 9 // 10]), {}
    for (part, count), pool in zip(counts.items(), pools, strict=True):
        if len(pool) < count:
            raise ValueError(
                f"The {name} text has {len(ids):,} tokens, which give {len(pool)} {part} rows of the {count} "
                "asked for. Ask for fewer, or give a longer text."
            )
        parts[part] = rng.permutation(pool)[:count]
    return parts


class FineTuner:
    """Runs that start from the pretrained weights and see the same batches. The frozen layers run once."""

    def __init__(self, folder: Path, texts: dict[str, str], settings: Settings) -> None:
        self.net, weights = gpt2.load(folder)
        if settings.length > len(weights["wpe"]):
            raise ValueError(f"--length must be at most the model's {len(weights['wpe'])} positions.")
        self.settings, self.model = settings, natgrad.Model(self.net.top, Categorical())
        self.params, self.frozen = self.net.split(weights, settings.blocks, settings.mlps)
        self.rounded = gpt2.with_rounded_output(self.frozen)
        train_rows = {"old": settings.fisher_rows, "new": settings.steps * settings.rows}
        self.ids = {
            name: split(name, gpt2.tokenize(folder, texts[name]), rows, settings)
            for name, rows in train_rows.items()
        }
        self.features: dict[tuple[str, str], np.ndarray] = {}
        self.fishers: dict[str, Operator] = {}
        self.fisher_costs: dict[str, dict[str, float]] = {}

    def batches(self, text: str, part: str, rows: int = READING_ROWS) -> list[natgrad.Batch]:
        """Batches whose inputs have been through the frozen layers."""
        ids = self.ids[text][part]
        if (text, part) not in self.features:
            pieces = [self.net.bottom(self.frozen, x) for x in _cut(ids[:, :-1], READING_ROWS)]
            self.features[text, part] = np.concatenate(pieces)
        return [
            natgrad.Batch(x, y, np.ones(y.shape, np.float32), self.frozen)  # the loss is a mean over tokens
            for x, y in zip(_cut(self.features[text, part], rows), _cut(ids[:, 1:], rows), strict=True)
        ]

    def losses(self, params: Any, part: str) -> dict[str, np.ndarray]:
        """The loss of each held-out row of the old text and of the new, in nats a token."""
        return {
            text: np.concatenate([_row_losses(self.model, params, b) for b in self.batches(text, part)])
            for text in self.ids
        }

    @cached_property
    def pretrained(self) -> dict[str, dict[str, np.ndarray]]:
        return {part: self.losses(self.params, part) for part in HELD_OUT}

    def fisher(self, structure: str) -> Operator:
        if structure not in self.fishers:
            old, key = self.batches("old", "train"), jax.random.key(self.settings.seed)
            start = time.process_time()
            F = natgrad.fisher(
                self.model, self.params, old, structure=structure, estimator="sampled", key=key
            )
            self.fishers[structure] = jax.block_until_ready(F)
            self.fisher_costs[structure] = {
                "cpu_seconds": round(time.process_time() - start, 1),
                "bytes": sum(leaf.nbytes for leaf in jax.tree.leaves(F)),
            }
        return self.fishers[structure]

    def penalty(self, run: Run) -> natgrad.EWC | None:
        if run.method in ("plain", "replay"):
            return None
        if run.method == "l2":
            identity = Diagonal.of(jax.tree.map(jnp.ones_like, self.params))
            return natgrad.EWC(identity, self.params, run.strength)
        return natgrad.EWC(self.fisher(run.method), self.params, run.strength)

    def terms(self, run: Run) -> list[Terms]:
        """Each step's terms. Replay adds a batch of the old text to the new one."""
        texts = {"new": 1.0} | ({"old": run.strength} if run.method == "replay" else {})
        batches = {text: self.batches(text, "train", self.settings.rows) for text in texts}
        return [
            [(texts[text], b[step % len(b)]._replace(context=self.rounded)) for text, b in batches.items()]
            for step in range(self.settings.steps)
        ]

    def measure(self, run: Run) -> Result:
        """Train. `gain` is the fall of the new text's loss, and `forgetting` the rise of the old text's."""
        penalty, terms = self.penalty(run), self.terms(run)
        start = time.process_time()
        params = _train(self.model, self.params, run.rate, terms, penalty)
        result = run._asdict() | {"cpu_seconds": round(time.process_time() - start, 1)}
        for part in HELD_OUT:
            before, after = self.pretrained[part], self.losses(params, part)
            gain, forgetting = before["new"] - after["new"], after["old"] - before["old"]
            if not np.isfinite([gain, forgetting]).all():
                raise FloatingPointError(f"{run} diverged. Start from a lower --rate.")
            figures = {
                "gain": gain.mean(),
                "forgetting": forgetting.mean(),
                "standard_error": forgetting.std(ddof=1) / np.sqrt(len(forgetting)),
            }
            result[part] = {name: round(float(value), 4) for name, value in figures.items()}
        return result


def _cut(x: np.ndarray, rows: int) -> list[np.ndarray]:
    return [x[i : i + rows] for i in range(0, len(x), rows)]


def _train(
    model: natgrad.Model, params: Any, peak: float, terms: list[Terms], penalty: natgrad.EWC | None
) -> Any:
    """Adam, with a rate that rises to `peak` and then falls, both linearly."""
    steps, params = len(terms), jax.tree.map(jnp.copy, params)
    rise, state = max(1, round(WARM_UP * steps)), optax.scale_by_adam().init(params)
    for i in range(steps):
        rate = peak * min((i + 1) / rise, (steps - i) / (steps - rise + 1))
        params, state = jax.block_until_ready(_step(model, params, state, rate, terms[i], penalty))
    return params


@jax.jit
def _row_losses(model: natgrad.Model, params: Any, batch: natgrad.Batch) -> jax.Array:
    return -model.likelihood.log_prob(model.outputs(params, batch), batch.targets).mean(1)


@partial(jax.jit, donate_argnames=("params", "state"))
def _step(
    model: natgrad.Model,
    params: Any,
    state: Any,
    rate: float,
    terms: Terms,
    penalty: natgrad.EWC | None,
) -> tuple[Any, Any]:
    """The rate and the penalty are arguments, so one compilation serves a method's whole grid."""

    def objective(params: Any) -> jax.Array:
        loss = sum(weight * model.loss(params, batch) for weight, batch in terms)
        return loss if penalty is None else loss + penalty(params)

    direction, state = optax.scale_by_adam().update(jax.grad(objective)(params), state)
    return jax.tree.map(lambda p, d: p - rate * d, params, direction), state
