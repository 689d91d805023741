"""`natgrad finetune`: from a file of text to a peft adapter, within a KL budget."""

import dataclasses
import sys
import time
from pathlib import Path

import platformdirs
from tqdm import tqdm

from natgrad.checks import require_count, require_scalar
from natgrad.cli.finetune_report import report, write_report
from natgrad.cli.speed import compilation_cache
from natgrad.continual.settings import Described
from natgrad.data.texts import read_texts
from natgrad.files import locked
from natgrad.finetuning.devices import on_devices
from natgrad.finetuning.folder import OutputFolder
from natgrad.finetuning.job import JobSettings, TextJob
from natgrad.finetuning.training import Training, TrainingState
from natgrad.finetuning.tuning import LORA_RANK, MAX_KL, STEPS
from natgrad.pretrained import language_model

_STORING = 0.02  # the share of the time that checkpoints may take


def finetune(
    model: str,
    /,
    *,
    data: Path,
    out: Path = Path("tuned"),
    max_kl: float = MAX_KL,
    steps: int = STEPS,
    keep: Described[tuple[Path, ...]] = (),
    rank: int = LORA_RANK,
    layers: Described[tuple[str, ...]] = (),
    batch_tokens: int = 2048,
    length: Described[int | None] = None,
    seed: int = 0,
) -> None:
    """Fine-tune a language model on your text, and keep what it could do before.

    Args:
        model: The model to start from, as a name on huggingface.co, a folder, or the --out of an earlier run.
        data: The text to learn, as plain text or as JSON lines with text, prompt and completion, or messages.
        out: The folder for the adapter and the report, in which the same command resumes an unfinished run.
        max_kl: The most that the old predictions may move, as a KL divergence in nats a token.
        steps: The number of training steps.
        keep: Files of further text on which --max-kl must hold, in the same forms as --data.
            Default: it holds only on the model's own samples, and on the texts of earlier runs.
        rank: The rank of the LoRA adapter.
        layers: The layers of each block to adapt, such as q_proj v_proj. Default: all dense layers.
        batch_tokens: The number of tokens in a step, whose gradient is added up in pieces that fit in memory.
        length: The number of tokens in a row, into which a text file is cut and shorter texts are packed.
            Default: 256, or the model's context if that is shorter.
        seed: The seed of the adapter's start and of the order of the rows.
    """
    require_scalar("--max-kl", max_kl, positive=True)
    counts = {"--steps": steps, "--rank": rank, "--batch-tokens": batch_tokens, "--length": length}
    for name, count in counts.items():
        require_count(name, 1 if count is None else count)
    if not 0 <= seed < 2**31:
        raise ValueError(f"--seed must be from 0 to {2**31 - 1}; got {seed}.")
    settings = JobSettings(max_kl, steps, rank, layers, batch_tokens, length, seed)
    folder, start = OutputFolder(out.expanduser()), OutputFolder(Path(model).expanduser())
    if folder.path.resolve() == start.path.resolve():
        raise ValueError(f"--out {out} is in use: it holds the model to start from. Choose another folder.")
    folder.require_usable()
    texts = [(path.name, read_texts(path)) for path in (data, *keep)]
    earlier, lm = start.handed_on(), language_model(model)

    with compilation_cache(), on_devices(lm.params) as params:
        cache = platformdirs.user_cache_path("natgrad") / "models"
        job = TextJob(
            dataclasses.replace(lm, params=params), texts[0], texts[1:], earlier, settings, cache, _say
        )
        folder.path.mkdir(parents=True, exist_ok=True)
        with locked(folder.path):
            record = folder.begin(job, model)
            if record["result"] is None:
                training = job.training()
                state = _trained(training, folder)
                _say("Measuring the adapter.")
                adapter, record["result"] = job.finished(training, state)
                write_report(record, folder.path)
                folder.finish(job, adapter, record)
            else:
                _say("This run is finished already.")
    print(report(record))
    print(f"The adapter, this report and its figure are in {folder.path}")


def _trained(training: Training, folder: OutputFolder) -> TrainingState:
    """Take the steps that are left, with a progress bar and checkpoints."""
    start = state = folder.resumed(training.start)
    if start.step:
        _say(f"Resuming after step {start.step:,}.")
    due, layout = 0.0, "{percentage:3.0f}%|{bar}| step {n} of {total}, {remaining} left{postfix}"
    with tqdm(total=training.steps, initial=start.step, bar_format=layout, mininterval=1) as bar:
        for state in training.run(start):
            if (now := time.monotonic()) >= due or state.step == training.steps:
                folder.store(state)
                due = now + (time.monotonic() - now) / _STORING
            bar.set_postfix_str(
                "loss {:.3f}, KL {:z.4f}".format(*state.history[state.step - 1]), refresh=False
            )
            bar.update()
    return state


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
