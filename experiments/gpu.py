"""Run the tests and the benchmarks on a GPU, in parts that save as they go.

A call stops after eight minutes at most, and a part that is cut short keeps its finished runs. Repeat the
command until it says that all parts are done.
"""

import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from experiments.common import RESULTS

ROOT = RESULTS.parent
Commands = dict[str, list[object]]  # for each part, a module and its arguments
NETWORKS = ("autoencoder", "cnn", "transformer", "wide_transformer", "resnet", "vit")


@dataclass(frozen=True)
class Options:
    text: Path | None = None
    """Tiny Shakespeare, from karpathy/char-rnn. The transformers need it."""
    long_text: Path | None = None
    """A text of 20 MB or more, for the speed-up against batch size. Without it, that repeats `text`."""
    mnist: Path | None = None
    """A folder of MNIST's IDX files; without it they are downloaded."""
    fashion_mnist: Path | None = None
    """The same for Fashion-MNIST."""
    cifar100: Path | None = None
    """CIFAR-100's archive, or its images as train/CLASS/ and test/CLASS/; without it, it is downloaded."""
    language_model: str = "distilbert/distilgpt2"
    """A language model on huggingface.co, or a folder that holds one."""
    parts: tuple[str, ...] = ()
    """Only the parts whose names start with one of these, such as tests, fisher or optimizers-cnn."""
    size: Literal["full", "tiny"] = "full"
    """The tiny size checks that the parts run, on any device. Its figures mean nothing."""
    out: Path | None = None
    """The folder for the records: results/gpu, or at the tiny size one under `runs`."""
    runs: Path = Path("runs") / "gpu"
    """The working folder, with each part's log. Keep it and `out` between calls."""
    minutes: float = 8
    """The length of this call."""


def flags(**values: object) -> list[object]:
    """Each value after its flag. None leaves the flag out, and `__` stands for a dot."""
    arguments: list[object] = []
    for name, value in values.items():
        if value is not None:
            arguments.append("--" + name.replace("__", ".").replace("_", "-"))
            arguments += value if isinstance(value, tuple) else [value]
    return arguments


def full_parts(options: Options, out: Path) -> Commands:
    data = flags(data__text=options.text, data__mnist=options.mnist)
    data += flags(data__fashion_mnist=options.fashion_mnist)
    folders = sorted({path.parent for path in ROOT.glob("tests/*/test_*.py")})
    commands: Commands = {"tests-core": ["pytest", "-q", "-n", 8, *sorted(ROOT.glob("tests/test_*.py"))]}
    for folder in folders:
        commands[f"tests-{folder.name}"] = ["pytest", "-q", "-n", 8, folder]
    for network in ("mlp", "cnn", "transformer"):
        own = flags(networks=network, scale=32, out=out / "fisher" / network)
        commands[f"fisher-{network}"] = ["experiments.fisher.speed", *own]
    for network in NETWORKS:
        own = flags(size="gpu", problems=network, out=out / "optimizers")
        commands[f"optimizers-{network}"] = ["experiments.optimizers", "run", *own, *data]
    for tokens in (512, 2048, 8192, 32768):
        own = flags(text=options.long_text or options.text, tokens=tokens, out=out / "optimizers")
        own += flags(size__width=256, size__depth=4, size__length=128, size__budget=2**24)
        commands[f"speed_up-{tokens}"] = ["experiments.optimizers.speed_up", *own]
    commands["finetuning"] = _finetuning(options, out, tokens=8192, length=256, steps=5)
    for method in ("natgrad", "loop", "soap"):
        commands[f"pde-{method}"] = _pde(out, methods=method, size="full", seconds=60)
    places = flags(runs=options.runs, results=out)
    permuted = ["permuted_mnist_gpu", *flags(data_dir=options.mnist)]
    resnet = ["cifar100_resnet_gpu", *flags(data_dir=options.cifar100)]
    return commands | {
        "permuted": ["experiments.continual.permuted_tasks", *permuted, *places],
        "resnet": ["experiments.continual.from_scratch", *resnet, *places],
    }


