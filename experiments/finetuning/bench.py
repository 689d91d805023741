"""One language model with what its runs share: it trains an adapter, and measures gain and forgetting."""

import collections
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

import natgrad
from experiments.finetuning import methods, tasks
from natgrad.finetuning.lora import Adapter
from natgrad.finetuning.measuring import mean_kl, mean_loss
from natgrad.finetuning.problem import KeptRows, TuningProblem
from natgrad.finetuning.rows import Rows
from natgrad.finetuning.sketch import FisherSketch
from natgrad.pretrained.peft import kernel_paths

Split = Literal["validation", "test"]
_CLOSE = 0.003  # of the aim, within which a gain counts as equal
_LARGEST_SCALE = 1.25  # as in `natgrad.finetune`


@dataclass(frozen=True)
class Setup:
    data: Path
    """A folder with tinyshakespeare.txt, gsm8k/, e2e/ and news/."""
    model: str = "distilbert/distilgpt2"
    """A language model on huggingface.co, or a folder."""
    length: int = 128
    """The tokens of every row. A step has two rows."""
    samples: int = 128
    """The rows that the model writes. Half are replayed and give the Fisher."""
    test_rows: int = 16
    """The rows of a task, and the news stories, for validation. As many others are for the test."""
    work: Path = Path("runs") / "finetuning"
    """The folder that keeps the samples, the Fishers and the adapters between calls."""


class Bench:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.lm = setup, natgrad.pretrained.language_model(setup.model)
        self.name, self.costs = f"frontier_{Path(setup.model).name}", {}
        key, lm = jax.random.key(0), self.lm
        self.samples = samples = self.once("samples", lambda: lm.sample(key, setup.samples, setup.length))
        self.kept = KeptRows.of(Rows.of(lm.model, [samples], "keep"))
        paths = list(kernel_paths(lm.params).values())
        self.problem = TuningProblem.of(lm.model, lm.params, samples, 16, paths)
        self._shared: dict[Any, Any] = {}

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """What `compute` gives, kept on disk with the CPU seconds that it took."""
        path = self.setup.work / f"{self.name}_{name}.pickle"
        if not path.exists():
            start = time.process_time()
            value = jax.device_get(compute())
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pickle.dumps((value, time.process_time() - start)))
        value, self.costs[name] = pickle.loads(path.read_bytes())
        return value

    def shared(self, key: Any, compute: Callable[[], Any]) -> Any:
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    def rows(self, task: str, split: Split | None = None) -> Rows:
        """Those for training, without a `split`."""

        def read() -> Rows:
            records = tasks.records(self.setup.data, task, test=bool(split))
            rows = tasks.rows_of(self.lm, records, self.setup.length)
            if not split:
                return rows
            validation, others = rows.split(self.setup.test_rows)
            return validation if split == "validation" else others.split(self.setup.test_rows)[0]

        return self.shared((task, split), read)

    def fisher(self) -> FisherSketch:
        def read() -> FisherSketch:
            factors = self.once("natgrad", lambda: self.problem.fisher(self.kept.replayed).factors)
            return FisherSketch(jax.device_put(factors))

        return self.shared("natgrad", read)

    def trainer(
        self, task: str, method: str, *, steps: int, seed: int, **own: float
    ) -> Callable[[], list[Adapter]]:
        """What trains the run, once its Fisher is ready. Plain LoRA gives its adapter at half way too."""
        problem, train = self.problem, self.rows(task)
        common: Any = {"steps": steps, "entries": 2 * self.setup.length, "seed": seed, **own}
        if method == "natgrad":
            fisher = self.fisher()
            return lambda: [jax.block_until_ready(methods.ours(problem, train, self.kept, fisher, **common))]
        if method in ("diagonal", "kfac"):
            common["penalty"] = self.penalty(method)
        if method == "replay":
            common["kept"] = self.kept
        wanted = {steps // 2, steps} if method == "plain" else {steps}
        return lambda: [x for i, x in enumerate(methods.peer(problem, train, **common), 1) if i in wanted]

    def penalty(self, structure: str) -> Callable[[Adapter], jax.Array]:
        def make() -> Callable[[Adapter], jax.Array]:
            fisher = self.once(structure, lambda: methods.ewc_fisher(self.problem, rows, structure))
            return methods.ewc_penalty(self.problem, rows, jax.device_put(fisher))

        rows = self.kept.replayed
        return self.shared(structure, make)

    def underrating(self, adapter: Adapter) -> dict[str, float]:
        """An adapter's KL on the Fisher's own rows, and what K-FAC makes of it."""
        chunks = self.problem.chunks(self.kept.replayed.split(self.setup.test_rows)[0])
        kl = mean_kl(self.lm.model, self.lm.params, self.merged(adapter, 1.0), chunks)
        return {"true": kl.mean, "error": kl.error, "kfac": float(self.penalty("kfac")(adapter))}

    def gain(self, task: str, split: Split, adapter: Adapter, scale: float = 1.0) -> float:
        model, chunks = self.lm.model, self.problem.chunks(self.rows(task, split))
        before = self.shared((task, split, "loss"), lambda: mean_loss(model, self.lm.params, chunks).mean)
        return before - mean_loss(model, self.merged(adapter, scale), chunks).mean

    def forgetting(self, split: Split, adapter: Adapter, scale: float = 1.0) -> dict[str, float]:
        """The KL on news, and the rise in loss on it."""

        def read() -> tuple[natgrad.Batch, jax.Array]:
            count = self.setup.test_rows
            news = tasks.news(self.lm, self.setup.data, 2 * count, self.setup.length)
            news = jax.tree.map(lambda x: x[:count] if split == "validation" else x[count:], news)
            return news, jax.jit(self.lm.model.outputs)(self.lm.params, news)

        kl, rise = _forgetting(self.lm.model, self.merged(adapter, scale), *self.shared(split, read))
        return {"kl": float(kl), "rise": float(rise)}

    def merged(self, adapter: Adapter, scale: float) -> Any:
        return self.problem.change.merge({path: x | {"b": scale * x["b"]} for path, x in adapter.items()})

    def at_aim(
        self, task: str, split: Split, adapter: Adapter, gain: float, aim: float
    ) -> dict[str, float] | None:
        """The point at the least scale that reaches `aim`, by parabolas through 0 and the last two gains."""
        seen, scale = collections.deque([(1.0, gain)], maxlen=2), 0.75
        if gain < 0.85 * aim:
            return None
        for _ in range(4):
            seen.append((scale, self.gain(task, split, adapter, scale)))
            if abs(seen[-1][1] / aim - 1) < _CLOSE:
                break
            scales, gains = np.array(seen).T
            roots = np.roots([*np.polyfit(scales, gains / scales, 1), -aim])
            scale = float(min(roots.real[(roots.imag == 0) & (roots.real > 0)], default=np.inf))
            if scale > _LARGEST_SCALE:
                break
        scale, gain = seen[-1]
        if gain < (1 - 3 * _CLOSE) * aim:
            return None
        return {"scale": scale, "gain": gain} | self.forgetting(split, adapter, scale)


@jax.jit
def _forgetting(model: natgrad.Model, params: Any, batch: natgrad.Batch, old: jax.Array) -> Any:
    new, likelihood = model.outputs(params, batch), model.likelihood
    rise = likelihood.log_prob(old, batch.targets) - likelihood.log_prob(new, batch.targets)
    return likelihood.kl(old, new).mean(), rise.mean()
