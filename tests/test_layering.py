import ast

import pytest

from tests.helpers import ROOT

SOURCE = ROOT / "src" / "warpcert"
#: Imports point down this list.
LAYERS = [
    *("__main__", "cli", "__init__", "api", "report", "study", "training", "certification", "verification"),
    *("smoothing", "deformations", "models", "data", "ops", "storage", "progress", "naming", "errors"),
]
#: What a guarantee rests on knows nothing of files, architectures or kernels. `smoothed.py` joins it to them.
CORE = [
    *SOURCE.glob("smoothing/*.py"),
    *(SOURCE / "certification" / f"{name}.py" for name in ("certificate", "polls", "voting")),
]


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [f"{alias.name}.__init__" for alias in node.names] if isinstance(node, ast.Import) else []
        for package, layer, *_ in (name.split(".") for name in names):
            if package == "warpcert" and layer != "__version__":
                yield layer if layer in LAYERS else "__init__"


@pytest.mark.parametrize("path", sorted(SOURCE.rglob("*.py")), ids=lambda path: str(path.relative_to(SOURCE)))
def test_imports_point_one_way(path):
    own = path.relative_to(SOURCE).parts[0].removesuffix(".py")
    allowed = set(LAYERS[LAYERS.index(own) :]) - ({"models", "data", "ops"} if path in CORE else set())
    assert set(imported_layers(path)) <= allowed
