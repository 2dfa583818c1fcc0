"""TorchScript and `.pt2` files. They are programs: loading one can run any code."""

import hashlib
import warnings
import zipfile
from pathlib import Path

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
            f"it is {kind}, which can run any code as it loads; if you trust its source, give --trust-model"
        )
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        file.seek(0)
        module = torch.jit.load(file, "cpu") if kind == _TORCHSCRIPT else torch.export.load(file).module()
    return ForeignNetwork(module, digest=digest)
