"""A run on SQLite. An object's results are written in one transaction, so a crash leaves whole objects or none."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from warpcert.errors import Mismatch, WarpcertError, first_line
from warpcert.runs.checks import faults
from warpcert.runs.jobs import FORMAT_VERSION, StoredJob
from warpcert.runs.migrations import MIGRATIONS
from warpcert.runs.origin import Origin
from warpcert.runs.records import KEPT_SCANS, Record, StoredObject
from warpcert.runs.seals import broken_seals, sealed
from warpcert.runs.settings import KINDS, Settings, settings_from_json
from warpcert.runs.shards import Shard

_APPLICATION_ID = int.from_bytes(b"warp")


def is_run(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(6) == b"SQLite"


def _schema() -> Iterator[str]:
    yield "CREATE TABLE run (shard INTEGER, shards INTEGER, seal TEXT)"
    yield "CREATE TABLE origins (command TEXT, versions TEXT, seal TEXT PRIMARY KEY)"
    yield "CREATE TABLE jobs (id INTEGER PRIMARY KEY, settings TEXT, seal TEXT)"
    yield """CREATE TABLE objects (data_hash TEXT, object INTEGER, name TEXT, label INTEGER, frame TEXT, points BLOB,
             scan BLOB, seal TEXT, PRIMARY KEY (data_hash, object))"""
    yield from (kind.table_definition() for kind in KINDS.values())
    yield f"PRAGMA application_id = {_APPLICATION_ID}"
    yield f"PRAGMA user_version = {FORMAT_VERSION}"


class Store:
    """Without a path, the run lives in a temporary database that SQLite removes by itself."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        if path and path.exists() and (not path.is_file() or (path.stat().st_size and not is_run(path))):
            raise WarpcertError(f"cannot use {path} as a run: it exists, and is something else")
        with self._explained():
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
            self.database = _connect(path.absolute() if path else "")

    def close(self) -> None:
        self.database.close()

    def begin(self, jobs: Sequence[Settings], shard: Shard) -> None:
        """Start the run, or make sure that the stored one is this very run. An earlier format is then upgraded."""
        with self._transaction():
            if self._value("SELECT count(*) FROM sqlite_master"):
                self._migrate(self._checked_version())
                self._require_same(jobs, shard)
            else:
                for statement in _schema():
                    self.database.execute(statement)
                self.database.execute("INSERT INTO run VALUES (?, ?, ?)", sealed(*shard))
            rows = [sealed(number, job.to_json()) for number, job in enumerate(jobs)]
            self.database.executemany("REPLACE INTO jobs VALUES (?, ?, ?)", rows)
            self.database.execute("INSERT OR IGNORE INTO origins VALUES (?, ?, ?)", sealed(*Origin.here()))

    def _require_same(self, jobs: Sequence[Settings], shard: Shard) -> None:
        stored = self._settings()
        differences = sorted({name for old, new in zip(stored, jobs) for name in old.differences(new)})
        if len(stored) != len(jobs):
            differences = ["the list of jobs"]
        if differences or self.shard() != shard:
            named = ", ".join(differences or ["the shard"])
            raise WarpcertError(f"{self.path} holds a run that differs in {named}; use another --out, or delete it")

    def add(self, job: int, settings: Settings, objects: Mapping[int, StoredObject], records: Sequence[Record]) -> None:
        """A second writer's records for the same objects are the same, and are ignored."""
        slots = ", ".join("?" * (2 + len(settings.record._fields)))
        share = KEPT_SCANS // (settings.objects or 1)
        kept = {
            index: own._replace(scan=None) if len(own.scan or b"") > share else own for index, own in objects.items()
        }
        with self._transaction():
            self.database.executemany(
                "INSERT OR IGNORE INTO objects VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                [sealed(settings.data_hash, index, *stored) for index, stored in kept.items()],
            )
            self.database.executemany(
                f"INSERT OR IGNORE INTO {settings.table} VALUES ({slots})", [sealed(job, *record) for record in records]
            )

    def done(self, job: int, settings: Settings) -> set[int]:
        with self._explained():
            query = f"SELECT DISTINCT object FROM {settings.table} WHERE job = ?"
            return {index for (index,) in self.database.execute(query, (job,))}

    def shard(self) -> Shard:
        with self._explained():
            return Shard(*self.database.execute("SELECT shard, shards FROM run").fetchone())

    def read(self, jobs: Sequence[Settings] | None = None) -> list[StoredJob[Any]]:
        """Only results that their evidence earns. `jobs` spares parsing settings that the caller has."""
        with self._reading():
            stored = self._jobs(jobs or self._settings())
            if self.path and (fault := next(chain(*map(faults, stored), broken_seals(self.database)), None)):
                raise Mismatch(f"{self.path} cannot be trusted: {fault}. `warpcert audit` lists every mismatch")
            return stored

    def faults(self) -> list[str]:
        with self._reading():
            edited = list(broken_seals(self.database))
            try:
                return [*chain(*map(faults, self._jobs(self._settings()))), *edited]
            except WarpcertError:
                if edited:  # That is why it cannot be read.
                    return edited
                raise

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """A file of an earlier format is left as it is."""
        with self._transaction("BEGIN"):
            version = self._checked_version()
        if version < FORMAT_VERSION:
            self._go_on_in_a_copy()
            with self._transaction():
                self._migrate(version)
        with self._transaction("BEGIN"):
            yield

    def _jobs(self, jobs: Sequence[Settings]) -> list[StoredJob[Any]]:
        objects, stored = dict[str, dict[int, StoredObject]](), []
        for data_hash, index, *fields, _ in self.database.execute("SELECT * FROM objects"):
            objects.setdefault(data_hash, {})[index] = StoredObject(*fields)
        origins = tuple(map(Origin._make, self.database.execute("SELECT command, versions FROM origins")))
        for number, settings in enumerate(jobs):
            query = f"SELECT {', '.join(settings.record._fields)} FROM {settings.table} WHERE job = ?"
            records = self.database.execute(query, (number,)).fetchall()
            job = StoredJob.of(settings, objects.setdefault(settings.data_hash, {}), records)
            if not job.objects.keys() >= set(job.rows["object"].unique()):
                raise WarpcertError(f"{self.path} is damaged: it has results for objects that it does not hold")
            stored.append(replace(job, origins=origins))
        return stored

    def _go_on_in_a_copy(self) -> None:
        with self._explained():
            original, self.database = self.database, _connect("")
            original.backup(self.database)
            original.close()

    def _settings(self) -> list[Settings]:
        with self._understood():
            return [
                settings_from_json(text) for (text,) in self.database.execute("SELECT settings FROM jobs ORDER BY id")
            ]

    def _checked_version(self) -> int:
        """Call it inside a transaction, where no other writer can change the file's length."""
        if self._value("PRAGMA application_id") != _APPLICATION_ID:
            raise WarpcertError(f"{self.path} is not a warpcert run")
        version = self._value("PRAGMA user_version")
        if version > FORMAT_VERSION:
            raise WarpcertError(f"{self.path} has format version {version}; upgrade warpcert to read it")
        # SQLite fills a page that is cut short with zeros, and reads those as results.
        if self.path and self.path.stat().st_size % self._value("PRAGMA page_size"):
            raise WarpcertError(f"{self.path} is damaged: it is cut short, or has something after its end")
        return version

    def _migrate(self, version: int) -> None:
        with self._understood():
            for step in range(version, FORMAT_VERSION):
                MIGRATIONS[step](self.database)
                self.database.execute(f"PRAGMA user_version = {step + 1}")

    def _value(self, query: str) -> int:
        return self.database.execute(query).fetchone()[0]

    @contextmanager
    def _transaction(self, begin: str = "BEGIN IMMEDIATE") -> Iterator[None]:
        with self._explained(), self.database:
            self.database.execute(begin)
            yield

    @contextmanager
    def _understood(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, TypeError) as error:
            raise WarpcertError(f"{self.path} is damaged: its settings cannot be read ({first_line(error)})") from error

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise WarpcertError(f"cannot use {self.path} as a run: {error.strerror}") from error
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR")):
                hint = "the disk may be full. Finished objects are safe: free some space and run the same command again"
                raise WarpcertError(f"cannot write {self.path or 'the results'} ({error}); {hint}") from error
            raise WarpcertError(f"cannot use {self.path} as a run: {first_line(error)}") from error


def _connect(path: Path | str) -> sqlite3.Connection:
    """By its plain path: SQLite takes no URI with a host in it, which is what a UNC path becomes."""
    database = sqlite3.connect(path, timeout=600, isolation_level=None)
    database.execute("PRAGMA trusted_schema = OFF")
    return database
