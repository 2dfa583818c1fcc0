"""A run on SQLite. An object's results are written in one transaction, so a crash leaves whole objects or none."""

import json
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from warpcert.data import Dataset
from warpcert.errors import WarpcertError, first_line
from warpcert.study.jobs import Job
from warpcert.study.work import ROW_TYPES, Row

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"warp")
_TABLES = {"certify": "certificates", "verify": "verdicts"}
_SCHEMA = (
    "CREATE TABLE run (shard INTEGER, shards INTEGER)",
    "CREATE TABLE jobs (id INTEGER PRIMARY KEY, settings TEXT)",
    """CREATE TABLE objects (data_hash TEXT, object INTEGER, name TEXT, label INTEGER, frame TEXT, points BLOB,
       PRIMARY KEY (data_hash, object))""",
    """CREATE TABLE certificates (job INTEGER, object INTEGER, level INTEGER, candidate INTEGER, votes INTEGER,
       rival_votes INTEGER, samples INTEGER, evaluations INTEGER, p_lower REAL, p_rival REAL, radius REAL,
       clean_prediction INTEGER, precision TEXT, counts TEXT, PRIMARY KEY (job, object, level)) WITHOUT ROWID""",
    """CREATE TABLE verdicts (job INTEGER, object INTEGER, prediction INTEGER, status TEXT, proved_bound REAL,
       counterexample TEXT, counterexample_class INTEGER, boxes INTEGER, PRIMARY KEY (job, object)) WITHOUT ROWID""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
#: Settings that name things and change no result.
_LABELS = ("model", "dataset", "alphas")


def is_run(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(6) == b"SQLite"


class Shard(NamedTuple):
    number: int = 0
    total: int = 1

    @classmethod
    def parse(cls, text: str | None) -> "Shard":
        """Shard N of N is shard 0, so that arrays may count from 0 or from 1."""
        match = re.fullmatch(r"(\d+)/(\d+)", text or "0/1")
        if not match or not int(match[1]) <= int(match[2]) or not 1 <= int(match[2]) <= 100_000:
            raise WarpcertError(f"a shard is I/N, with I from 0 to N − 1 or from 1 to N, not {text!r}")
        return cls(int(match[1]) % int(match[2]), int(match[2]))

    def file(self, run: Path) -> Path:
        return run if self.total == 1 else run.with_name(f"{run.stem}.shard-{self.number}-of-{self.total}{run.suffix}")


class StoredObject(NamedTuple):
    name: str
    label: int | None
    #: JSON.
    frame: str | None
    #: Little-endian float32 triples.
    blob: bytes

    @property
    def points(self) -> np.ndarray:
        return np.frombuffer(self.blob, "<f4").reshape(-1, 3).copy()


def stored_objects(data: Dataset) -> dict[int, StoredObject]:
    return {
        index: StoredObject(
            cloud.name.encode(errors="replace").decode(),
            label,
            json.dumps(cloud.frame.to_json()),
            cloud.points.numpy().astype("<f4").tobytes(),
        )
        for index, label, cloud in zip(data.indices, data.labels, data.clouds)
    }


@dataclass
class StoredJob:
    settings: dict[str, Any]
    objects: dict[int, StoredObject]
    #: The columns of `CertificateRow` or `VerdictRow`.
    rows: pd.DataFrame


class Store:
    """Without a path, the run lives in a temporary database that SQLite removes by itself."""

    def __init__(self, path: Path | None, create: bool) -> None:
        self.path = path
        with self._explained():
            if path and create:
                path.parent.mkdir(parents=True, exist_ok=True)
            address = f"{path.absolute().as_uri()}?mode={'rwc' if create else 'rw'}" if path else ""
            self.database = sqlite3.connect(address, timeout=600, isolation_level=None, uri=True)
            self.database.execute("PRAGMA trusted_schema = OFF")

    def close(self) -> None:
        self.database.close()

    def begin(self, jobs: Sequence[Job], shard: Shard) -> None:
        """Start the run, or make sure that the stored one is this very run."""
        settings = [json.loads(json.dumps(job.settings)) for job in jobs]
        with self._transaction():
            if not self.database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                for statement in _SCHEMA:
                    self.database.execute(statement)
                self.database.execute("INSERT INTO run VALUES (?, ?)", shard)
                self.database.executemany("INSERT INTO jobs VALUES (?, ?)", enumerate(map(json.dumps, settings)))
            stored = self.settings()
            changed = {key for old, new in zip(stored, settings) for key in old | new if old.get(key) != new.get(key)}
            differences = ["the list of jobs"] if len(stored) != len(settings) else sorted(changed - set(_LABELS))
            if differences or self.shard() != shard:
                named = (
                    ", ".join(differences or ["the shard"])
                    .replace("model_hash", "weights")
                    .replace("data_hash", "data")
                )
                raise WarpcertError(f"{self.path} holds a run that differs in {named}; use another --out, or delete it")
            self.database.executemany("REPLACE INTO jobs VALUES (?, ?)", enumerate(map(json.dumps, settings)))

    def add(self, number: int, job: Job, data: Dataset, rows: Sequence[Row]) -> None:
        """A second writer's rows for the same objects are the same, and are ignored."""
        kind, data_hash = job.settings["kind"], job.settings["data_hash"]
        slots = ", ".join("?" * (1 + len(ROW_TYPES[kind]._fields)))
        with self._transaction():
            objects = [(data_hash, index, *stored) for index, stored in stored_objects(data).items()]
            self.database.executemany("INSERT OR IGNORE INTO objects VALUES (?, ?, ?, ?, ?, ?)", objects)
            self.database.executemany(
                f"INSERT OR IGNORE INTO {_TABLES[kind]} VALUES ({slots})", [(number, *row) for row in rows]
            )

    def done(self, number: int, kind: str) -> set[int]:
        with self._explained():
            query = f"SELECT DISTINCT object FROM {_TABLES[kind]} WHERE job = ?"
            return {index for (index,) in self.database.execute(query, (number,))}

    def shard(self) -> Shard:
        return Shard(*self.database.execute("SELECT * FROM run").fetchone())

    def settings(self) -> list[dict[str, Any]]:
        application, version = (
            self.database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version")
        )
        if application != _APPLICATION_ID:
            raise WarpcertError(f"{self.path} is not a warpcert run")
        if version > FORMAT_VERSION:
            raise WarpcertError(f"{self.path} has format version {version}; upgrade warpcert to read it")
        return [json.loads(text) for (text,) in self.database.execute("SELECT settings FROM jobs ORDER BY id")]

    def read(self) -> list[StoredJob]:
        with self._transaction("BEGIN"):
            jobs, objects = [], dict[str, dict[int, StoredObject]]()
            all_settings = self.settings()
            for data_hash, index, *fields in self.database.execute("SELECT * FROM objects"):
                objects.setdefault(data_hash, {})[index] = StoredObject(*fields)
            for number, settings in enumerate(all_settings):
                columns = ROW_TYPES[settings["kind"]]._fields
                query = f"SELECT {', '.join(columns)} FROM {_TABLES[settings['kind']]} WHERE job = ?"
                rows = pd.DataFrame(self.database.execute(query, (number,)).fetchall(), columns=columns)
                jobs.append(StoredJob(settings, objects.setdefault(settings["data_hash"], {}), rows))
            return jobs

    @contextmanager
    def _transaction(self, begin: str = "BEGIN IMMEDIATE") -> Iterator[None]:
        with self._explained(), self.database:
            self.database.execute(begin)
            yield

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
                hint = "the disk may be full. Finished objects are safe: free some space and run the same command again"
                raise WarpcertError(f"cannot write {self.path or 'the results'} ({error}); {hint}") from error
            raise WarpcertError(f"cannot use {self.path} as a run: {first_line(error)}") from error
