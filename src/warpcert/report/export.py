"""Results as CSV, JSON Lines, or 3DeformRS's files."""

import csv
import io
import json
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from warpcert.deformations import Deformation
from warpcert.errors import look_up
from warpcert.report.legacy import legacy_files
from warpcert.report.records import records
from warpcert.report.results import Results
from warpcert.report.verification import Verification
from warpcert.report.wording import file_name, spreadsheet_safe
from warpcert.storage import write_atomically


def export(results: Results, path: Path, kind: str | None = None) -> None:
    """Without `kind`, the suffix decides."""
    writers = {"csv": _write_table, "jsonl": _write_lines, "json": _write_lines, "3deformrs": _write_legacy}
    look_up("export format", (kind or path.suffix[1:]).lower(), writers)(results, path)


def _write_lines(results: Results, path: Path) -> None:
    with write_atomically(path) as file:
        file.writelines(f"{json.dumps(record)}\n".encode() for record in results.records())


def _write_table(results: Results, path: Path) -> None:
    """Frames are left out, since one can be longer than a spreadsheet's cell; JSON Lines has them."""
    columns = list(
        {name: None for job in results.jobs for record in islice(records(job), 1) for name in record if name != "frame"}
    )
    _write_csv(path, [columns], ([_cell(record.get(name)) for name in columns] for record in results.records()))


def _cell(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | dict) else spreadsheet_safe(value)


def _write_legacy(results: Results, folder: Path) -> None:
    taken: set[str] = set()
    for job in results.jobs:
        for name, lines in legacy_files(job) if job.settings["kind"] == "certify" else ():
            _write_csv(folder / f"{file_name(name, taken)}.csv", lines)


def _write_csv(path: Path, *blocks: Iterable[Iterable[Any]]) -> None:
    with write_atomically(path) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        for block in blocks:
            csv.writer(text).writerows(block)
        text.detach()


def save_counterexamples(series: Verification, deformation: Deformation, folder: Path) -> None:
    """Each as the network received it: z up, and normalised before it was deformed."""
    import trimesh

    for index, stored, record in zip(series.indices, series.objects, series.records()):
        if record["counterexample"]:
            points = deformation(stored.points.astype(float), record["counterexample"]).numpy()
            trimesh.PointCloud(points).export(folder / f"{file_name(f'{index}-{stored.name}', set())}.ply")
