import copy
import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import warpcert as wc
from tests import released
from tests.helpers import ROOT, Rule
from warpcert.certification.procedure import Procedure
from warpcert.models.pointnet import PointNet
from warpcert.study import runner
from warpcert.study.definition import load_study
from warpcert.study.processes import ProcessWorker
from warpcert.study.workers import Piece, Worker
from warpcert.tasks import Certify
from warpcert.tasks.noise import NoiseSpec

STUDY = """
samples = 300
selection_samples = 30
[[models]]
name = "net"
model = "pointnet"
points = 32
[[datasets]]
name = "things"
path = "things.npz"
[[certify]]
deformations = ["twisting", "rotation-xyz", "tapering", "gaussian-noise", "shearing", "affine"]
sigmas = [0.05, 0.1]
alphas = [0.01, 0.0001]
[[verify]]
deformations = ["rotation-x"]
bounds = ["2deg"]
"""
COMMAND = [sys.executable, "-m", "warpcert", "study", "study.toml", "--out", "run.sqlite"]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, objects):
    folder = tmp_path_factory.mktemp("study")
    np.savez(folder / "things.npz", data=objects.points[[0, 1, 2, 3] * 2], label=objects.classes * 2)
    (folder / "study.toml").write_text(STUDY)
    return folder, list(wc.run_study(folder / "study.toml").records())


@pytest.fixture
def expected(prepared):
    """The records of an uninterrupted run. The study is copied into the test's folder."""
    shutil.copytree(prepared[0], ".", dirs_exist_ok=True)
    return prepared[1]


def stored(*runs):
    return list(wc.load_results(*runs or ["run.sqlite"]).records())


def wait_for_rows(process):
    for _ in range(12_000):
        assert process.poll() is None, "the run ended before it could be interrupted"
        with suppress(sqlite3.Error), closing(sqlite3.connect("file:run.sqlite?mode=ro", uri=True)) as database:
            if database.execute("SELECT count(*) FROM certificates").fetchone()[0]:
                return
        time.sleep(0.005)
    raise AssertionError("nothing was stored")


