"""Run the tests and record every result that wants a GPU, in calls of under ten minutes each.

Repeat the command until it says that all parts are done. A part that is cut short keeps its finished runs.
"""

import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import tyro

from experiments.common import RESULTS


@dataclass(frozen=True)
class Options:
    text: Path
    """Tiny Shakespeare, from karpathy/char-rnn."""
    mnist: Path | None = None
    """A folder of MNIST's IDX files; without it they are downloaded."""
    fashion_mnist: Path | None = None
    """The same for Fashion-MNIST."""
    cifar100: Path | None = None
    """CIFAR-100's archive, or its images as train/CLASS/ and test/CLASS/; without it, it is downloaded."""
    language_model: str = "distilbert/distilgpt2"
    """A GPT-2 on huggingface.co, or a folder that holds one."""
    out: Path = RESULTS / "gpu"
    """The folder for the records."""
    runs: Path = Path("runs") / "gpu"
    """The working folder, with each part's log. Keep it and `out` between calls."""
    minutes: float = 9.5
    """The length of this call."""


def parts(options: Options) -> dict[str, list[object]]:
    """Each part's module and arguments."""

    def flag(name: str, value: object) -> list[object]:
        return [] if value is None else [name, value]

    out, folders = ["--out", options.out], ["--runs", options.runs, "--results", options.out]
    data = ["--data.text", options.text, *flag("--data.mnist", options.mnist)]
    data += flag("--data.fashion-mnist", options.fashion_mnist)
    permuted = ["permuted_mnist_gpu", *flag("--data-dir", options.mnist)]
    resnet = ["cifar100_resnet_gpu", *flag("--data-dir", options.cifar100)]
    whole = ["--new-text", options.text, "--model", options.language_model, "--blocks", "None"]
    whole += ["--rows", 8, "--length", 64, "--rate", 1e-4]
    return {
        "tests": ["pytest", "-q", "-n", 8],
        "fisher": ["experiments.fisher.speed", "--scale", 32, *out],
        "optimizers": ["experiments.optimizers", "run", "--size", "gpu", *data, *out],
        "permuted": ["experiments.continual.permuted_tasks", *permuted, *folders],
        "resnet": ["experiments.continual.from_scratch", *resnet, *folders],
        "language_model": ["experiments.continual.language_model", *whole, *out],
    }


def advance(commands: dict[str, list[object]], folder: Path, seconds: float) -> dict[str, str]:
    """Run the parts that `folder` has no mark for, until time is up, and say how each stands."""
    folder.mkdir(parents=True, exist_ok=True)
    deadline, states = time.monotonic() + seconds, {}
    for name, command in commands.items():
        mark, log, left = folder / f"{name}.done", folder / f"{name}.log", deadline - time.monotonic()
        states[name] = "done" if mark.exists() else "unfinished"
        if mark.exists() or left <= 0:
            continue
        with log.open("ab") as file:
            try:
                arguments = [sys.executable, "-m", *map(str, command)]
                subprocess.run(arguments, stdout=file, stderr=subprocess.STDOUT, timeout=left, check=True)
            except subprocess.TimeoutExpired:
                continue
            except subprocess.CalledProcessError:
                states[name] = f"failed: see {log}"
                continue
        mark.touch()
        states[name] = "done"
    return states


def main(options: Options) -> None:
    states = advance(parts(options), options.runs, 60 * options.minutes)
    for name, state in states.items():
        print(f"{name}: {state}")
    if set(states.values()) != {"done"}:
        sys.exit("Run the same command again.")
    print("All parts are done.")


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
