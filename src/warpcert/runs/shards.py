"""A run in parts, each in a file of its own, and the attacks on it, in files beside it."""

import glob
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from warpcert.errors import WarpcertError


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


def attack_file(run: Path, digests: Iterable[str]) -> Path:
    """The run itself stays as it was published. Each set of attacks has a file of its own, named by their settings."""
    name = f"attacks-{hashlib.sha256(''.join(digests).encode()).hexdigest()[:8]}"
    return run / f"{name}.sqlite" if run.is_dir() else run.with_name(f"{run.stem}.{name}{run.suffix}")


def shard_files(run: Path) -> list[Path]:
    return _beside(run, "shard-*-of-*")


def attack_files(run: Path) -> list[Path]:
    return _beside(run, f"attacks-{'[0-9a-f]' * 8}*")


def _beside(run: Path, pattern: str) -> list[Path]:
    found = run.parent.glob(f"{glob.escape(run.stem)}.{pattern}{glob.escape(run.suffix)}")
    return sorted(path for path in found if not path.name.endswith("-journal"))