@pytest.mark.parametrize(("interrupt", "code"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_an_interrupted_study_resumes_to_the_same_result_and_reports(expected, cli, interrupt, code):
    process = subprocess.Popen(
        COMMAND, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    wait_for_rows(process)
    process.send_signal(interrupt)
    assert "Traceback" not in process.communicate()[1] and process.returncode == code
    assert 0 < len(stored()) < len(expected) and "objects are missing" in wc.load_results("run.sqlite").missing[0]
    assert "Resuming" in cli("study study.toml --out run.sqlite").err
    assert stored() == expected and cli("report run.sqlite --page-only").code == 0


def test_a_kill_inside_a_transaction_leaves_no_part_of_it(expected, cli):
    cli("study study.toml --out run.sqlite")
    script = (
        "import os, sqlite3; db = sqlite3.connect('run.sqlite'); db.execute('PRAGMA cache_size = 1');"
        "db.execute('UPDATE certificates SET radius = 9, counts = zeroblob(9000)'); os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", script])
    assert Path("run.sqlite-journal").exists() and stored() == expected


def test_a_full_disk_loses_nothing(expected, cli):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (68_000, 68_000))

    result = subprocess.run(COMMAND, preexec_fn=small_disk, capture_output=True, text=True)
    assert result.returncode == 2 and "disk may be full" in result.stderr and "Traceback" not in result.stderr
    assert 0 < len(stored()) < len(expected)
    cli("study study.toml --out run.sqlite")
    assert stored() == expected


def test_two_writers_agree(expected):
    assert [process.wait() for process in [subprocess.Popen(COMMAND), subprocess.Popen(COMMAND)]] == [0, 0]
    assert stored() == expected


def test_a_process_for_each_device_and_another_batch_size_give_the_same_result(expected, monkeypatch):
    monkeypatch.setattr(Worker, "do", None)  # No piece is done in this process.
    children = set(descendants(os.getpid()))
    assert list(wc.run_study("study.toml", device="cpu,cpu", batch_size=37).records()) == expected
    assert set(descendants(os.getpid())) <= children


def test_a_users_own_code_stays_in_this_process(objects, monkeypatch):
    def records(**options):
        model = Rule(lambda clouds: clouds[:, 0, 0] > 0)
        return list(wc.sweep(model, objects.points, "translation", [0.5], samples=9000, **options).records())

    monkeypatch.setattr(runner, "ProcessWorker", None)
    assert records(device="cpu,cpu") == records()


def test_a_devices_process_passes_on_progress_warnings_and_errors_and_its_death_is_named(objects, caplog):
    network, counts = PointNet(2, [16], [16]).eval(), []
    network.head.layers[-1].linear.bias.data.fill_(1e6)  # No margin stands out from logits so large.
    task = Certify.of(network.card, NoiseSpec("twisting", [0.5]), Procedure(samples=40, selection_samples=20))
    piece, broken = Piece(0, task, objects.subset([0]), None), copy.deepcopy(network)
    broken.head.layers[-1].linear.bias.data.fill_(torch.nan)
    with closing(ProcessWorker(torch.device("cpu"), 1)) as worker:
        [record] = worker.do(piece, network, counts.append)
        assert record.samples == 40 and sum(counts) == 60 and "too coarse" in caplog.text
        with pytest.raises(wc.WarpcertError, match="NaN logits"):
            worker.do(piece, broken, counts.append)
        worker.process.kill()
        with pytest.raises(wc.WarpcertError, match=r"process for cpu stopped .* the same command resumes"):
            worker.do(piece, network, counts.append)


def test_shards_merge_and_a_missing_one_is_named(expected, cli):
    for shard in ("1/3", "3/3"):
        cli(f"study study.toml --out run.sqlite --shard {shard}")
    assert "shards 2 of 3 are missing" in cli("export run.sqlite --out part.csv").err
    cli("study study.toml --out run.sqlite --shard 2/3")
    assert stored() == expected == stored(*Path().glob("run.shard-*")) and not wc.load_results("run.sqlite").missing


def descendants(pid):
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in map(int, children.read_text().split()):
                yield from (child, *descendants(child))


@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers through /proc")
def test_ray_redoes_the_piece_of_a_killed_worker(expected):
    pytest.importorskip("ray")
    process, killed = subprocess.Popen([*COMMAND, "--ray", "local"]), False
    wait_for_rows(process)
    while not killed and process.poll() is None:
        for pid in descendants(process.pid):
            with suppress(OSError):
                if not killed and b"do_piece" in Path(f"/proc/{pid}/cmdline").read_bytes():
                    os.kill(pid, signal.SIGKILL)
                    killed = True
    assert process.wait() == 0 and killed and stored() == expected


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("--seed 1", "seed"),
        ("--sigma 0.3", "sigmas"),
        ("--model robust-twisting", "weights"),
        ("--limit 3", "data"),
        ("--alpha 0.01", "alpha"),
    ],
)
def test_other_weights_data_or_settings_never_enter_an_old_run(expected, cli, change, named):
    command = "certify things.npz --model pointnet --deformation twisting --sigma 0.2 --samples 50 --out run.sqlite"
    before = cli(f"{command} --json").records
    assert named in cli(f"{command} {change}").error
    assert cli(f"{command} --json").records == before


def test_someone_elses_database_and_a_later_format_are_left_alone(expected, cli):
    with closing(sqlite3.connect("run.sqlite")) as database:
        database.execute("CREATE TABLE jobs (id)")
    assert "not a warpcert run" in cli("study study.toml --out run.sqlite").error
    shutil.copy(ROOT / "tests" / "data" / "format-1.run", "later.sqlite")
    with closing(sqlite3.connect("later.sqlite")) as database:
        database.execute("PRAGMA user_version = 3")
    assert "upgrade warpcert" in cli("report later.sqlite").error


def test_a_run_in_format_1_opens_whole():
    results = wc.load_results(shutil.copy(ROOT / "tests" / "data" / "format-1.run", "."))
    [sweep], [verification] = results.sweeps, results.verifications
    assert sweep.radii.shape == (4, 2) and sweep.objects[0].points.shape == (32, 3) and len(verification.status) == 4
    np.testing.assert_allclose(sweep.at_alpha(0.001).radii, sweep.radii, rtol=1e-9)
    assert all(sum(record["votes"].values()) == 300 for record in sweep.records()) and sweep.acr > 0


