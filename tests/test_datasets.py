import hashlib
import http.server
import io
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import warpcert as wc
from tests.helpers import created, write_h5
from warpcert.data import cache, download, loading
from warpcert.data.classes import MODELNET10, MODELNET40

CLOUDS = np.random.default_rng(0).normal(size=(6, 40, 3)).astype(np.float32)
CLOUDS -= CLOUDS.mean(1, keepdims=True)
CLOUDS /= np.linalg.norm(CLOUDS, axis=2).max(1)[:, None, None]
Y_UP = np.stack([CLOUDS[..., 0], CLOUDS[..., 2], -CLOUDS[..., 1]], -1)
LABELS = [2, 0, 1, 1, 0, 2]


def assert_clouds(data, expected):
    np.testing.assert_allclose(data.points, expected, atol=1e-5)


def write_shards(folder):
    for number, rows in enumerate((slice(4), slice(4, 6))):
        write_h5(f"{folder}/ply_data_test{number}.h5", data=Y_UP[rows], label=np.array(LABELS, np.uint8)[rows, None])
    write_h5(f"{folder}/ply_data_train0.h5", data=Y_UP[:1], label=[[7]])
    Path(folder, "test_files.txt").write_text("data/x/ply_data_test0.h5\ndata/x/ply_data_test1.h5\n")


def test_modelnet_shards():
    write_shards("shards")
    data = wc.load_dataset("shards", points=16)
    assert_clouds(data, CLOUDS[:, :16])
    assert (data.labels, data.classes, wc.load_dataset("shards", "train").labels) == (LABELS, MODELNET40, [7])
    Path("shards/ply_data_test1.h5").unlink()
    with pytest.raises(wc.WarpcertError, match="ply_data_test1.h5, which is missing"):
        wc.load_dataset("shards")


def test_modelnet_resampled_in_both_sizes():
    for subset, classes, names in (
        ("40", MODELNET40, ["airplane_0627", "night_stand_0201"]),
        ("10", MODELNET10, ["night_stand_0201"]),
    ):
        created(f"set/modelnet{subset}_shape_names.txt").write_text("\n".join(classes))
        created(f"set/modelnet{subset}_test.txt").write_text("\n".join(names))
    for cloud, file in zip(Y_UP, ["airplane/airplane_0627", "night_stand/night_stand_0201"]):
        np.savetxt(created(f"set/{file}.txt"), np.hstack([cloud, cloud]), delimiter=",")
    assert_clouds(wc.load_dataset("set", points=40), CLOUDS[:2])
    assert (wc.load_dataset("set").labels, wc.load_dataset("set", variant="ModelNet10").labels) == ([0, 23], [6])


def test_modelnet_meshes_with_fused_headers_are_sampled_once(monkeypatch):
    triangle = "0 0 0\n1 0 0\n0 0 {}\n3 0 1 2\n"
    for name, header in (
        ("bed/test/bed_1", "OFF\n3 1 0\n"),
        ("desk/test/desk_1", "OFF3 1 0\n"),
        ("desk/train/desk_2", "OFF\n3 1 0\n"),
    ):
        created(f"set/ModelNet10/{name}.off").write_text(header + triangle.format(len(name)))
    created("set/ModelNet10/README.txt").write_text("hello")
    created("set/__MACOSX/._junk").write_text("hello")
    first = wc.load_dataset("set", points=32)
    assert (first.labels, first.classes) == ([0, 1], ("bed", "desk")) and not first.points[..., 1].any()
    reads, read_scan = [], loading.read_scan
    monkeypatch.setattr(loading, "read_scan", lambda path, **_: reads.append(path.name) or read_scan(path))
    again = wc.load_dataset("set", points=32)
    assert (
        not reads
        and again.fingerprint == first.fingerprint
        and again.clouds[1].frame.to_json() == first.clouds[1].frame.to_json()
    )
    Path("set/ModelNet10/bed/test/bed_1.off").write_text("OFF\n3 1 0\n" + triangle.format(1))
    assert wc.load_dataset("set", points=32).fingerprint != first.fingerprint and reads == ["bed_1.off"]
    assert wc.load_dataset("set", points=32, seed=1) and len(reads) == 3


