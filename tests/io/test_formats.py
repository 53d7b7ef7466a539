"""Each format marks a mitosis at (20, 40) and, if it can, a look-alike at (60, 10)."""

import json
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image as Pillow

import mitoray
from mitoray import MitorayError
from mitoray.data.discovery import read_folders
from tests.helpers import geojson, lay_out, rectangle


def coco(boxes, **more):
    document = {
        "images": [{"id": 7, "file_name": "a.tiff", "width": 80, "height": 60}],
        "categories": [
            {"id": 1, "name": "mitotic figure"},
            {"id": 2, "name": "not mitotic figure"},
        ],
        "annotations": [
            {"image_id": 7, "category_id": index + 1, "bbox": box}
            for index, box in enumerate(boxes)
        ],
    }
    return json.dumps(document | more)


ASAP = """<ASAP_Annotations><Annotations>
<Annotation Type="Rectangle" PartOfGroup="Mitosis"><Coordinates>
<Coordinate Order="0" X="14,5" Y="35"/><Coordinate Order="2" X="25,5" Y="45"/>
<Coordinate Order="1" X="25,5" Y="35"/><Coordinate Order="3" X="14,5" Y="45"/>
</Coordinates></Annotation>
<Annotation Type="Dot" PartOfGroup="hard negative"><Coordinates>
<Coordinate Order="0" X="60" Y="10"/></Coordinates></Annotation>
</Annotations></ASAP_Annotations>"""
QUPATH = geojson(rectangle("Mitosis", 15, 35, 25, 45), ("Negative", "MultiPoint", [[60, 10, 0]]))
CORNERS = [[15, 35, 25, 45], [55, 5, 65, 15]]
YOLO = "1 0.25 0.666667 0.1 0.1\n\n0\t0,75 0,166667 0,1 0,1\r\n"
FORMATS = {
    "coco": {"set.json": coco([[15, 35, 10, 10], [55, 5, 10, 10]])},
    "midog": {"set.json": coco(CORNERS, info={"description": "MIDOG++"})},
    "corners": {"set.json": coco(CORNERS), "dataset.yaml": "mpp: 0.5\nformat: MIDOG++"},
    "collection": {"a.geojson": "\ufeff" + QUPATH},
    "array": {"a.png.json": json.dumps(json.loads(QUPATH)["features"])},
    "asap": {"a.xml": ASAP},
    "yolo": {"labels/a.txt": YOLO, "data.yaml": "names: [imposter, mitosis]"},
    "labelimg": {"a.txt": YOLO, "classes.txt": "imposter\nmitosis\n"},
    "mitos14": {"m/a_mitosis.csv": "20,40,0.65 \n", "m/a_not_mitosis.csv": "60;10;0,0"},
    "chosen": {"a.xml": ASAP, "a.csv": "x,y", "dataset.yaml": "mpp: 0.5\nformat: asap"},
    "reviewed as json": {"a.csv": "x,y", "reviewed/a.json": QUPATH},
    "reviewed": {"a.csv": "x,y", "reviewed/any/a.geojson": QUPATH},
}
ONLY_MITOSES = {
    "feature": {
        "a.json": json.dumps(json.loads(geojson((None, "Point", [20, 40])))["features"][0])
    },
    "tupac": {"a.csv": "40,20\n", "dataset.yaml": "mpp: 0.5\nformat: TUPAC16"},
    "xy": {"a.csv": "Case 1\n20;40\n", "dataset.yaml": "mpp: 0.5\nformat: xy"},
    "notes": {"a.csv": "x,y\n20,40", "a.txt": "blurred", "a.json": '{"scanner": 2}'},
    "icpr": {"a.csv": ",".join(f"{x},{y}" for x in range(17, 24) for y in range(37, 44))},
}


def marks_px(folder):
    (sample,) = read_folders(folder, None).samples
    return [(2 * points).round(2).tolist() for points in (sample.positives_um, sample.negatives_um)]


