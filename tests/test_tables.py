import csv
import random
from pathlib import Path

import numpy as np
import pytest

import warpcert as wc
from tests.helpers import SHARED, needs_shared
from warpcert.data.files import read_scan
from warpcert.data.formats import tables

POINTS = np.round(np.random.default_rng(0).uniform(-50, 50, (20, 3)), 2)


def rows(pattern, decimal="."):
    """`n` counts from 0, `m` from 1, `gap` skips numbers, and `shuffled` is out of order."""
    lines = []
    for n, point in enumerate(POINTS):
        values = [f"{value:.2f}".replace(".", decimal) for value in point]
        lines.append(pattern.format(*values, n=n, m=n + 1, gap=100 + n * n, shuffled=n * 7 % 20) + "\n")
    return "".join(lines)


def read(name, text, columns=None):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_scan(Path(name), columns=columns).vertices


READ = {
    "commas.CSV": rows("{},{},{}"),
    "commas and spaces.csv": rows("{}, {}, {}"),
    "semicolons.csv": rows("{};{};{};"),
    "tabs.tsv": rows("{}\t{}\t{}"),
    "aligned.txt": rows("  {:>9} {:>9} {:>9} "),
    "decimal commas.csv": "x;y;z\n" + rows("{};{};{}", ","),
    "decimal commas, spaces.txt": rows("{} {} {}", ","),
    "decimal commas, quoted.csv": rows('"{}","{}","{}"', ","),
    "title and header.csv": "Scan 7 of 12, taken 2021\n\nX,Y,Z\n" + rows("{},{},{}"),
    "title.csv": "The old chair\n\n" + rows("{},{},{}"),
    "units.csv": "x,y,z\nm,m,m\n" + rows("{},{},{}"),
    "count.pts": "20\n" + rows("{} {} {} -7 255 0 0"),
    "two counts.pts": "12\n" + rows("{} {} {}").replace("\n", "\r", 11).replace("\n", "\n8\n", 1),
    "comments.txt": "# a scan\n// made by hand\n" + rows("{} {} {} # point {n}") + "# end\n",
    "byte-order mark and CRLF.csv": "\ufeffx,y,z\r\n" + rows("{},{},{}\r"),
    "blank rows.csv": "\n,,\n" + rows("{},{},{}\n,,\n"),
    "intensity.xyz": rows("{} {} {} 0.5"),
    "colours.txt": rows("{} {} {} {n} 0 255"),
    "normals.txt": rows("{},{},{},0.6,0,-0.8"),
    "another order.csv": "id,nx,Z (m),X (m),name,Y (m)\n" + rows('{n},0.5,{2},{0},"a, b",{1}'),
    "errors first.csv": "x_error,y_error,z_error,x,y,z\n" + rows("0.1,0.1,0.2,{},{},{}"),
    "commented header.txt": "//z x y\n" + rows("{2} {0} {1}"),
    "numpy header.txt": "# id, y, x, z\n" + rows("{n} {1} {0} {2}"),
    "CloudCompare.asc": "//X Y Z Scalar field\n20\n" + rows("{} {} {} 0.5"),
    "ParaView.csv": '"id","Points:0","Points:1","Points:2"\n' + rows("{n},{},{},{}"),
    "survey.tsv": "Point\tNorthing\tEasting\tElev\n" + rows("{gap}\t{1}\t{0}\t{2}"),
    "PNEZD.txt": "P N E Z D\n" + rows("{gap} {1} {0} {2} TREE").replace("TREE", "IRON PIN", 3),
    "names.csv": "name,x,y,z\n" + rows("Pole #{n},{},{},{}"),
    "inches.csv": "x,y,z,name\n" + rows('{},{},{},"12 OAK'),
    "dates.txt": rows("2024-01-02 10:00:{n:02} {} {} {}"),
    "logger.txt": "date time x y z i\n" + rows("2024-01-02 10:00:{n:02} {} {} {} 7"),
    "pandas.csv": ",0,1,2\n" + rows("{n},{},{},{}"),
    "pandas, no index.csv": "0,1,2\n" + rows("{},{},{}"),
    "R.csv": '"","x","y","z"\n' + rows('"{m}",{},{},{}'),
    "optional text.txt": "P N E Z D\n" + rows("{gap} {1} {0} {2} TREE").replace(" TREE", "", 1),
}
#: Each with the cause, and the `columns` that read it.
AMBIGUOUS = {
    "ids.csv": (rows("{gap},{},{},{}"), "4 numeric columns.*1='100'", "2,3,4"),
    "ids.xyz": (rows("{shuffled} {} {} {}"), "an id or a time", [2, 3, 4]),
    "times.xyz": (rows("{gap}.25 {} {} {}"), "an id or a time", "2,3,4"),
    "rows and columns.xyz": (rows("{shuffled} {n} {} {} {} 9 9 9"), "an id or a time", "3,4,5"),
    "intensity.csv": (rows("{},{},{},0.5"), "4 numeric columns", "1,2,3"),
    "degrees.csv": ("lat,lon,alt\n" + rows("{1},{0},{2}"), "1='lat'", "lon,lat,alt"),
    "degrees.xyz": ("# lat lon alt\n" + rows("{1} {0} {2}"), "1='lat'", "2,1,3"),
    "German.csv": ("Hoch;Rechts;Höhe\n" + rows("{1};{0};{2}"), "does not name x, y and z", "rechts, hoch, höhe"),
    "German.txt": ("# Hoch Rechts Höhe\n" + rows("{1} {0} {2}"), "does not name x, y and z", "2,1,3"),
    "flat.csv": ("x,y,intensity\n" + rows("{},{},{}"), "does not name x, y and z", "x,y,intensity"),
    "twice.csv": ("X,x,y,z\n" + rows("{n},{},{},{}"), "once each", "x,y,z"),
    "spaced names.txt": ("Point ID X Y Z GPS Time\n" + rows("{n} {} {} {} 5.0"), "does not line up", "2,3,4"),
    "spaced texts.txt": ("Point ID X Y Z i D\n" + rows("{n} {} {} {} 5 IRON PIN"), "does not line up", "2,3,4"),
    "R.txt": ('"x" "y" "z"\n' + rows('"{m}" {} {} {}'), "does not line up", "2,3,4"),
    "R matrix.csv": ('"","V1","V2","V3"\n' + rows('"{m}",{},{},{}'), "does not name x, y and z", "V1,V2,V3"),
    "short header.txt": ("x y z\n" + rows("{gap} {} {} {}"), "does not line up", "2,3,4"),
}
REFUSED = {
    "words.txt": ("hello\nworld\n", "no row has three"),
    "gap.csv": ("1,2,3\n4,,6\n7,8,9\n", "line 2, '4,,6', lacks a value for y"),
    "first.csv": ("1,2\n4,5,6\n7,8,9\n", "line 1.*lacks a number"),
    "word.csv": ("n/a,2,3\n4,5,6\n7,8,9\n", "line 1.*lacks a number"),
    "blank.csv": (",2.5,3.5,100\n4.5,5.5,6.5,101\n", "line 1.*lacks a value"),
    "under header.csv": ("name,x,y,z\na,1.5,,\nb,4,5,6\n", "line 2.*lacks a number"),
    "cell.csv": ("1,2,3\n#DIV/0!,5,6\n7,8,9\n", "line 2.*spreadsheet error"),
    "hash name.csv": ("name,x,y,z\n#1,1,2,3\nb,4,5,6\n", "line 2.*a comment, a point"),
    "shifted.xyz": ("1 2 3 9\n4 6 9\n7 8 9 9\n", "line 2.*does not have the 4 values"),
    "split number.csv": ("x,y,z\n1.5,2,3\n1,200.5,5,6\n", "line 3.*does not have the 3 values"),
    "shifted text.txt": ("P x y z i D\n1 1 2 3 9 OAK\n2 4 6 9 IRON PIN\n", "line 3.*does not have the 6 values"),
    "short.pts": ("5\n1 2 3\n4 5 6\n", "says 5 points"),
    "wide.csv": ("1,2,3\n4,5,6\n".encode("utf-16"), "UTF-8"),
    "thousands.tsv": ("x\ty\tz\n377\t264\t640\n1,377\t264\t640\n", "line 3.*1,377, which could be"),
    "thousands.csv": ("x;y;z\n377;264;640\n1.377;264;640\n", "line 3.*1.377, which could be"),
    "both marks.csv": ('x,y,z\n"1,200.5","1,300.5",1.5\n900.5,800.5,3.5\n', "line 2.*thousands"),
    "mixed marks.tsv": ("0.5\t2\t3\n1,377\t5\t6\n", "line 2.*thousands"),
    "total.csv": ("name,x,y,z\na,1.5,2,3\nb,4,5.5,6\nTotal,5.5,7.5,9\n", "line 4.*summary"),
    "maximum.csv": (rows("p,{},{},{}") + "Maximum,50,50,50\n", "line 21.*summary"),
    "sum.csv": (rows("{},{},{}") + ",".join(f"{value:.2f}" for value in POINTS.sum(0)), "sum or the mean"),
    "mean.csv": (rows("p,{},{},{}") + "Mittel," + ",".join(map(str, POINTS.mean(0))), "sum or the mean"),
    "id, x and y.csv": (rows("{gap},{},{}"), "an id or a time"),
    "pandas.csv": ("0,1,2\n377,-264,640\n315,-1071,362\n", "a header or a point"),
    "pandas, named index.csv": ("name,0,1,2\n" + rows("p,{},{},{}"), "a header or a point"),
    "first cell.csv": ("x,y,z\n#DIV/0!,5,6\n7,8,9\n", "line 2.*spreadsheet error"),
    "transposed.xyz": ("0.5 1 2 7 3\n1 1.5 2 9 1\n0.2 3 3 3 8\n", "a point to a column"),
    "raster.asc": ("ncols 3\nnrows 2\ncellsize 1\n1 2 3\n4 5 6\n", "raster"),
}


