"""Gain on a new task against forgetting, for natgrad and its peers. It saves each run, and resumes.

Plain LoRA's best gain on a task sets the aim, 95% of it. Every adapter is measured as it is trained, and
again at the scale where it just reaches the aim.
"""

import collections
import functools
import pickle
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tyro

import natgrad
from experiments.common import RESULTS, read_record, write_record
from experiments.finetuning import methods, tasks
from natgrad.finetuning.lora import Adapter
from natgrad.finetuning.measuring import mean_kl, mean_loss
from natgrad.finetuning.problem import KeptRows, TuningProblem
from natgrad.finetuning.rows import Rows
from natgrad.pretrained.peft import kernel_paths

AIM = 0.95
_CLOSE = 0.003  # of the aim, within which a gain counts as equal
_LARGEST_SCALE = 1.25  # as in `natgrad.finetune`


@dataclass(frozen=True)
class Options:
    data: Path
    """A folder with tinyshakespeare.txt, gsm8k/, e2e/ and news/."""
    model: str = "distilbert/distilgpt2"
    """A language model on huggingface.co, or a folder."""
    runs: tuple[str, ...] = ()
    """Runs such as gsm8k,replay,rate=0.003,strength=2. Default: those of the published record."""
    length: int = 128
    """The tokens of every row. A step has two rows."""
    samples: int = 128
    """The rows that the model writes. Half are replayed and give the Fisher."""
    test_rows: int = 16
    """The rows of a task's test set, and the number of news stories."""
    out: Path = RESULTS / "finetuning"
    """The folder for the record."""
    work: Path = Path("runs") / "finetuning"
    """The folder that keeps the samples and the Fishers between calls."""


class Bench:
    """One model, with what its runs share."""

    def __init__(self, options: Options) -> None:
        self.options, self.lm = options, natgrad.pretrained.language_model(options.model)
        self.name, self.costs = f"frontier_{Path(options.model).name}", {}
        key, lm = jax.random.key(0), self.lm
        samples = self.once("samples", lambda: lm.sample(key, options.samples, options.length))
        self.kept = KeptRows.of(Rows.of(lm.model, [samples], "keep"))
        self.problem = TuningProblem.of(
            lm.model, lm.params, samples, 16, list(kernel_paths(lm.params).values())
        )
        self.news = tasks.news(lm, options.data, options.test_rows, options.length)
        self.old = jax.jit(lm.model.outputs)(lm.params, self.news)
        self._shared: dict[Any, Any] = {}

    def once(self, name: str, compute: Callable[[], Any]) -> Any:
        """What `compute` gives, kept on disk with the CPU seconds that it took."""
        path = self.options.work / f"{self.name}_{name}.pickle"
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

    def rows(self, task: str, *, test: bool = False) -> Rows:
        def read() -> Rows:
            rows = tasks.rows_of(
                self.lm, tasks.records(self.options.data, task, test=test), self.options.length
            )
            return rows.split(self.options.test_rows)[0] if test else rows

        return self.shared((task, test), read)

    def trainer(
        self, task: str, method: str, *, steps: int, seed: int, **own: float
    ) -> Callable[[], list[Adapter]]:
        """What trains the run, once its Fisher is ready. Plain LoRA gives its adapter at half way too."""
        problem, train, replayed = self.problem, self.rows(task), self.kept.replayed
        common: Any = {"steps": steps, "entries": 2 * self.options.length, "seed": seed, **own}
        if method == "natgrad":
            factors = self.shared(
                method, lambda: jax.device_put(self.once(method, lambda: problem.fisher(replayed).factors))
            )
            fisher = natgrad.finetuning.FisherSketch(factors)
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

    def underrating(self, name: str) -> dict[str, float]:
        """The KL of a run's adapter on the Fisher's own rows, and what K-FAC makes of it."""
        adapter, rows = self.once(name, functools.partial(_missing, name)), self.kept.replayed
        chunks = self.problem.chunks(rows.split(self.options.test_rows)[0])
        kl = mean_kl(self.lm.model, self.lm.params, self.merged(adapter, 1.0), chunks)
        return {"true": kl.mean, "error": kl.error, "kfac": float(self.penalty("kfac")(adapter))}

    def gain(self, task: str, params: Any) -> float:
        chunks = self.problem.chunks(self.rows(task, test=True))
        before = self.shared(task, lambda: mean_loss(self.lm.model, self.lm.params, chunks).mean)
        return before - mean_loss(self.lm.model, params, chunks).mean

    def point(self, task: str, adapter: Adapter, scale: float, gain: float | None = None) -> dict[str, float]:
        params = self.merged(adapter, scale)
        kl, rise = map(float, _forgetting(self.lm.model, params, self.news, self.old))
        return {
            "scale": scale,
            "gain": self.gain(task, params) if gain is None else gain,
            "kl": kl,
            "rise": rise,
        }

    def merged(self, adapter: Adapter, scale: float) -> Any:
        return self.problem.change.merge({path: x | {"b": scale * x["b"]} for path, x in adapter.items()})

    def at_aim(self, task: str, adapter: Adapter, gain: float, aim: float) -> dict[str, float] | None:
        """The point at the least scale that reaches `aim`, by parabolas through 0 and the last two gains."""
        seen = collections.deque([(1.0, gain)], maxlen=2)
        if gain < 0.85 * aim:
            return None
        scale = 0.75
        for _ in range(4):
            seen.append((scale, self.gain(task, self.merged(adapter, scale))))
            if abs(seen[-1][1] / aim - 1) < _CLOSE:
                return self.point(task, adapter, *seen[-1])
            scales, gains = np.array(seen).T
            roots = np.roots([*np.polyfit(scales, gains / scales, 1), -aim])
            scale = float(min(roots.real[(roots.imag == 0) & (roots.real > 0)], default=np.inf))
            if scale > _LARGEST_SCALE:
                return None
        return self.point(task, adapter, *seen[-1]) if seen[-1][1] > (1 - 3 * _CLOSE) * aim else None