@pytest.mark.parametrize("name", FORMATS | ONLY_MITOSES)
def test_every_format_gives_the_same_marks(tmp_path, name):
    lay_out(tmp_path, {"a.png": None} | (FORMATS | ONLY_MITOSES)[name])
    assert marks_px(tmp_path) == [[[20, 40]], [[60, 10]] * (name in FORMATS)]


def test_a_box_over_the_edge_counts_at_the_edge(tmp_path):
    lay_out(tmp_path, {"a.png": None, "set.json": coco([[-8, 35, 4, 45]], info="MIDOG")})
    assert marks_px(tmp_path) == [[[0, 40]], []]


def test_an_empty_tupac_file_means_no_mitoses(tmp_path):
    lay_out(tmp_path, {"a.png": None} | ONLY_MITOSES["tupac"] | {"a.csv": ""})
    assert marks_px(tmp_path) == [[], []]


def test_what_midog_did_not_label_is_left_out_and_what_coco_did_not_is_empty(tmp_path):
    images = [{"id": index, "file_name": f"{name}.png"} for index, name in enumerate("abc", 7)]
    for info, boxes, count in ("MIDOG", CORNERS, 1), ("", [[15, 35, 10, 10]], 2):
        files = {"a.png": None, "b.png": None, "set.json": coco(boxes, info=info, images=images)}
        assert mitoray.inspect(lay_out(tmp_path, files)).images == count


def test_sliderunner_without_its_deleted_rows_or_another_folders_marks(tmp_path):
    with closing(sqlite3.connect(lay_out(tmp_path, {"p1/a.png": None}) / "all.sqlite")) as database:
        database.executescript("""
            CREATE TABLE Slides (uid, filename, directory);
            INSERT INTO Slides VALUES (1, 'a.svs', 'p1'), (2, 'a.svs', 'p2');
            CREATE TABLE Classes (uid, name);
            INSERT INTO Classes VALUES (1, 'Mitose'), (2, 'Hard negative');
            CREATE TABLE Annotations (uid, slide, type, agreedClass, deleted);
            INSERT INTO Annotations VALUES (1, 1, 5, 1, 0), (2, 1, 1, 2, NULL), (3, 1, 1, 1, 1),
                (4, 2, 1, 1, 0);
            CREATE TABLE Annotations_coordinates (uid, annoId, coordinateX, coordinateY, orderIdx);
            INSERT INTO Annotations_coordinates
            VALUES (1, 1, 15, 35, 1), (2, 1, 25, 45, 2), (3, 2, 60, 10, 1), (4, 3, 5, 5, 1),
                (5, 4, 70, 50, 1);""")
    assert marks_px(tmp_path) == [[[20, 40]], [[60, 10]]]


