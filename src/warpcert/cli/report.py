from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from warpcert.cli import options as o
from warpcert.errors import WarpcertError
from warpcert.progress import say

if TYPE_CHECKING:
    from warpcert.report import Results


def _load(runs: list[Path], out: Path) -> "Results":
    from warpcert.report import load_results
    from warpcert.study.store import is_run

    if out.is_file() and (is_run(out) or any(run.exists() and out.samefile(run) for run in runs)):
        raise WarpcertError(f"{out} holds results; choose another --out")
    results = load_results(*runs)
    for line in results.missing:
        say(f"Incomplete: {line}.")
    return results


def report(
    runs: o.Runs,
    out: Annotated[Path, Option(help="The page to write.")] = Path("report.html"),
    figures: Annotated[
        Path | None, Option(help="The folder for PDF, SVG and PNG figures and tables. Default: beside the page.")
    ] = None,
    page_only: Annotated[bool, Option("--page-only", help="Write no folder of figures.")] = False,
    alpha: Annotated[str | None, Option(help="Also re-score the stored votes at these α, as in 0.01,0.0001.")] = None,
) -> None:
    """Write an offline HTML page, and figures and tables for papers."""
    from warpcert.naming import numbers

    folder = None if page_only else figures or out.with_name(f"{out.stem}-figures")
    _load(runs, out).save_report(out, folder, numbers(alpha) if alpha else ())
    say(f"Wrote {out}" + (f" and {folder}" if folder else ""))


def export(
    runs: o.Runs,
    out: Annotated[Path, Option(help="A .csv or .jsonl file, or a folder for --format 3deformrs.")],
    kind: Annotated[str | None, Option("--format", help="csv, jsonl or 3deformrs. Default: from the suffix.")] = None,
) -> None:
    """Write one row for each object and σ."""
    from warpcert.report.export import export

    export(_load(runs, out), out, kind)
    say(f"Wrote {out}")