def test_scanobjectnn_hdf5_variants():
    files = {"OBJ_ONLY": "main_split_nobg/test_objectdataset", "OBJ_BG": "main_split/test_objectdataset"}
    files["PB_T50_RS"] = "main_split/test_objectdataset_augmentedrot_scale75"
    for label, file in enumerate(files.values()):
        write_h5(f"h5_files/{file}.h5", data=3 * Y_UP[:1] + 5, label=[label], mask=np.zeros((1, 40)))
    for label, (variant, file) in enumerate(files.items()):
        for data in (wc.load_dataset("h5_files", variant=variant), wc.load_dataset(f"h5_files/{file}.h5")):
            assert_clouds(data, CLOUDS[:1])
            assert (data.labels, data.classes[10]) == ([label], "bed")
    assert wc.load_dataset("h5_files/main_split_nobg").labels == [0]
    with pytest.raises(wc.WarpcertError, match="--variant: obj_only, obj_bg, pb_t50_rs"):
        wc.load_dataset("h5_files")


def test_scanobjectnn_raw_objects_lose_their_background_and_fit_a_cube():
    rows = np.zeros((100, 11), np.float32)
    rows[:40, :3], rows[:40, -1], rows[40:, :3], rows[40:, -1], rows[95:, -1] = 2 * Y_UP[0] + 1, 5, 9, 1, 7
    for name in ("chair/005_00020.bin", "bed/014_00018.bin"):
        np.concatenate([[100], rows.ravel()]).astype("<f4").tofile(created(f"raw/{name}"))
    Path("raw/split_new.txt").write_text("005_00020.bin\t4\n014_00018.bin\t10\tt\n")
    data = wc.load_dataset("raw", points=40)
    assert_clouds(data, CLOUDS[:1] / np.abs(CLOUDS[0]).max())
    assert (data.labels, wc.load_dataset("raw", "train").labels) == ([10], [4])
    assert wc.load_dataset("raw", points=40, variant="obj_bg").clouds[0].frame.chosen.max() >= 40
    sphere = data.adapted("sphere", None)
    assert_clouds(sphere, CLOUDS[:1])
    assert_clouds(sphere, sphere.clouds[0].frame.apply(rows[:, :3])[None])


@pytest.mark.parametrize("pattern", ["set/{}/{}.npy", "set/test/{}/{}.npy", "set/{}/Test/{}.npy"])
def test_a_folder_per_class_is_matched_to_the_model_by_name(pattern):
    for number, name in enumerate(["Chair", "night stand"]):
        np.save(created(pattern.format(name, number)), CLOUDS[number])
    data = wc.load_dataset("set", points=40)
    assert_clouds(data, CLOUDS[:2])
    assert (data.labels, data.adapted(None, MODELNET40).labels) == ([0, 1], [8, 23])
    with pytest.raises(wc.WarpcertError, match="no class named night stand"):
        data.adapted(None, ("chair", "sofa"))
    for bad in (pattern.format("Chair", "broken"), pattern.format("Chair", "scan") + ".e57"):
        Path(bad).write_text("no cloud")
        with pytest.raises(wc.WarpcertError, match=Path(bad).name):
            wc.load_dataset("set", points=40)
        Path(bad).unlink()


def test_arrays_in_files_and_in_memory():
    write_h5("one.h5", data=CLOUDS, label=LABELS)
    np.savez("one.npz", points=CLOUDS.transpose(0, 2, 1), labels=np.array(["a", "b", "c"])[LABELS])
    pairs = torch.utils.data.TensorDataset(torch.from_numpy(CLOUDS), torch.tensor(LABELS))
    for source in ("one.h5", Path("one.npz"), (CLOUDS, LABELS), (1000 * CLOUDS + 7, LABELS), pairs, list(pairs)):
        data = wc.load_dataset(source)
        assert_clouds(data, CLOUDS)
        assert data.labels == LABELS and data[3][1] == 1
    np.save("bare.npy", CLOUDS)
    assert not any(wc.load_dataset(source).labelled for source in ("bare.npy", CLOUDS, ["bare.npy", "bare.npy"]))
    with pytest.raises(wc.WarpcertError, match="6 clouds, and labels of shape"):
        wc.load_dataset((CLOUDS, LABELS[:5]))
    with pytest.raises(wc.WarpcertError, match="object 0: .*NaN"):
        wc.load_dataset(np.where(CLOUDS[0, 0, 0] == CLOUDS, np.nan, CLOUDS))


def test_labels_that_count_from_one_are_pointed_out():
    np.savez("set.npz", data=CLOUDS, label=np.add(LABELS, 1), classes=["a", "b", "c"])
    with pytest.raises(wc.WarpcertError, match="label 3, but names only 3 classes.*count from 1"):
        wc.load_dataset("set.npz")


