"""The command line. Each command parses, calls the library and prints; heavy imports wait until it runs."""

import gc
import sys
from typing import Annotated

import typer

from warpcert import __version__, progress
from warpcert.cli.certify import certify
from warpcert.cli.data import fetch, inspect
from warpcert.cli.demo import demo
from warpcert.cli.predict import predict
from warpcert.cli.report import export, report
from warpcert.cli.study import study
from warpcert.cli.train import train
from warpcert.cli.verify import verify
from warpcert.errors import WarpcertError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    epilog="Exit codes: 0 done, 1 accuracy under --min-accuracy, 2 bad input or a failed write, 130 interrupted.",
)
for command in (demo, certify, predict, verify, train, study, report, export, inspect, fetch):
    app.command()(command)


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
    try:
        app(arguments, prog_name="warpcert")
    except (WarpcertError, OSError, MemoryError) as error:
        print(progress.printable(f"error: {' '.join(str(error).split()) or 'out of memory'}"), file=sys.stderr)
        sys.exit(2)
