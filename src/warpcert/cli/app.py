"""The commands, and how each way of ending becomes an exit code."""

import gc
import os
import sys
from typing import Annotated

import typer

from warpcert import __version__, progress
from warpcert.cli.attack import attack
from warpcert.cli.audit import audit
from warpcert.cli.certify import certify
from warpcert.cli.data import fetch, inspect
from warpcert.cli.demo import demo
from warpcert.cli.deploy import deploy
from warpcert.cli.groups import Panels, with_groups
from warpcert.cli.output import LowAccuracy
from warpcert.cli.predict import predict
from warpcert.cli.report import export, report
from warpcert.cli.study import study
from warpcert.cli.train import train
from warpcert.cli.verify import verify
from warpcert.errors import Mismatch, WarpcertError, first_line
from warpcert.runs.origin import commanded

LOW_ACCURACY, BAD_INPUT, CRASH, MISMATCH, CLOSED_PIPE = 1, 2, 3, 4, 141

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    epilog="Exit codes: 0 done, 1 accuracy under --min-accuracy, 2 bad input or a failed write, 3 a crash, "
    "4 a result that its evidence contradicts, 130 interrupted, 141 output closed.",
)
for command in (demo, certify, predict, deploy, verify, attack, audit, train, study, report, export, inspect, fetch):
    app.command(cls=Panels)(with_groups(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _start(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Prove that a point-cloud classifier keeps its answer when an object is deformed."""
    progress.enable()


def main(arguments: list[str] | None = None) -> None:
    # Collecting garbage while PyTorch is imported would slow every short command.
    gc.set_threshold(200_000)
    for stream in (sys.stdout, sys.stderr):  # Redirected on Windows, they would have no σ.
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    sys.exit(_exit_code(arguments))


def _exit_code(arguments: list[str] | None) -> int | str | None:
    try:
        return _run(arguments)
    except LowAccuracy as failure:
        return _fail(f"Failed: {failure}", LOW_ACCURACY)
    except Mismatch as failure:
        return _fail(f"Failed: {' '.join(str(failure).split())}", MISMATCH)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes once more as it exits.
        return CLOSED_PIPE
    except (WarpcertError, OSError, MemoryError) as error:
        return _fail(f"error: {' '.join(str(error).split()) or 'out of memory'}", BAD_INPUT)
    except Exception as error:
        if os.environ.get("WARPCERT_DEBUG"):
            sys.excepthook(type(error), error, error.__traceback__)
        return _fail(f"error: {type(error).__name__}: {first_line(error)}. WARPCERT_DEBUG=1 shows where", CRASH)


def _run(arguments: list[str] | None) -> int | str | None:
    try:
        with commanded(sys.argv[1:] if arguments is None else arguments):
            return app(arguments, prog_name="warpcert")
    except SystemExit as stop:
        # Typer exits with 1 on a closed pipe or an ended input, and so may a user's module.
        if isinstance(stop.__context__, BrokenPipeError):
            raise stop.__context__ from None
        if stop.code == 1 or isinstance(stop.code, str):
            raise RuntimeError(f"stopped early ({stop.code})") from stop
        sys.stdout.flush()
        return stop.code


def _fail(message: str, code: int) -> int:
    print(progress.printable(message), file=sys.stderr)
    return code
