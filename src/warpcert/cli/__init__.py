"""The command line. Each command parses, calls the library and prints; heavy imports wait until it runs."""

import os
import sys

import typer

from warpcert import progress
from warpcert.cli.train import train
from warpcert.errors import WarpcertError

app = typer.Typer(
    help="Prove that a point-cloud classifier keeps its answer when an object is deformed.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (train,):
    app.command()(command)


@app.callback()
def _root() -> None: ...


def main() -> None:
    progress.enable()
    app(prog_name="warpcert")