@pytest.mark.parametrize("name", READ)
def test_a_table_reads_the_same_however_it_was_saved(name):
    np.testing.assert_array_equal(read(name, READ[name]), POINTS)


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_an_ambiguous_table_is_refused_until_its_columns_are_chosen(name):
    text, cause, columns = AMBIGUOUS[name]
    with pytest.raises(wc.WarpcertError, match=f"^{name}: .*{cause}.*--columns"):
        read(name, text)
    np.testing.assert_array_equal(read(name, text, columns), POINTS)


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_table_gets_one_line_with_the_cause(name):
    text, cause = REFUSED[name]
    with pytest.raises(wc.WarpcertError, match=f"^{name}: .*{cause}[^\n]*$"):
        read(name, text)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [("x,y", "three"), ("1,1,2", "different"), ("0,1,2", "from 1"), ("x,y,w", "'w'.*3='z'"), ("x,1,z", "twice")],
)
def test_bad_columns_are_refused(columns, cause):
    with pytest.raises(wc.WarpcertError, match=f"--columns .*{cause}"):
        read("scan.csv", "x,y,z\n" + rows("{},{},{}"), columns)


def test_first_rows_that_look_like_headers_are_kept():
    assert read("a.xyz", "0 1 2\n0.5 1 2\n1 1.5 2\n").tolist() == [[0, 1, 2], [0.5, 1, 2], [1, 1.5, 2]]
    assert read("a.txt", "0, 0, 0\n0.5, 1.5, 2.5\n").tolist() == [[0, 0, 0], [0.5, 1.5, 2.5]]
    np.testing.assert_array_equal(read("a.csv", "x,y,z\nNA,NA,NA\n1,2,3\n"), [[np.nan] * 3, [1, 2, 3]])


