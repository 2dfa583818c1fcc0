"""Runs and shards as series. Results that were made differently are never put in one series."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from warpcert.report.attacks import attacks_of
from warpcert.report.comparison import acr_table, comparable, sweeps_of
from warpcert.report.opening import Opening
from warpcert.report.tables import Table
from warpcert.report.verification import Verification
from warpcert.runs.checks import broken_proofs
from warpcert.runs.jobs import StoredJob
from warpcert.runs.reading import read_runs
from warpcert.runs.settings import AttackSettings, CertifySettings, Settings, VerifySettings


class Results:
    """Made by `load_results` and `run_study`."""

    def __init__(self, jobs: Iterable[StoredJob[Any]], missing: Sequence[str] = ()) -> None:
        self.jobs = list(jobs)
        #: What the runs should hold and do not, in words.
        self.missing = [*missing, *(job.shortfall for job in self.jobs if job.shortfall)]
        self.sweeps = sweeps_of(started(self.jobs, CertifySettings))
        self.verifications = [Verification([job]) for job in started(self.jobs, VerifySettings)]
        self.attacks = attacks_of(started(self.jobs, AttackSettings))
        #: Each proof that an attack contradicts, in words.
        self.broken = [line for job in self.jobs for line in broken_proofs(job)]

    def records(self) -> Iterator[dict[str, Any]]:
        """The objects that `--json` prints."""
        for job in self.jobs:
            yield from job.records()

    def to_dataframe(self) -> pd.DataFrame:
        """`records`, with a column for each field."""
        return pd.DataFrame(self.records())

    def acr_tables(self) -> list[Table]:
        """Models by deformations: one for each dataset and way of voting."""
        return list(map(acr_table, comparable(self.sweeps)))

    def plots(self, alphas: Sequence[float] = ()) -> dict[str, Any]:
        """Every figure of the report, by name, as Matplotlib figures.

        Args:
            alphas: Also show the stored votes re-scored at these α.
        """
        from warpcert.report.sections import sections  # Matplotlib is slow to import.

        parts = sections(self.sweeps, self.verifications, self.attacks, alphas)
        return {picture.name: picture.draw() for section in parts for picture in section.figures}

    def save_report(self, path: str | Path, figures: str | Path | None = None, alphas: Sequence[float] = ()) -> None:
        """Write one HTML page that works offline. It replaces no file but an earlier report's.

        Args:
            path: The page.
            figures: A folder for each figure as PDF, SVG and PNG, and the ACR table as Markdown and LaTeX.
            alphas: As for `plots`.
        """
        from warpcert.report.page import write_report
        from warpcert.report.sections import sections

        parts = sections(self.sweeps, self.verifications, self.attacks, alphas)
        opening = Opening.of(self.sweeps, self.verifications, self.attacks, self.missing, self.broken)
        write_report(opening, parts, self.acr_tables(), Path(path), Path(figures) if figures else None)


def load_results(*runs: str | Path) -> Results:
    """Read stored results.

    Args:
        runs: Runs, whose shards are found and merged; 3DeformRS's CSV files; or folders of either.
    """
    return Results(*read_runs(runs))


def started(jobs: Iterable[StoredJob[Any]], kind: type[Settings]) -> list[StoredJob[Any]]:
    return [job for job in jobs if isinstance(job.settings, kind) and len(job.rows)]
