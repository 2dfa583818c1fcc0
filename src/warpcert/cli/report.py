import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from warpcert.cli import options, output
from warpcert.units import numbers

if TYPE_CHECKING:
    from warpcert.report import Results

log = logging.getLogger(__name__)


def _load(runs: list[Path]) -> "Results":
    from warpcert.report import load_results

    results = load_results(*runs)
    for line in results.missing:
        log.warning(f"Incomplete: {line}.")
    return results


def report(
    runs: options.Runs,
    out: Annotated[Path, Option(help="The page to write.")] = Path("report.html"),
    figures: Annotated[
        Path | None, Option(help="The folder for PDF, SVG and PNG figures and tables. Default: beside the page.")
    ] = None,
    page_only: Annotated[bool, Option("--page-only", help="Write no folder of figures.")] = False,
    alpha: Annotated[str | None, Option(help="Also re-score the stored votes at these α, as in 0.01,0.0001.")] = None,
) -> None:
    """Write an offline HTML page, and figures and tables for papers."""
    folder = None if page_only else figures or out.parent / f"{out.stem}-figures"
    results = _load(runs)
    results.save_report(out, folder, numbers(alpha, "ratio") if alpha else ())
    log.info(f"Wrote {out} and {folder}" if folder else f"Wrote {out}")
    output.require_unbroken(results)


def export(
    runs: options.Runs,
    out: Annotated[Path, Option(help="A .csv or .jsonl file, or a folder for --format 3deformrs.")],
    kind: Annotated[str | None, Option("--format", help="csv, jsonl or 3deformrs. Default: from the suffix.")] = None,
) -> None:
    """Write one row for each object and σ."""
    from warpcert.report.export import export
    from warpcert.runs.reading import files_of

    results = _load(runs)
    export(results, out, kind, files_of(runs))
    log.info(f"Wrote {out}")
    output.require_unbroken(results)