def tiny_parts(options: Options, out: Path) -> Commands:
    benchmark = flags(
        size="tiny", problems="bigrams", seeds=1, data__text=options.text, out=out / "optimizers"
    )
    return {
        "tests": ["pytest", "-q", ROOT / "tests" / "test_branching.py"],
        "fisher": ["experiments.fisher.speed", *flags(networks="mlp", scale=1 / 128, out=out / "fisher")],
        "optimizers": ["experiments.optimizers", "run", *benchmark],
        "finetuning": _finetuning(options, out, tokens=32, length=16, steps=2),
        "pde": _pde(out, methods="natgrad", size="tiny", seconds=1, seeds=1),
    }


def _finetuning(options: Options, out: Path, **sizes: int) -> list[object]:
    own = flags(model=options.language_model, methods=("plain", "natgrad"), out=out / "finetuning", **sizes)
    return ["experiments.finetuning.speed", *own]


def _pde(out: Path, **sizes: object) -> list[object]:
    return ["experiments.pde", "race", *flags(problems="burgers", out=out / "pde", **sizes)]


def chosen_parts(options: Options) -> Commands:
    if options.size == "tiny":
        commands = tiny_parts(options, options.out or options.runs / "tiny" / "records")
    else:
        commands = full_parts(options, options.out or RESULTS / "gpu")
    if unknown := [start for start in options.parts if not any(name.startswith(start) for name in commands)]:
        sys.exit(f"No part's name starts with {unknown[0]!r}. The parts are: {', '.join(commands)}.")
    return {name: command for name, command in commands.items() if name.startswith(options.parts or "")}


def require_gpu() -> None:
    """Ask in another process, since this one would keep most of the GPU's memory from the parts."""
    probe = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    backend = subprocess.run(probe, stdout=subprocess.PIPE, text=True).stdout.strip()
    if backend != "gpu":
        sys.exit(
            f"JAX finds no GPU: its backend is {backend or 'broken'}. Install its CUDA build, or pass "
            "--size tiny to check the parts on this device."
        )


def advance(commands: Commands, folder: Path, seconds: float) -> dict[str, str]:
    """Run the parts that `folder` has no mark for, until time is up, and say how each stands.

    Those that an earlier call cut short or saw fail go last, so that none of them holds up the others.
    """
    folder.mkdir(parents=True, exist_ok=True)
    deadline, states = time.monotonic() + seconds, dict.fromkeys(commands, "unfinished")

    def last_tried(name: str) -> float:
        log = folder / f"{name}.log"
        return log.stat().st_mtime if log.exists() else 0

    for name in sorted(commands, key=last_tried):
        mark, log, left = folder / f"{name}.done", folder / f"{name}.log", deadline - time.monotonic()
        if not mark.exists() and left > 0:
            status = _run(commands[name], log, left)
            if status == 0:
                mark.touch()
            elif status is not None:
                states[name] = f"failed: see {log}"
        if mark.exists():
            states[name] = "done"
    return states


def _run(command: list[object], log: Path, seconds: float) -> int | None:
    """The exit status, or None if time ran out. Then the part's own children end with it."""
    log.touch()
    arguments = [sys.executable, "-m", *map(str, command)]
    with (
        log.open("ab") as file,
        subprocess.Popen(arguments, stdout=file, stderr=subprocess.STDOUT, start_new_session=True) as process,
    ):
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main(options: Options) -> None:
    commands = chosen_parts(options)
    if options.size == "full":
        require_gpu()
    states = advance(commands, options.runs / options.size, 60 * options.minutes)
    for name, state in states.items():
        print(f"{name}: {state}")
    if set(states.values()) != {"done"}:
        sys.exit("Run the same command again.")
    print("All parts are done.")


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
