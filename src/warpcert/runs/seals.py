"""A digest beside each stored row. It has no key: it shows an edit or a damaged disk, and stops no forger."""

import hashlib
import sqlite3
from collections.abc import Iterator
from typing import Any

#: Each table, and the columns that name one of its rows.
_TABLES = {
    "run": (),
    "origins": (),
    "jobs": ("id",),
    "objects": ("object",),
    "certificates": ("job", "object", "level"),
    "verdicts": ("job", "object"),
    "attacks": ("job", "object"),
}
_NUMBER = (float, int)


def seal(*row: Any) -> str:
    """SQLite may give a number back in another type, so each counts as a float."""
    values = [
        float(value) + 0.0 if isinstance(value, _NUMBER) else _digest(value) if type(value) is bytes else value
        for value in row
    ]
    return _digest(ascii(values).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def sealed(*row: Any) -> tuple[Any, ...]:
    return *row, seal(*row)


def add_seals(database: sqlite3.Connection, table: str) -> None:
    """To a table of a format that had none."""
    columns = ", ".join(f'"{name}"' for name in _columns(database, table) if name.isidentifier())
    database.create_function("seal", -1, seal)
    database.execute(f"ALTER TABLE {table} ADD COLUMN seal TEXT")
    database.execute(f"UPDATE {table} SET seal = seal({columns})")


def broken_seals(database: sqlite3.Connection) -> Iterator[str]:
    for table, key in _TABLES.items():
        columns = _columns(database, table)
        for *row, stored in database.execute(f"SELECT * FROM {table}"):
            if seal(*row) != stored:
                where = "".join(f", {name} {value}" for name, value in zip(columns, row) if name in key)
                yield f"table {table}{where}: the row was changed after it was written"


def _columns(database: sqlite3.Connection, table: str) -> list[str]:
    return [column[0] for column in database.execute(f"SELECT * FROM {table} LIMIT 0").description]
