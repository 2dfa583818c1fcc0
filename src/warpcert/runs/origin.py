"""What made a run, so that a reader can make it again."""

import platform
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from warpcert import __version__

_COMMAND = ContextVar("command", default="")
#: These say where results go, and change none.
_PLACES = ("--out", "--shard", "--ray")


class Origin(NamedTuple):
    #: Empty for a run that was made from Python.
    command: str
    versions: str

    @classmethod
    def here(cls) -> "Origin":
        libraries = [
            f"{name} {sys.modules[name].__version__}" for name in ("torch", "numpy", "scipy") if name in sys.modules
        ]
        system = [f"Python {platform.python_version()}", f"{platform.system()} {platform.machine()}"]
        return cls(_COMMAND.get(), ", ".join([f"warpcert {__version__}", *libraries, *system]))


@contextmanager
def commanded(arguments: Sequence[str]) -> Iterator[None]:
    """Runs that begin in here record this command line."""
    kept = [
        argument
        for before, argument in zip(["", *arguments], arguments)
        if before not in _PLACES and argument.partition("=")[0] not in _PLACES
    ]
    token = _COMMAND.set(shlex.join(["warpcert", *kept]).encode(errors="replace").decode())
    try:
        yield
    finally:
        _COMMAND.reset(token)
