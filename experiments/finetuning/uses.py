"""`natgrad finetune` from end to end, as a user runs it: on tasks in sequence, and on a chat model."""

import collections
import json
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from experiments.common import RESULTS, write_record
from experiments.finetuning import methods, tasks
from natgrad import Batch
from natgrad.cli.finetune import finetune
from natgrad.finetuning.measuring import mean_kl, mean_loss
from natgrad.finetuning.problem import TuningProblem
from natgrad.finetuning.rows import Rows
from natgrad.pretrained import LanguageModel, language_model
from natgrad.pretrained.peft import kernel_paths

_LENGTH, _CHUNK = 256, 1024


@dataclass(frozen=True)
class Options:
    data: Path
    """A folder with tinyshakespeare.txt, gsm8k/, e2e/ and news/."""
    model: str = "distilbert/distilgpt2"
    """A language model on huggingface.co, or a folder."""
    steps: int = 40
    """The steps of each task."""
    batch_tokens: int = 512
    """The tokens of a step."""
    plain_rate: float = 0.002
    """The rate of plain LoRA, which learns the same tasks for comparison."""
    test_rows: int = 8
    """The rows of each task's test set, and half the number of news stories."""
    out: Path = RESULTS / "finetuning"
    """The folder for the record."""
    work: Path = Path("runs") / "finetuning"
    """The folder for the tasks' files and the adapters."""


def task_file(options: Options, task: str) -> Path:
    records = tasks.records(options.data, task)
    path = options.work / (f"{task}.txt" if records[0].is_file else f"{task}.jsonl")
    lines = (json.dumps({"prompt": x.prompt, "completion": x.text}) + "\n" for x in records)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(records[0].text if records[0].is_file else "".join(lines), "utf-8")
    return path


def tuned(options: Options, model: str, task: str) -> tuple[str, dict[str, Any]]:
    """The output folder of the command, and what it reports. Its seconds depend on what is cached."""
    out, start = options.work / f"{Path(model).name}-{task}", time.process_time()
    sizes = {"steps": options.steps, "batch_tokens": options.batch_tokens}
    finetune(model, data=task_file(options, task), out=out, **sizes)
    result = json.loads((out / "finetune.json").read_bytes())["result"]
    return str(out), {
        "seconds": time.process_time() - start,
        **{k: result[k] for k in ("loss_before", "loss", "kls", "scale")},
    }


def plainly_tuned(options: Options, lm: LanguageModel, params: Any, task: str) -> Any:
    rows = tasks.rows_of(lm, tasks.records(options.data, task), min(_LENGTH, lm.decoder.context))
    problem = TuningProblem.of(lm.model, params, rows.groups[0], 16, list(kernel_paths(params).values()))
    sizes: Any = {"steps": options.steps, "entries": options.batch_tokens, "seed": 0}
    adapters = methods.peer(problem, rows, rate=options.plain_rate, **sizes)
    return problem.change.merge(collections.deque(adapters, maxlen=1).pop())


def sequence(options: Options) -> None:
    """Three tasks in turn, each run starting from the last one's output."""
    lm, folder, runs = language_model(options.model), options.model, []
    tests, news = {task: _test_chunks(options, lm, task) for task in tasks.TASKS}, _news(options, lm)

    def scores(params: Any) -> dict[str, float]:
        losses = {task: mean_loss(lm.model, params, chunks).mean for task, chunks in tests.items()}
        return losses | {"news_kl": mean_kl(lm.model, lm.params, params, news).mean}

    record, plain = {"model": Path(options.model).name, "before": scores(lm.params), "runs": runs}, lm.params
    for task in tasks.TASKS:
        folder, report = tuned(options, folder, task)
        plain = plainly_tuned(options, lm, plain, task)
        runs.append(
            {
                "task": task,
                "report": report,
                "natgrad": scores(language_model(folder).params),
                "plain": scores(plain),
            }
        )
        write_record("sequence", record | _sizes(options), directory=options.out)


def _questions() -> dict[str, list[tuple[str, str]]]:
    """Short questions by skill, each with what a right reply holds."""
    rng = np.random.default_rng(0)
    capitals = (
        "France Paris,Japan Tokyo,Italy Rome,Spain Madrid,Egypt Cairo,Russia Moscow,Germany Berlin,"
        "China Beijing,Canada Ottawa,Peru Lima,Greece Athens,Kenya Nairobi,Norway Oslo,"
        "Poland Warsaw,Cuba Havana,Austria Vienna"
    )
    opposites = (
        "hot cold,up down,day night,fast slow,wet dry,rich poor,open close,good bad,"
        "left right,high low,early late,full empty,strong weak,black white,happy sad,inside outside"
    )
    pairs = [[pair.split() for pair in listed.split(",")] for listed in (capitals, opposites)]
    return {
        "capitals": [(f"What is the capital of {country}?", city) for country, city in pairs[0]],
        "opposites": [(f"What is the opposite of {word}?", other) for word, other in pairs[1]],
        "sums": [(f"What is {a} + {b}?", str(a + b)) for a, b in rng.integers(5, 20, (16, 2))],
    }


def chat(options: Options) -> None:
    """A chat model learns E2E. Its likeliest replies to other questions are scored before and after."""
    lm = language_model(options.model)
    folder, report = tuned(options, options.model, "e2e")
    test, news = _test_chunks(options, lm, "e2e"), _news(options, lm)
    asked = [(skill, *pair) for skill, pairs in _questions().items() for pair in pairs]
    texts = (
        lm.tokenizer.chat([{"role": "user", "content": question}], reply=True) for _, question, _ in asked
    )
    prompts, scores = [lm.tokenizer.encode(text, markers=False) for text in texts], {}
    candidates = {"before": lm.params, "natgrad": language_model(folder).params}
    for name, params in (candidates | {"plain": plainly_tuned(options, lm, lm.params, "e2e")}).items():
        replies = lm.complete(prompts, 24, params=params)
        right = [
            (skill, re.search(rf"\b{answer}\b", reply, re.IGNORECASE) is not None)
            for (skill, _, answer), reply in zip(asked, replies, strict=True)
        ]
        scores[name] = {skill: sum(ok for own, ok in right if own == skill) for skill in _questions()}
        scores[name] |= {
            "e2e": mean_loss(lm.model, params, test).mean,
            "news_kl": mean_kl(lm.model, lm.params, params, news).mean,
            "replies": replies,
        }
    record = {"model": Path(options.model).name, "report": report, "scores": scores}
    write_record("chat", record | _sizes(options), directory=options.out)


def _test_chunks(options: Options, lm: LanguageModel, task: str) -> list[Batch]:
    texts = tasks.records(options.data, task, test=True)
    rows = tasks.rows_of(lm, texts, min(_LENGTH, lm.decoder.context))
    return list(rows.split(options.test_rows)[0].chunks(_CHUNK))


def _news(options: Options, lm: LanguageModel) -> list[Batch]:
    stories = tasks.news(lm, options.data, 2 * options.test_rows, min(_LENGTH, lm.decoder.context) // 2)
    return list(Rows.of(lm.model, [stories], "news").chunks(_CHUNK))


def _sizes(options: Options) -> dict[str, Any]:
    return {name: getattr(options, name) for name in ("steps", "batch_tokens", "plain_rate", "test_rows")}


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict(
        {"sequence": sequence, "chat": chat}, config=(tyro.conf.OmitArgPrefixes,)
    )
