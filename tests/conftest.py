import logging
import os
import sys
from dataclasses import dataclass

import pytest
import torch
from hypothesis import settings

import warpcert as wc
from tests.helpers import SHARED, json_lines, needs_shared
from warpcert import progress
from warpcert.cli import main
from warpcert.data.shapes import everyday_meshes, everyday_objects

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
# Else pytest gives it a handler, and PyTorch then records every step of every export.
logging.getLogger("torch.__trace").propagate = True
if "PYTEST_XDIST_WORKER" in os.environ:  # Each worker, and each process that it starts, has one core.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With the real data at hand, a test of it that is skipped has failed."""
    report = yield
    if report.skipped and SHARED.is_dir() and needs_shared.mark in item.iter_markers():
        report.outcome, report.longrepr = "failed", f"skipped, though the real data is there: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    """Each test works in a folder of its own, with an empty cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("WARPCERT_CACHE", str(tmp_path / ".cache"))
    torch.manual_seed(0)


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def records(self):
        assert self.code == 0, self.err
        return json_lines(self.out)

    @property
    def error(self):
        """The one line that bad input gets."""
        assert self.code == 2 and "Traceback" not in self.err
        [line] = [line for line in self.err.splitlines() if line.startswith("error: ")]
        return line


@pytest.fixture
def cli(capsys):
    def run(command, *arguments):
        with pytest.raises(SystemExit) as stop:
            main([*command.split(), *map(str, arguments)])
        progress.enable(False)
        return Outcome(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def pointnet():
    return wc.load_model("pointnet")


@pytest.fixture(scope="session")
def objects():
    return everyday_objects(64)


@pytest.fixture
def meshes(tmp_path):
    """A folder per class, with one mesh in each."""
    for name, mesh in everyday_meshes().items():
        (tmp_path / "meshes" / name).mkdir(parents=True)
        mesh.export(tmp_path / "meshes" / name / f"{name}.off")
    return tmp_path / "meshes"