def test_columns_reach_every_file_and_the_cache():
    for name, cloud in zip(["_0001", "a"], CLOUDS):
        np.savetxt(created(f"set/{name}.csv"), np.column_stack([range(40), cloud]), delimiter=",")
    data = wc.load_dataset("set", points=40, columns="2,3,4")
    assert_clouds(data, CLOUDS[:2])
    assert_clouds(wc.load_dataset("set", points=40, columns=[3, 2, 4]), CLOUDS[:2, :, [1, 0, 2]])
    frames = {cloud.name: cloud.frame for cloud in data.clouds}
    assert_clouds(loading.load_in_frames("set", frames.__getitem__, columns="2,3,4"), CLOUDS[:2])
    assert_clouds(wc.load_dataset(np.dstack([CLOUDS, CLOUDS])[..., 1:], columns="3,4,5"), CLOUDS)
    with pytest.raises(wc.WarpcertError, match="_0001.csv: .*--columns"):
        wc.load_dataset("set", points=40)


@pytest.mark.parametrize("home", ["absent", "unwritable"])
def test_the_cache_works_without_a_home(monkeypatch, home):
    def find_home():
        if home == "absent":
            raise RuntimeError("Could not determine home directory.")
        return Path("a file").resolve()

    Path("a file").touch()
    monkeypatch.setattr(Path, "home", find_home)
    monkeypatch.delenv("WARPCERT_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    with zipfile.ZipFile("set.zip", "w") as archive:
        for name in ("a.xyz", "b.xyz"):
            archive.writestr(f"chair/{name}", "1 0 0\n0 2 0\n0 0 3\n")
    assert len(wc.load_dataset("set.zip", points=3)) == 2 and any(cache.cache_folder().iterdir())


def test_points_in_scan_order_are_resampled_and_not_cut_off():
    by_height = np.take_along_axis(CLOUDS, CLOUDS[..., 2:].argsort(1), 1)
    assert all(cloud.frame.chosen.max() > 30 for cloud in wc.load_dataset(by_height, points=10).clouds)


def test_a_stratified_sample_keeps_the_classes_proportions_and_the_objects_indices():
    labels = [0] * 60 + [1] * 30 + [2] * 10
    data = wc.load_dataset((CLOUDS[[0] * 100], labels), limit=10, stratified=True)
    assert data.labels == [0] * 6 + [1] * 3 + [2] == [labels[index] for index in data.indices]


def test_an_archive_cannot_write_outside_its_folder():
    with zipfile.ZipFile("set.zip", "w") as archive:
        archive.writestr("../../escaped.txt", "1 2 3")
    with pytest.raises(wc.WarpcertError, match="set.zip: .*outside its folder"):
        wc.load_dataset("set.zip")
    assert not list(Path().rglob("escaped.txt"))


@pytest.fixture
def mirror(monkeypatch):
    """The archive, served on loopback. `fault` cuts or alters it."""
    write_shards("source/modelnet40_ply_hdf5_2048")
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for path in Path("source").rglob("*.*"):
            archive.write(path, path.relative_to("source"))

    class Handler(http.server.BaseHTTPRequestHandler):
        content, fault, requests = buffer.getvalue(), None, 0

        def do_GET(self):
            Handler.requests += 1
            self.send_response(404 if self.fault == "gone" else 200)
            self.send_header("Content-Length", str(len(self.content)))
            self.end_headers()
            self.wfile.write({"cut": self.content[:999], "altered": self.content[::-1]}.get(self.fault, self.content))

        def log_message(self, *_): ...

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/modelnet40.zip"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setitem(
            download.DOWNLOADS, "modelnet40", download.Download(url, hashlib.sha256(Handler.content).hexdigest())
        )
        yield Handler
        server.shutdown()


def test_a_named_dataset_downloads_once(mirror, cli):
    assert Path(cli("fetch modelnet40").out.strip()).is_dir()
    assert wc.load_dataset("modelnet40").labels == LABELS and mirror.requests == 1


@pytest.mark.parametrize(
    ("fault", "cause"), [("cut", "IncompleteRead"), ("altered", "checksum is wrong"), ("gone", "404")]
)
def test_a_failed_download_leaves_nothing_and_says_where_to_put_the_file(mirror, cli, fault, cause):
    mirror.fault = fault
    line = cli("fetch modelnet40").error
    assert cause in line and not list(download.cache_folder().iterdir())
    Path(line.rpartition("put it at ")[2]).write_bytes(mirror.content)
    assert wc.load_dataset("modelnet40").labels == LABELS and mirror.requests == 1
