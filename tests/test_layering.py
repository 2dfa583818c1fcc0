import ast
import graphlib
import inspect
import re
import shutil
import subprocess
import sys

import pytest

import warpcert as wc
from tests.helpers import ROOT
from warpcert.report import Sweep

SOURCE = ROOT / "src" / "warpcert"
MODULES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted(SOURCE.rglob("*.py"))
}
MAP = (ROOT / "docs" / "extending.md").read_text()
#: Imports point down the manual's map of the code.
LAYERS = [
    name
    for cell in re.findall(r"^\| (`.*?) \|", MAP.partition("| in `src/warpcert` |")[2].partition("\n\n")[0], re.M)
    for name in re.findall(r"`(\w+)", cell)
]


def imports(module):
    """Every module of ours that it imports, inside functions and for type checkers too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom) and node.module in MODULES:
            assert not node.level, "imports are absolute"
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                if alias.name != "__version__":
                    yield whole if whole in MODULES else node.module


def layer_of(module):
    return module.split(".")[1]


def test_the_map_names_every_layer():
    assert sorted(LAYERS) == sorted({layer_of(name) for name in MODULES if "." in name} - {"__main__"})


@pytest.mark.parametrize("module", [name for name in MODULES if "." in name and layer_of(name) != "__main__"])
def test_imports_point_down(module):
    below = LAYERS[LAYERS.index(layer_of(module)) :]
    assert all(name != "warpcert" and layer_of(name) in below for name in imports(module))


def test_there_is_no_cycle_even_inside_a_folder():
    order = graphlib.TopologicalSorter({module: set(imports(module)) for module in MODULES}).static_order()
    assert set(order) == set(MODULES)


def test_the_places_that_the_map_names_exist():
    for name, path in re.findall(r"`([A-Z_]{4,})` in `([\w/]+\.py)`", MAP):
        assert re.search(rf"^{name}\b", (SOURCE / path).read_text(), re.M)
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", MAP)
    assert paths and all((SOURCE / path).exists() or (ROOT / path).exists() for path in paths)


def test_what_a_certificate_rests_on_knows_no_file_network_or_kernel():
    core = [f"smoothing.{name}" for name in ("confidence", "draws", "noises", "regions", "smoothing")]
    core += [f"certification.{name}" for name in ("algorithms", "certificate", "procedure", "sampling")]
    used = {layer_of(name) for module in core for name in imports(f"warpcert.{module}")}
    assert used <= {"certification", "smoothing", "deformations", "features", "units", "errors"}


def test_reading_a_run_imports_no_torch(cli, meshes):
    shutil.copy(ROOT / "tests" / "data" / "format-1.run", ".")
    assert cli("attack meshes --model pointnet --points 16 --edit added --limit 1 --out attacks.run").code == 0
    script = """
import sys, warpcert
results = warpcert.load_results("format-1.run", "attacks.run")
print(results.acr_tables()[0], results.sweeps[0].at_alpha(0.01).table(), results.to_dataframe())
print(results.attacks[0].table(), results.broken)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def public_functions():
    yield from (getattr(wc, name) for name in wc.__all__ if inspect.isfunction(getattr(wc, name)))
    yield from (wc.Recipe, wc.SmoothedClassifier, wc.Certificate.covers, wc.Deformation.__call__, wc.progress.enable)
    for kind in (wc.SmoothedClassifier, wc.Results, Sweep):
        yield from (own for name, own in vars(kind).items() if inspect.isfunction(own) and not name.startswith("_"))


def test_every_public_function_documents_its_arguments():
    for function in public_functions():
        names = [name for name in inspect.signature(function).parameters if name != "self"]
        assert re.findall(r"^    (\w+): ", inspect.getdoc(function), re.M) == names, function