def test_a_fault_far_down_is_found_with_its_line(monkeypatch):
    monkeypatch.setattr(tables, "_BLOCK_BYTES", 500)
    whole = "x\ty\tz\n" + "7\t8\t9\n" * 1000
    assert read("a.tsv", whole + "# a remark\n1\t2\t3\n")[-2:].tolist() == [[7, 8, 9], [1, 2, 3]]
    for last in ("1.377\t2\t3\n", "1,377\t2\t3\n", "1\t2\n", "1\t2\t3\t4\n"):
        with pytest.raises(wc.WarpcertError, match="line 1002"):
            read("a.tsv", whole + last)


def random_table(pick):
    """A file's name and text, and the points in it."""
    count, decimals = pick.choice([5, 12, 40, 300]), pick.choice([0, 1, 2, 3, 3, 6])
    generator = np.random.default_rng(pick.getrandbits(32))
    offset = pick.choice([(0, 0, 0), (0, 0, 0), (1500, 2500, 100), (665187, 5648349, 241)])
    points = np.round(generator.normal(size=(count, 3)) * pick.choice([3, 40, 2000]) + offset, decimals)
    separator, grouping = pick.choice([",", ", ", ";", "\t", " ", "  ", "|"]), pick.choice(["", "", "", ","])
    marks = str.maketrans(",.", pick.choice([",.", ",.", ".,"]))
    has_header = pick.random() < 0.6
    if grouping and not decimals and marks[ord(",")] == ord(".") and separator not in (";", "\t"):
        grouping = ""  # Nothing tells such a 1.377 from the usual one.

    def spelled(values):
        return [f"{value:{grouping}.{decimals}f}".translate(marks) for value in values]

    names = pick.choice(["x y z", "X Y Z", "E N Z", "Easting Northing Elev", "pos_x pos_y pos_z", "east north up"])
    axes = [(name, spelled(values)) for name, values in zip(names.split(), points.T)]
    extras = [
        (pick.choice(["id", "Point ID"]), [str(number) for number in np.cumsum(generator.integers(1, 4, count))]),
        ("id", [str(number) for number in generator.permutation(count)]),
        (pick.choice(["time", "GPS Time"]), [f"{1690000000 + row / 100:.2f}" for row in range(count)]),
        ("stamp", [f"2024-01-02T10:00:{row % 60:02}" for row in range(count)]),
        ("name", [pick.choice(["TREE", "IRON PIN", "Pole #4", "a, b"]) for _ in range(count)]),
    ]
    intensity = ("intensity", [str(value) for value in generator.integers(0, 255, count)])
    before, after = pick.sample(extras, pick.choice([0, 0, 1, 2])), pick.sample([*extras, intensity], pick.randrange(3))
    table = [*before, *(pick.sample(axes, 3) if has_header else axes), *after]
    quote_all = pick.random() < 0.1

    def line(cells):
        needs_quotes = [quote_all or (separator[0] == "," and "," in cell) for cell in cells]
        return separator.join(f'"{cell}"' if quoted else cell for cell, quoted in zip(cells, needs_quotes))

    lines = [line(cells) for cells in zip(*(cells for _, cells in table))]
    if pick.random() < 0.2:
        lines.insert(pick.randrange(count), pick.choice(["", "# a remark", "// 2 more"]))
    if has_header:
        lines.insert(0, pick.choice(["", "", "# ", "//"]) + line([name for name, _ in table]))
    lines[:0] = pick.choice([[], [], ["Survey"], ["# exported by a scanner"], [str(count)], ["Job 12 of 2024", ""]])
    text = pick.choice(["", "\ufeff"]) + pick.choice(["\n", "\r\n"]).join(lines) + pick.choice(["", "\n"])
    return "scan" + pick.choice([".csv", ".txt", ".xyz", ".asc"]), text, points


