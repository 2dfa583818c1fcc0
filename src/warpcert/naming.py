"""How users name their own code."""

import importlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from warpcert.errors import WarpcertError, first_line


def names_code(text: str) -> bool:
    return re.fullmatch(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*", text) is not None


@contextmanager
def importing_from_here() -> Iterator[None]:
    """Let imports find the working folder. Afterwards `sys.path` is as it was, whatever they did to it."""
    before = list(sys.path)
    sys.path.append(os.getcwd())
    try:
        yield
    finally:
        sys.path[:] = before


def import_object(reference: str) -> Any:
    """Import `package.module:name`, from the working folder too."""
    module, name = reference.split(":")
    try:
        with importing_from_here():
            return getattr(importlib.import_module(module), name)
    except (Exception, SystemExit) as error:  # A script that parses its arguments exits when it is imported.
        raise WarpcertError(f"cannot import {reference}: {first_line(error)}") from error