@jax.jit
def _forgetting(model: natgrad.Model, params: Any, batch: natgrad.Batch, old: jax.Array) -> Any:
    """The KL from the `old` outputs, and the rise in loss."""
    new, likelihood = model.outputs(params, batch), model.likelihood
    rise = likelihood.log_prob(old, batch.targets) - likelihood.log_prob(new, batch.targets)
    return likelihood.kl(old, new).mean(), rise.mean()


def parsed(run: str) -> tuple[str, str, dict[str, Any]]:
    task, method, *pairs = run.split(",")
    settings = {name: float(value) for name, value in (pair.split("=") for pair in pairs)}
    return (
        task,
        method,
        settings | {"steps": int(settings.get("steps", 80)), "seed": int(settings.get("seed", 0))},
    )


def aim_of(runs: dict[str, Any], task: str, steps: int) -> float:
    """95% of the best gain of plain LoRA with seed 0, in the longest runs that had at most `steps`."""
    plain = {name: parsed(name)[2] for name in runs if name.startswith(f"{task},plain,")}
    budget = max(x["steps"] for x in plain.values() if x["steps"] <= steps)
    own = [name for name, x in plain.items() if (x["steps"], x["seed"]) == (budget, 0)]
    return AIM * max(point["gain"] for name in own for point in runs[name]["points"])


def measured(bench: Bench, runs: dict[str, Any], wanted: tuple[str, ...]) -> Iterator[None]:
    """Add each run that `runs` lacks, and measure each adapter at its task's present aim."""
    plain = [name for name in wanted if parsed(name)[1] == "plain"]
    for name in plain:  # first, since they set the aims
        yield _train(bench, runs, name)
    for name in wanted:
        yield _train(bench, runs, name)
        task, method, settings = parsed(name)
        run, aim = runs[name], aim_of(runs, task, settings["steps"])
        if run.get("aim") != aim:
            adapter = bench.once(name, functools.partial(_missing, name))
            run |= {"aim": aim, "at_aim": bench.at_aim(task, adapter, run["points"][-1]["gain"], aim)}
            print(name, f"{run['seconds']:.0f} s", run["points"][-1], run["at_aim"], flush=True)
            yield
        plain = next(other for other in runs if other.startswith(f"{task},plain,"))
        for each in (name, plain) if method == "kfac" else ():
            runs[each]["own_text"] = runs[each].get("own_text") or bench.underrating(each)
            yield


def _train(bench: Bench, runs: dict[str, Any], name: str) -> None:
    if name in runs:
        return
    task, method, settings = parsed(name)
    bench.shared(("compiled", method), bench.trainer(task, method, **settings | {"steps": 2}))
    train, start = bench.trainer(task, method, **settings), time.process_time()
    adapters, seconds = train(), time.process_time() - start
    bench.once(name, lambda: adapters[-1])
    runs[name] = {"seconds": seconds, "points": [bench.point(task, x, 1.0) for x in adapters]}


def _missing(name: str) -> None:
    raise FileNotFoundError(f"The adapter of {name} is not in --work. Choose a new --out.")


def extend(bench: Bench, wanted: tuple[str, ...]) -> None:
    """Add runs to the record. With none `wanted`, they are those of the published record."""
    options = bench.options
    published = read_record(bench.name, directory=RESULTS / "finetuning") or {"runs": {}}
    record = read_record(bench.name, directory=options.out) or {"runs": {}, "costs": {}}
    sizes = {name: getattr(options, name) for name in ("length", "samples", "test_rows")}
    for _ in measured(bench, record["runs"], wanted or tuple(published["runs"])):
        costs = record["costs"] | {name: x for name, x in bench.costs.items() if "," not in name}
        content = {"model": Path(options.model).name, **sizes, "costs": costs, "runs": record["runs"]}
        write_record(bench.name, content, directory=options.out)


if __name__ == "__main__":
    chosen = tyro.cli(Options)
    extend(Bench(chosen), chosen.runs)
