"""TorchScript and `.pt2` files. They are programs: loading one can run any code."""

import hashlib
import io
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from warpcert.errors import WarpcertError
from warpcert.models.foreign import ForeignNetwork

_TORCHSCRIPT, _EXPORTED = "a TorchScript program", "a torch.export program (.pt2)"
#: By a file in the archive.
_KINDS = {"constants.pkl": _TORCHSCRIPT, "archive_format": _EXPORTED, "serialized_exported_program.json": _EXPORTED}


def program_kind(path: Path) -> str | None:
    """In words. Only the archive's list of names is read."""
    with path.open("rb") as file:
        if file.read(4) != b"PK\x03\x04":
            return None
    with zipfile.ZipFile(path) as archive:
        names = {name.rpartition("/")[2] for name in archive.namelist()}
    return next((kind for name, kind in _KINDS.items() if name in names), None)


def load_program(path: Path, trust: bool) -> ForeignNetwork:
    kind = program_kind(path)
    if not trust:
        raise WarpcertError(
            f"it is {kind}, which can run any code as it loads; "
            "if you trust its source, give --trust-model, or trust=True in Python"
        )
    return _Program(path.read_bytes(), kind)


class _Program(ForeignNetwork):
    def __init__(self, content: bytes, kind: str | None) -> None:
        with warnings.catch_warnings(action="ignore"):
            file = io.BytesIO(content)
            module = torch.jit.load(file, "cpu") if kind == _TORCHSCRIPT else torch.export.load(file).module()
        super().__init__(module, digest=hashlib.sha256(content).hexdigest())
        self.source = content, kind

    def __reduce__(self) -> tuple[Any, ...]:
        """Neither kind of module can be pickled, so a copy, or a worker, loads its own."""
        return _Program, self.source, {"card": self.card}