@pytest.mark.parametrize(
    ("name", "mode", "value"),
    [
        ("a_mask.png", "L", 1),
        ("masks/a.tif", "RGB", 255),
        ("Masks/a.png", "P", 3),
        ("a-mask.png", "RGBA", 9),
    ],
)
def test_a_mask_gives_its_blobs_with_their_outlines(tmp_path, name, mode, value):
    ys, xs = np.indices((60, 80)) + 0.5
    blob = Pillow.fromarray(np.uint8(value) * (np.hypot(xs - 20, ys - 40) < 7))
    (lay_out(tmp_path, {"a.png": None}) / name).parent.mkdir(exist_ok=True)
    blob.convert(mode).save(tmp_path / name)
    assert marks_px(tmp_path) == [[[20, 40]], []]
    (outline,) = read_folders(tmp_path, None).samples[0].outlines_um
    assert np.hypot(*(outline - (10, 20)).T) == pytest.approx(3.2, abs=0.4)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.csv": "40,20"}, "format: tupac"),
        (ONLY_MITOSES["tupac"] | {"a.csv": "#N/A,20\n1,2"}, "line 1: '#N/A' is not a coordinate"),
        ({"set.json": coco(CORNERS)}, "could be x, y, width and height, or two corners"),
        ({"a.geojson": QUPATH[:-9]}, "not valid JSON"),
        (
            {"a.geojson": QUPATH.replace('"id"', '"_"')[:-1] + ', "mitoray": {}}'},
            "model's detections",
        ),
        (
            {"a.geojson": geojson((None, "Point", [1, 1]), ("mitosis", "Point", [9, 9]))},
            "'unclassified'",
        ),
        ({"a.geojson": geojson(rectangle(None, -200, 0, 250, 60))}, "is not one cell"),
        ({"labels/a.txt": "0 0.5 0.5 0.1 0.1"}, "the label '0' is unknown"),
        ({"labels/a.txt": "0 20 40 10 10"}, "line 1: is not a YOLO label"),
        ({"labels/a.txt": "0 0.5 0.5 0.1 0.1 0.93"}, "no confidence"),
        ({"a_mitosis.csv": "1,2,0,65"}, "line 1: is not x,y,confidence"),
        ({"a_not_mitosis.csv": "1,2,0"}, r"a_mitosis\.csv"),
        ({"a_mask.png": None}, "mostly non-zero"),
        ({"a_mask.jpg": None}, "JPEG speckles"),
        ({"all.sqlite": "junk"}, "not a SlideRunner database"),
    ],
)
def test_what_is_unclear_is_named(tmp_path, files, cause):
    with pytest.raises(MitorayError, match=cause):
        mitoray.inspect(lay_out(tmp_path, {"a.png": None} | files))


def test_marks_are_drawn_where_they_are_and_the_pictures_are_no_input(tmp_path):
    lay_out(tmp_path, FORMATS["asap"])
    Pillow.new("RGB", (80, 60), "white").save(tmp_path / "a.png")
    mitoray.inspect(tmp_path, draw=tmp_path)
    red = np.asarray(Pillow.open(tmp_path / "a.overview.jpg"))[..., 0]
    assert red[40, 38] < 190 < min(red[40, 20], red[38, 58])
    assert mitoray.inspect(tmp_path).images == 1


SCRAPS = [
    "",
    "-",
    "null",
    "NaN",
    "1e999",
    "[]",
    "{}",
    '"',
    ",",
    "\n",
    "\0",
    "[[[",
    "9" * 400,
    "é",
    "0",
]


@settings(max_examples=600)
@given(
    st.sampled_from(list((FORMATS | ONLY_MITOSES).values())),
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), st.sampled_from(SCRAPS)), max_size=3),
    st.integers(0, 2),
)
def test_a_mangled_file_gives_marks_inside_the_image_or_a_message(files, cuts, which):
    name = list(files)[which % len(files)]
    text = files[name]
    for share, length, scrap in cuts:
        at = int(share * len(text))
        text = text[:at] + scrap + text[at + length :]
    with tempfile.TemporaryDirectory() as folder, suppress(MitorayError):
        lay_out(Path(folder), {"a.png": None} | files | {name: text})
        for sample in read_folders(folder, None).samples:
            assert (
                (sample.positives_um >= 0)
                & (sample.positives_um <= np.multiply(sample.size_px, sample.mpp))
            ).all()


def leaves(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from leaves(value[key], (*path, key))


@pytest.mark.parametrize("name", ["coco", "array"])
def test_a_wrong_value_anywhere_in_json_gives_marks_or_a_message(tmp_path, name):
    ((file, text),) = FORMATS[name].items()
    lay_out(tmp_path, {"a.png": None})
    refused = 0
    for *above, key in list(leaves(json.loads(text)))[1:]:
        for wrong in None, "x", [], {}, float("nan"), [[1]]:
            document = holder = json.loads(text)
            for step in above:
                holder = holder[step]
            holder[key] = wrong
            (tmp_path / file).write_text(json.dumps(document))
            try:
                assert np.isfinite(read_folders(tmp_path, None).samples[0].positives_um).all()
            except MitorayError:
                refused += 1
    assert refused > 100
