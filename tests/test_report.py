import csv
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import warpcert as wc
from tests.helpers import json_lines
from warpcert.data.dataset import Dataset
from warpcert.report.wording import amount

HOSTILE = "=<script>alert(1)</script> $\\x$ 50% a_b & c|d"
LEGACY = (
    "dataset: modelnet40,model: dgcnn,num_points: 1024,base_classifier_path: a.pth,certify_method: RotationZ,"
    "sigma: {},N0: 100,N: 1000,alpha: 0.001,uniform: True\nidx,label,predict,radius,correct,time\n{}\n"
)


@pytest.fixture(scope="module")
def run(tmp_path_factory, objects, pointnet):
    """Names that would be markup, mathematics or a formula, were they not kept as text."""
    path, model = (
        tmp_path_factory.mktemp("run") / "run.sqlite",
        wc.load_model("pointnet", classes=[HOSTILE + name for name in pointnet.card.classes]),
    )
    clouds = [replace(cloud, name=HOSTILE) for cloud in objects.clouds] * 2
    data = Dataset(
        clouds, [0, 1, 2, 3, 0, 1, 2, 0], range(8), tuple(HOSTILE + name for name in objects.classes), name=HOSTILE
    )
    return path, wc.sweep(model, data, "tapering", [0.1, 0.3, 0.9], samples=200, name=HOSTILE, out=path)


def test_curves_envelope_and_acr_match_their_definitions(run):
    sweep = run[1]
    table, at = sweep.to_dataframe(), np.linspace(0, 1, 2001)
    right = table[table.prediction == table.label]
    curves = [[(own.radius >= r).sum() / 8 for r in at] for _, own in right.groupby("sigma")]
    np.testing.assert_allclose(sweep.certified_accuracy(at), curves)
    assert sweep.acr == pytest.approx(np.trapezoid(np.max(curves, 0), at), abs=1e-3) and sweep.envelope(0) <= 7 / 8
    assert sweep.best_sigma == (right.groupby("sigma").radius.sum().idxmax(),)
    assert sweep.acr_interval[0] < sweep.acr < sweep.acr_interval[1] and isinstance(sweep.plot(), Figure)


def test_rescoring_equals_a_run_at_that_alpha_and_refuses_sequential_votes(pointnet, objects):
    def sweep(**options):
        return wc.sweep(pointnet, objects, "tapering", [0.5, 0.9], samples=200, **options)

    np.testing.assert_array_equal(sweep().at_alpha(0.05).radii, sweep(alpha=0.05).radii)
    with pytest.raises(wc.WarpcertError, match="stopped early"):
        sweep(radius=0.1).at_alpha(0.05)


def test_runs_made_differently_never_share_a_curve(pointnet, objects):
    variants = [
        {},
        {"sigmas": [0.2]},
        {"sigmas": [0.3], "samples": 60},
        {"sigmas": [0.4], "protocol": "paper"},
        {"sigmas": [0.5], "alpha": 0.01},
    ]
    for number, options in enumerate(variants):
        wc.sweep(
            pointnet, objects, "tapering", **{"sigmas": [0.1], "samples": 50, **options}, out=f"runs/{number}.sqlite"
        )
    wc.sweep(wc.load_model("robust-tapering"), objects, "tapering", [0.6], samples=50, out="runs/other.sqlite")
    results = wc.load_results("runs")
    assert [sweep.sigmas for sweep in results.sweeps] == [[(0.1,), (0.2,)], [(0.3,)], [(0.4,)], [(0.5,)], [(0.6,)]]
    assert [len(table.rows) for table in results.acr_tables()] == [2, 1, 1, 1]
    assert [row[2] for row in results.acr_tables()[0].rows] == ["1", "2"] and results.sweeps[0].label != results.sweeps[
        4
    ].label


def test_every_figure_says_its_guarantee_alpha_and_samples(run):
    figures = wc.load_results(run[0]).plots(alphas=[0.01, 0.0001])
    assert {name.split("-")[0] for name in figures} == {"alpha", "curves", "weakest"}
    for figure in figures.values():
        assert all(words in figure.texts[-1].get_text() for words in ("input guarantee", "α", "100 + 200 samples"))


def test_a_proved_radius_is_never_rounded_up():
    assert [amount(0.19999, "ratio", True), amount(math.radians(9.9999), "rad", True)] == [
        "0.199",
        "9.99°",
    ]


def test_files_for_papers_and_exports_keep_names_as_text(run, cli):
    assert cli("report", run[0]).code == 0
    assert {path.suffix for path in Path("report-figures").iterdir()} == {".pdf", ".svg", ".png", ".md", ".tex"}
    assert (
        r"\textless{}/script\textgreater{} \$\textbackslash{}x\$ 50\% a\_b \& c\textbar{}d"
        in Path("report-figures/acr.tex").read_text()
    )
    assert r"c\|d" in Path("report-figures/acr.md").read_text()
    for out in ("all.csv", "all.jsonl"):
        cli("export", run[0], "--out", out)
    rows, records = (
        list(csv.DictReader(Path("all.csv").read_text().splitlines())),
        json_lines(Path("all.jsonl").read_text()),
    )
    assert (
        records == list(run[1].records())
        and len(rows) == 24
        and set(rows[0]) == set(records[0]) - {"frame", "geometry", "model_behaviour"}
    )
    assert (rows[0]["name"], records[0]["name"], float(rows[5]["radius"])) == (
        f"'{HOSTILE}",
        HOSTILE,
        records[5]["radius"],
    )
    assert "is not a warpcert report" in cli("report", run[0], "--out", run[0]).error


def test_3deformrs_files_are_read_in_chunks_and_written(run, cli):
    Path("theirs").mkdir()
    lines = {
        "a": (0.5, "0,3,3,0.4,1,0:00:01"),
        "b": (0.5, "1,4,-1,-0.2,0,0:00:01"),
        "c": (1.0, "0,3,2,0.9,0,0:00:01\n1,4,4,0.6,1,0:00:01"),
    }
    for name, content in lines.items():
        Path(f"theirs/{name}.csv").write_text(LEGACY.format(*content))
    [sweep] = wc.load_results("theirs").sweeps
    assert (sweep.radii.tolist(), sweep.acr, sweep.settings.deformation) == ([[0.4, 0], [0, 0.6]], 0.3, "rotation-z")
    assert cli("report theirs --page-only").code == cli("export theirs --out theirs.jsonl").code == 0
    cli("export", run[0], "--format", "3deformrs", "--out", "ours")
    np.testing.assert_array_equal(wc.load_results("ours").sweeps[0].radii, run[1].radii)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
@pytest.mark.parametrize("width", [1400, 375])
def test_the_page_works_offline_in_a_browser(run, width):
    playwright = pytest.importorskip("playwright.sync_api")
    wc.load_results(run[0]).save_report("report.html")
    with playwright.sync_playwright() as driver:
        flags = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page, requests = browser.new_page(viewport={"width": width, "height": 800}), []
        page.on("request", lambda request: requests.append(request.url.partition(":")[0]))
        page.goto(Path("report.html").absolute().as_uri())
        page.get_by_text("As Markdown and LaTeX").click()
        assert (
            page.locator("pre").last.is_visible()
            and HOSTILE in page.inner_text("body")
            and not page.locator("script").count()
        )
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True, True]
        assert page.evaluate("document.documentElement.scrollWidth") <= width and set(requests) <= {"file", "data"}