def test_a_random_table_gives_its_points_or_a_refusal_and_never_other_points():
    tables_read = 0
    for seed in range(600):
        name, text, points = random_table(random.Random(seed))
        try:
            found = read(name, text)
        except wc.WarpcertError as error:
            assert "damaged" not in str(error), f"seed {seed}"
            continue
        np.testing.assert_allclose(found, points, rtol=1e-12, err_msg=f"seed {seed}")
        tables_read += 1
    assert tables_read > 250


@needs_shared
def test_each_file_that_was_once_misread_has_its_expected_result():
    folder = SHARED / "inputs"
    points = np.loadtxt(folder / "points.txt")
    sizes = {"commaspace_first_int.txt": 21, "first012.xyz": 4, "nusc_pos20.pcd.bin": 20, "organised_zero.pcd": 20}
    sizes |= {"grid_intensity.xyz": 192, "scale_1e200.xyz": 8}
    areas = {"negative.obj": 1, "relative_quads.obj": 2, "bom.obj": 0.5, "tabs.obj": 1, "mixed_bin.ply": 22}
    areas |= {"pentagon.off": 5}
    for row in csv.DictReader((folder / "EXPECTED.tsv").read_text().splitlines(), delimiter="\t"):
        name = row["file"]
        try:
            scan, cloud = read_scan(folder / name), wc.load_cloud(folder / name)
        except wc.WarpcertError as error:
            assert row["must"] != "read" and "damaged" not in str(error), name
            continue
        assert row["must"] != "refuse" and float(cloud.points.norm(dim=1).max()) == pytest.approx(1), name
        if name in areas:
            a, b, c = scan.vertices[scan.faces.T]
            assert np.linalg.norm(np.cross(b - a, c - a), axis=1).sum() / 2 == pytest.approx(areas[name]), name
        elif name in sizes:
            assert len(cloud.points) == sizes[name], name
        else:
            np.testing.assert_allclose(scan.vertices, points, atol=1e-6, err_msg=name)
