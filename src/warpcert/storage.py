"""Writing a file so that nothing is lost: not to a crash or a full disk, and not to a mistyped name."""

import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from warpcert.errors import WarpcertError

#: Written into figures, tables and clouds, so that a later run knows them for warpcert's own.
MARK = "Made by warpcert"
_WINDOW = 2**16


class Output(NamedTuple):
    """A kind of file that a command writes, and a pattern that only its own have near their start or end."""

    description: str
    pattern: bytes = MARK.encode()

    def check(self, path: Path, inputs: Iterable[str | Path | None] = ()) -> None:
        """Refuse a path whose file would be lost: an input, or anything but an earlier output of this kind."""
        if not path.exists():
            return
        if not path.is_file():
            raise WarpcertError(f"{path} is {'a folder' if path.is_dir() else 'not a file'}; name a file to write")
        if any(source and os.path.exists(source) and path.samefile(source) for source in inputs):
            raise WarpcertError(f"{path} is an input of this command; choose another --out")
        if path.stat().st_size and not re.search(self.pattern, _ends(path)):
            raise WarpcertError(f"{path} exists, and is not {self.description}; write elsewhere, or delete it")

    def write(self, path: Path, content: bytes) -> None:
        self.check(path)
        with write_atomically(path) as file:
            file.write(content)


def _ends(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(_WINDOW)
        file.seek(max(file.tell(), path.stat().st_size - _WINDOW))
        return start + file.read()


@contextmanager
def write_atomically(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """The file appears whole or not at all. An OSError names `path`, never the temporary file."""
    target = Path(os.path.realpath(path))  # A link stays a link.
    partial = target.with_name(f".warpcert-{secrets.token_hex(8)}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()
