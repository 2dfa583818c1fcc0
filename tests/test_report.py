import csv
import html
import math
import re
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import warpcert as wc
from tests.helpers import Rule, json_lines
from warpcert.data.dataset import Dataset
from warpcert.report import Results, Sweep
from warpcert.report.tables import Table
from warpcert.report.wording import amount
from warpcert.runs.commands import command_for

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
    assert len(results.acr_tables()[0].bold) == 1 and results.sweeps[0].label != results.sweeps[4].label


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
    pdfs = [path.read_bytes() for path in Path("report-figures").glob("*.pdf")]
    assert all(b"/FontFile2" in pdf and b"/Type3" not in pdf for pdf in pdfs)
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


def variant(sweep, name, radii, points=64, objects=range(8)):
    """Another model's sweep, as the report sees one."""
    [job] = sweep.jobs
    settings = replace(job.settings, labels=replace(job.settings.labels, model=name), model_hash=name, points=points)
    rows = job.rows.assign(radius=np.repeat(radii, 3), candidate=np.repeat(sweep.labels, 3), votes=100)
    return replace(job, settings=settings, rows=rows[rows["object"].isin(objects)])


def test_the_grid_compares_models_on_the_same_objects(run):
    """The second is worse on every object by less than they spread, which only a paired interval shows."""
    radii, mixed = np.linspace(0.1, 0.8, 8), np.linspace(0.78, 0.08, 8)
    jobs = [variant(run[1], "a", radii), variant(run[1], "b", radii - 0.02, 32), variant(run[1], "c", mixed)]
    results = Results(jobs)
    [grid], (a, b, c) = results.acr_tables(), results.sweeps
    assert list(grid.header) == ["model", "points", "clean accuracy", "tapering"] and list(grid.bold) == [(0, 3)]
    assert [row[1:4:2] for row in grid.rows] == [["64", "0.45"], ["32", "0.43"], ["64", "0.43≈"]]
    assert "**0.45**" in grid.markdown() and r"\textbf{0.45}" in grid.latex() and "*0.45" in str(grid)
    assert b.acr_interval[1] > a.acr and b.acr_minus(a) == pytest.approx((-0.02, -0.02, -0.02, 8))
    assert c.acr_minus(a).low < 0 < c.acr_minus(a).high
    half = Sweep([variant(run[1], "d", radii + 0.01, objects=range(4))])
    assert half.acr < a.acr and half.acr_minus(a) == pytest.approx((0.01, 0.01, 0.01, 4))


def test_a_ceiling_is_marked_and_sigma_has_its_unit(pointnet, objects):
    sweep = wc.sweep(pointnet, objects, "translation", [0.001, 0.3], samples=100)
    assert sweep.at_ceiling.tolist() == [True, False]
    assert [row[0].removesuffix(" (best)") for row in sweep.table().rows[:2]] == [
        "0.001 object radii ‡",
        "0.3 object radii",
    ]
    capped = wc.sweep(pointnet, objects, "rotation-z", ["1deg"], samples=100)
    assert Results(capped.jobs).acr_tables()[0].rows[0][-1].endswith("‡") and capped.sigma_names == ["0.0175 rad"]
    assert "ceiling" in capped.plot().texts[-1].get_text()
    every_angle = wc.sweep(
        Rule(lambda clouds: 0 * clouds[:, 0, 0]), objects.points, "rotation-z", [math.pi], samples=100
    )
    assert (every_angle.radii == math.pi).all() and not every_angle.at_ceiling.any()


def test_long_names_newlines_and_wide_letters_keep_a_terminal_table_square():
    rows = [["a\nb\tc\x1b[2J", "1"], ["start/" + "x" * 300 + "/end.ply", "22"], ["椅子", "333"]]
    lines = str(Table("two\nlines", ["object", "n"], rows)).splitlines()
    assert len(lines) == 6 and {len(line) + 2 * ("椅" in line) for line in lines[2:]} == {61}
    assert lines[4].startswith("start/") and "/end.ply" in lines[4] and "\x1b" not in lines[3]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on the PATH")
@pytest.mark.parametrize(
    ("name", "columns"), [("PointNet++", 1), ("PointNet++", 12), ("W" * 90, 12), (HOSTILE + "é椅", 3)]
)
def test_the_latex_table_compiles_inside_a_two_column_page(name, columns):
    header = ["model", *["twisting+tapering+rotation-z", "gaussian-noise†", "affine"] * 4][: columns + 1]
    table = Table(HOSTILE, header, [[name, *["0.00888≈‡"] * columns]], bold=[(0, own) for own in range(1, 13)], keys=1)
    Path("paper.tex").write_text(
        rf"\documentclass[twocolumn]{{article}}\begin{{document}}\ref{{tab:acr}}{table.latex()}\end{{document}}"
    )
    log = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], check=True, capture_output=True).stdout
    assert b"Overfull" not in log and r"\newlabel{tab:acr}" in Path("paper.aux").read_text()
    assert ("{table*}" in table.latex()) == (columns > 1)


def test_the_page_opens_with_the_claim_names_every_object_and_can_be_repeated(cli, meshes):
    certify = "certify meshes --model pointnet --points 32 --deformation twisting --sigma 0.3 --samples 100 --seed 5"
    records = cli(f"{certify} --json --out run.db").records
    cli("attack --run run.db --model pointnet --samples 100")
    cli("report run.db --page-only")
    page, results = html.unescape(Path("report.html").read_text()), wc.load_results("run.db")
    right = sum(record["prediction"] == record["label"] for record in records)
    wanted = ["What was proved", f"has {right} of 4 objects", "Input guarantee", "Limits", "voids the proof"]
    wanted += [records[0]["model_hash"], records[0]["data_hash"], "<dd>5</dd>", f"torch {torch.__version__}"]
    wanted += [f"warpcert {certify} --json<", "Average certified radius", "Attacks", "Every object", records[3]["name"]]
    assert re.search(".*".join(map(re.escape, wanted)), page, re.DOTALL)
    attacked, certified = (
        line.get_ydata() for line in results.plots()["attacked-meshes-pointnet-twisting"].axes[0].lines
    )
    assert (attacked >= certified).all() and (attacked > certified).any()
    np.testing.assert_array_equal(results.attacks[0].certified, results.sweeps[0].radii)


@pytest.mark.parametrize(
    "command",
    [
        "certify --deformation twisting+tapering --sigma 0.3+0.1,0.5+0.2 --no-share --samples 40 --alpha 0.01 --seed 3",
        "certify --deformation jitter --whole-scan --units m --radius 0.1mm --sigma 2cm --deleted 1 --samples 99",
        "verify --deformation rotation-xz --bound -0.1deg:0.2deg,0.1deg --jitter 0.00001",
    ],
)
def test_a_run_without_a_recorded_command_gets_one_that_repeats_it(cli, meshes, command):
    records = cli(f"{command} meshes/chair/chair.off --model pointnet --points 16 --json --out run.db").records
    words = shlex.split(command_for(wc.load_results("run.db").jobs[0].settings))[1:]
    given = {"INPUT": "meshes/chair/chair.off", "MODEL": "pointnet"}
    assert cli("", *(given.get(word, word) for word in words), "--json").records == records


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