@pytest.mark.parametrize("name", released.JOBS)
def test_a_run_in_format_1_is_read_untouched_and_resumes_to_the_votes_that_its_release_cast(name):
    path = Path(shutil.copy(ROOT / "tests" / "data" / f"format-1-{name}.run", "run.sqlite"))
    before, expected = path.read_bytes(), stored()
    assert path.read_bytes() == before and any(record["radius"] for record in expected)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("DELETE FROM certificates WHERE object = 1")
    released.run(path, **released.JOBS[name])
    for old, new in zip(expected, stored(), strict=True):
        assert new["warpcert_version"] == ["0.1.0", wc.__version__][new["index"]]
        assert all(old[key] == new[key] for key in ("votes", "evaluations", "prediction", "alpha", "alpha_split"))
        assert new["radius"] == pytest.approx(old["radius"], rel=1e-9)


def test_ray_is_started_only_in_the_versions_that_were_tested(expected, cli, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("ray"), "__version__", "3.0.0")
    assert "use --ray auto" in cli("study study.toml --ray local").error


def test_a_dry_run_counts_evaluations_and_stores_nothing(expected, cli):
    total = cli("study study.toml --dry-run").out.rpartition("In all ")[2].split()[0]
    assert int(total.replace(",", "")) == pytest.approx(
        sum(record.get("evaluations", 0) for record in expected), rel=0.03
    )
    assert not list(Path().glob("*.sqlite"))


def test_weights_for_each_sigma_form_one_sweep(expected):
    own = 'checkpoints = [{model = "robust-twisting", deformation = "twisting", sigma = 0.1}]\n[[datasets]]'
    Path("study.toml").write_text(
        STUDY.replace("[[datasets]]", own).replace(', "rotation-xyz", "tapering", "gaussian-noise", "shearing"', "")
    )
    twisting, affine = wc.run_study("study.toml").sweeps
    assert twisting.sigmas == affine.sigmas == [(0.05,), (0.1,)]
    assert [len({job.settings.model_hash for job in sweep.jobs}) for sweep in (twisting, affine)] == [2, 1]


def test_overlapping_blocks_are_run_once(expected):
    Path("study.toml").write_text(
        STUDY + '[[certify]]\ndeformations = ["twisting"]\nsigmas = [0.1, 0.05]\nalphas = [0.1]'
    )
    jobs = load_study("study.toml")
    assert len(jobs) == 7 and jobs[0].labels.alphas == (0.1, 0.01, 0.0001)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("samples = 300", "smples = 300", "smples: unknown key"),
        ("samples = 300", "samples = = 300", "line 2"),
        ("samples = 300", "samples = 4", "at least 11"),
        ('"affine"', '"afine"', "did you mean 'affine'"),
        ("0.05, 0.1", "0.05, -0.1", "σ must be positive"),
        ("0.01, 0.0001", "0.01, 7", "certify.0.alphas.1"),
        ("things.npz", "nothing.npz", "nothing.npz: no such file"),
        ('model = "pointnet"', 'model = "dgcnn"', "use certify"),
        ("[[verify]]", '[[verify]]\nmodels = ["nett"]', "did you mean 'net'"),
    ],
)
def test_a_study_is_checked_whole_before_any_work(expected, cli, old, new, message):
    Path("study.toml").write_text(STUDY.replace(old, new))
    assert message in cli("study study.toml").error and not list(Path().glob("*.sqlite"))


def test_changed_code_never_enters_an_old_run(objects):
    def run(sign, kind):
        lift = wc.define_deformation("lift", lambda x, y, z, t: (x, y, z + sign * t), additive=True)
        return wc.sweep(kind(), objects.clouds[0], lift, [0.1], samples=20, out="run.sqlite")

    def network():
        class Net(torch.nn.Module):
            def forward(self, clouds):
                return clouds.amax(1)

        return Net()

    def edited():
        class Net(torch.nn.Module):
            def forward(self, clouds):
                return clouds.amin(1)

        return Net()

    assert run(1, network).acr == run(1, network).acr
    for change, named in (((2, network), "geometry"), ((1, edited), "weights")):
        with pytest.raises(wc.WarpcertError, match=named):
            run(*change)
