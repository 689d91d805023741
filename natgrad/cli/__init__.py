"""The `natgrad` command."""

import io
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from natgrad.cli.speed import rare_collections

_EXTRA = {"filelock", "flax", "huggingface_hub", "jinja2", "matplotlib", "PIL", "platformdirs", "pooch"}
_EXTRA |= {"pyarrow", "pydantic", "rich", "scikit-learn", "tabulate", "tokenizers", "tqdm", "tyro"}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. A user's mistake gives a message, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows has no room for most letters of a name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), rare_collections():
            warnings.showwarning = _show_warning
            return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in _EXTRA:
            raise
        return _fail(
            f"the command needs the extra natgrad[experiments] ({error}). "
            "In natgrad's folder, run: pip install '.[experiments]'"
        )
    except KeyboardInterrupt:
        return _fail("interrupted. The same command, without --overwrite, goes on from here.", 130)


def _dispatch(arguments: list[str]) -> int:
    import tyro  # here, so that a missing extra can be named

    from natgrad.cli.calibrate import calibrate
    from natgrad.cli.finetune import finetune
    from natgrad.cli.plot import plot
    from natgrad.cli.run import run
    from natgrad.continual.settings import describe

    try:
        if arguments[:1] == ["run"]:  # its defaults depend on --config, so it reads its own arguments
            return run(arguments[1:])
        commands: Any = {"run": run, "finetune": finetune, "plot": plot, "calibrate": calibrate}
        tyro.extras.subcommand_cli_from_dict(commands, args=arguments, prog="natgrad")
    except (ValueError, OSError) as error:
        return _fail(_bad_path(error) or describe(error))
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        flags = (
            "--length or --rank"
            if "finetune" in arguments[:1]
            else "--hidden, --batch-size or --side-by-side"
        )
        return _fail(f"out of memory. Use a smaller model or less data, or lower {flags}.")
    return 0


def _bad_path(error: Exception) -> str | None:
    """The system's own errors on a path give a number, and no way out."""
    if isinstance(error, FileNotFoundError) and error.filename:
        return f"{error.filename} does not exist. Check the path, and the folder that you run the command in."
    if isinstance(error, IsADirectoryError) and error.filename:
        return f"{error.filename} is a folder, where a file is needed. Name a file."
    return None


def _fail(message: str, status: int = 1) -> int:
    print(f"natgrad: {message}", file=sys.stderr)
    return status


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Warning: {message}", file=sys.stderr)
