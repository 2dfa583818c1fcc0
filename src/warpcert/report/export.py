"""Results as CSV, JSON Lines or 3DeformRS's files, and deformed objects as PLY."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from warpcert.deformations import Deformation
from warpcert.errors import look_up
from warpcert.features import COLOURS, INTENSITY, NORMALS, Features
from warpcert.report.results import Results, started
from warpcert.report.verification import Verification
from warpcert.report.wording import file_name
from warpcert.runs.legacy import legacy_files
from warpcert.runs.settings import CertifySettings
from warpcert.storage import MARK, Output, write_atomically

_TABLE = Output("a table that warpcert exported", rb"\Aindex,name,label,prediction,[^\n]*,model_hash,")
_LINES = Output("JSON Lines that warpcert exported", rb'\A\{"index": \d+, "name": [^\n]*"warpcert_version": ')
_LEGACY = Output("a result file that warpcert exported", rb"\A[^\n]*,guarantee: \w+\r?\nidx,label,")
CLOUD = Output("a cloud that warpcert wrote", rb"\Aply\n[^\n]*\ncomment " + MARK.encode())
_PROPERTIES = {NORMALS: ("nx", "ny", "nz"), COLOURS: ("red", "green", "blue"), INTENSITY: ("intensity",)}
#: Left out of CSV: a frame can be longer than a spreadsheet's cell, and the digests mean nothing to a reader.
_NOT_IN_TABLES = ("frame", "geometry", "model_behaviour")
_NESTED = (list, dict)


def export(results: Results, path: Path, kind: str | None = None, inputs: Sequence[Path] = ()) -> None:
    """Without `kind`, the suffix decides. None of the `inputs` is replaced."""
    writers = {"csv": _write_table, "jsonl": _write_lines, "json": _write_lines, "3deformrs": _write_legacy}
    look_up("export format", (kind or path.suffix[1:]).lower(), writers)(results, path, inputs)


def _write_lines(results: Results, path: Path, inputs: Sequence[Path]) -> None:
    _LINES.check(path, inputs)
    with write_atomically(path) as file:
        file.writelines(f"{json.dumps(record)}\n".encode() for record in results.records())


def _write_table(results: Results, path: Path, inputs: Sequence[Path]) -> None:
    _TABLE.check(path, inputs)
    names = (name for job in results.jobs for record in islice(job.records(), 1) for name in record)
    columns = [name for name in dict.fromkeys(names) if name not in _NOT_IN_TABLES]
    _write_csv(path, chain([columns], (_cells(map(record.get, columns)) for record in results.records())))


def _cells(values: Iterable[Any]) -> list[Any]:
    return [
        _text(value) if isinstance(value, str) else json.dumps(value) if isinstance(value, _NESTED) else value
        for value in values
    ]


@lru_cache(256)  # Most of a row's text is that of the row before.
def _text(value: str) -> str:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else value


def _write_legacy(results: Results, folder: Path, inputs: Sequence[Path]) -> None:
    taken: set[str] = set()
    for job in started(results.jobs, CertifySettings):
        for name, lines in legacy_files(job):
            path = folder / f"{file_name(name, taken)}.csv"
            _LEGACY.check(path, inputs)
            _write_csv(path, lines)


def _write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    with write_atomically(path) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        csv.writer(text).writerows(rows)
        text.detach()


def save_counterexamples(series: Verification, deformation: Deformation, folder: Path, inputs: Sequence[Any]) -> None:
    """Each as the network received it: z up, and normalised before it was deformed."""
    for index, stored, record in zip(series.indices, series.objects, series.records()):
        if record["counterexample"] is not None:
            points = stored.points.astype(float)
            if record["counterexample"]:  # Jitter alone has no parameters.
                points = deformation(points, record["counterexample"]).numpy()
            points = points + np.array(record.get("counterexample_moves", 0))
            save_cloud(points.astype(np.float32), cloud_file(folder, index, stored.name), inputs)


def cloud_file(folder: Path, index: int, name: str, suffix: str = "") -> Path:
    return folder / f"{file_name(f'{index}-{name}', set())}{suffix}.ply"


def save_cloud(points: np.ndarray, path: Path, inputs: Sequence[Any], features: Features = ()) -> None:
    """In the points' own precision: a scan may lie far from its origin."""
    CLOUD.check(path, inputs)
    kind, layout = ("double", "<f8") if points.dtype == np.float64 else ("float", "<f4")
    header = ["ply", "format binary_little_endian 1.0", f"comment {MARK}", f"element vertex {len(points)}"]
    names = [*"xyz", *(name for feature in features for name in _PROPERTIES[feature])]
    header += [f"property {kind} {name}" for name in names] + ["end_header\n"]
    CLOUD.write(path, "\n".join(header).encode() + points.astype(layout).tobytes())
