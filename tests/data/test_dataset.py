import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mitoray
from mitoray import MitorayError
from mitoray.data.discovery import read_dataset, read_folders
from mitoray.data.samples import Field, LabelledCell, Patch, count_positives
from mitoray.data.splits import deal_folds
from mitoray.io.folder_settings import Folder
from tests.helpers import lay_out, write_patches

VOC = """<annotation><filename>other.png</filename><size><width>{}</width><height>60</height></size>
<object><name>Mitotic_Figure</name>
<bndbox><xmin>10</xmin><ymin>20</ymin><xmax>30</xmax><ymax>60</ymax></bndbox></object>
<object><name>not mitosis</name>
<bndbox><xmin>0</xmin><ymin>0</ymin><xmax>8</xmax><ymax>4</ymax></bndbox></object></annotation>"""


@pytest.mark.parametrize(
    ("image", "marks"), [("a.PNG", "a.xml"), ("JPEGImages/a.jpg", "Annotations/A.XML")]
)
def test_voc_boxes_become_points_in_micrometres(tmp_path, image, marks):
    files = {image: None, marks: VOC.format(81), "._a.png": "", "Thumbs.db": ""}
    (sample,) = read_folders(lay_out(tmp_path, files), None).samples
    assert (sample.positives_um.tolist(), sample.negatives_um.tolist()) == ([[10, 20]], [[2, 1]])
    assert sample.is_own_case


def test_one_table_serves_all_images_and_subfolders_are_cases(tmp_path):
    table = "image,x,y\np1\\a.png,2,4\np1/a,26,28\np2/a.png,,\nB.tif,1,1\n"
    files = {"p1/a.png": None, "p2/a.png": None, "p2/b.png": None, "all.csv": table}
    summary = mitoray.inspect(lay_out(tmp_path, files | {"patients.csv": "id,age\n"}))
    assert [(c.case, c.images, c.mitoses) for c in summary.by_case] == [("p1", 1, 2), ("p2", 2, 1)]
    assert summary.area_mm2 == pytest.approx(3 * 40 * 30 / 1e6, abs=1e-4)


def test_the_flag_overrules_the_folder_and_a_pattern_overrules_subfolders(tmp_path):
    files = {"d/k7_a.png": None, "d/k7_a.csv": "x,y\n4,4", "dataset.yaml": "MPP: 0,5\ncase: (.+)_"}
    (sample,) = read_folders(lay_out(tmp_path, files), 0.25).samples
    assert (sample.case, sample.positives_um.tolist()) == ("k7", [[1, 1]])


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"b.png": None}, r"b\.png: has no annotations"),
        ({"b.png": "junk", "b.csv": "x,y"}, r"b\.png: cannot be read"),
        ({"b.svs": "", "b.csv": "x,y"}, r"b\.svs: .*OpenSlide does not know"),
        ({"dataset.yaml": ""}, "resolution is unknown"),
        ({"dataset.yaml": "mpp: 40"}, "outside"),
        ({"dataset.yaml": "mmp: 0.5"}, "unknown key 'mmp'. Did you mean 'mpp'"),
        ({"dataset.yaml": "mpp: 0.5\ncase: '('"}, "not a regular expression"),
        ({"dataset.yaml": "mpp: 0.5\ncase: 'z'"}, "does not fit the case pattern"),
        ({"dataset.yaml": "mpp: 0.5\npositive: a\nnegative: A"}, "both positive and negative"),
        ({"a.csv": "x,y,label\n1,1,mitosis\n2,2,debris"}, "'debris' .* is unknown.*'mitosis'"),
        ({"a.csv": "x,y\n10,70"}, "lies outside a.png"),
        ({"a.xml": VOC.format(80)}, "annotated in both"),
        ({"b.png": None, "b.xml": VOC.format(160)}, "was drawn on an image of"),
        ({"b.png": None, "b.xml": "<svg/>"}, "b.xml: is XML of none of"),
        ({"a.jpg": None}, "same name"),
        ({"b.png": None, "all.csv": "image,x,y\ngone,1,1"}, "none of its images is here.*'gone'"),
        ({"dataset.yaml": "mpp: 0.5\nMPP: 0.25"}, "'MPP' is given a second time in line 2"),
        ({"dataset.yaml.txt": "mpp: 0.25"}, "has dataset.yaml.txt beside it"),
        ({"b.png": None, "b.qpdata": "\0"}, "b.qpdata: is of no format"),
        ({"lab2/dataset.yaml": "mpp: 0.25"}, "settings of its own"),
    ],
)
def test_a_fault_is_named_in_one_line(tmp_path, files, cause):
    lay_out(tmp_path, {"a.png": None, "a.csv": "x,y\n1,1"} | files)
    with pytest.raises(MitorayError, match=cause) as caught:
        mitoray.inspect(tmp_path)
    assert "\n" not in str(caught.value)


def test_a_copy_of_an_image_counts_once_and_is_no_data_if_it_disagrees(tmp_path):
    lay_out(tmp_path, {"a.png": None, "a.csv": "x,y\n1,1", "b.csv": "x,y\n1,1"})
    shutil.copy(tmp_path / "a.png", tmp_path / "b.png")
    assert mitoray.inspect(tmp_path).mitoses == 1
    (tmp_path / "b.csv").write_text("x,y")
    with pytest.raises(MitorayError, match="copy of"):
        mitoray.inspect(tmp_path)


def test_copies_with_opposite_labels_are_left_out_and_named(tmp_path, caplog):
    lay_out(tmp_path, {"mitosis/a.png": None, "mitosis/b.png": None, "negative/c.png": None})
    shutil.copy(tmp_path / "mitosis/a.png", tmp_path / "negative/d.png")
    assert [s.path.stem for s in read_folders(tmp_path, None).samples] == ["b", "c"]
    assert "d.png: is a copy of" in caplog.text


def test_split_folders_are_no_cases_and_roboflows_copies_are_one(tmp_path, caplog):
    names = "train/p1/a", "Valid/p1/a", "test/p2/a", f"train/x.rf.{1:032x}", f"test/x.rf.{2:032x}"
    files = {name + end: text for name in names for end, text in ((".png", None), (".csv", "x,y"))}
    summary = mitoray.inspect(lay_out(tmp_path, files))
    assert [(c.case, c.images) for c in summary.by_case] == [("p1", 2), ("p2", 1), ("x", 2)]
    assert "Valid, test, train are no cases" in caplog.text


def test_patches_in_split_folders_keep_their_classes(tmp_path):
    lay_out(tmp_path, {"train/mitosis/a.png": None, "val/negative/a.png": None})
    summary = mitoray.inspect(tmp_path)
    assert (summary.patches, summary.mitoses, summary.cases) == (2, 1, 2)


@pytest.mark.parametrize(
    "text", ["x,y,x\n1,2,3", "patient;x;y\np1;1.234;n/a", "image,x,y\nother.png,1,1", "K\xf6ln"]
)
def test_an_unrelated_table_stops_nothing_and_is_named(tmp_path, text, caplog):
    lay_out(tmp_path, {"a.png": None, "a.csv": "x,y\n9,9"})
    (tmp_path / "study.csv").write_bytes(text.encode("latin-1"))
    assert mitoray.inspect(tmp_path).mitoses == 1
    assert "study.csv" in caplog.text


def test_a_namesake_in_an_absent_folder_lends_no_marks(tmp_path):
    table = "image,x,y\np1/01.png,9,9\np2/01.png,30,30\np2/01.png,50,50"
    assert mitoray.inspect(lay_out(tmp_path, {"p1/01.png": None, "all.csv": table})).mitoses == 1
    (tmp_path / "p1").rename(tmp_path / "p3")
    with pytest.raises(MitorayError, match="could both be"):
        mitoray.inspect(tmp_path)


def test_class_folders_are_patches(patches):
    summary = mitoray.inspect(patches)
    assert (summary.patches, summary.cases, summary.mitoses, summary.lookalikes) == (84, 6, 36, 48)


def test_folders_with_other_positive_labels_need_the_configuration(tmp_path, fields):
    other = write_patches(tmp_path, [0], ("atypical", "normal"))
    (other / "dataset.yaml").write_text("mpp: 0.25\npositive: [atypical]\nnegative: [normal]")
    with pytest.raises(MitorayError, match=r"positive labels .* differ"):
        mitoray.inspect([fields, other])
    settled = Folder(path=other, positive=("normal", "atypical"), negative=())
    data = read_dataset([settled, Folder(path=fields)])
    assert data.positive == ("mitosis",)
    assert count_positives(data.samples) == mitoray.inspect(fields).mitoses + 14


@given(
    st.lists(st.tuples(st.sampled_from("abcdefgh"), st.integers(0, 9)), min_size=1),
    st.integers(2, 6),
    st.integers(0, 99),
)
def test_each_case_is_in_one_fold_and_each_fold_has_a_mitosis(images, count, seed):
    cases, mitoses = zip(*images, strict=True)
    folds = deal_folds(cases, mitoses, count, seed)
    assert sorted(case for fold in folds for case in fold) == sorted(set(cases))
    positive = {case for case, number in images if number}
    assert len(folds) == max(1, min(count, len(positive)))
    assert not positive or all(set(fold) & positive for fold in folds)


def test_one_flag_does_not_silently_rescale_another_scanners_folder(tmp_path, fields):
    lay_out(tmp_path, {"a.png": None, "a.csv": "x,y", "dataset.yaml": ""})
    assert mitoray.inspect([tmp_path, fields], mpp=0.25).mpp == [0.25]
    with pytest.raises(MitorayError, match="would apply to every folder"):
        mitoray.inspect([tmp_path, fields], mpp=0.5)


@pytest.mark.parametrize(
    "text",
    [
        "10,10,14,10,14,15,10,15,12,12.5\n\n30,30,32,30,34,30,32,32,32,28,32,30,,\n",
        "Outlines\n10;10;14;10;14;15;10;15;12;12,5;;\n30;30;32;30;34;30;32;32;32;28;32;30",
    ],
)
def test_each_headerless_row_of_points_is_one_mitosis(tmp_path, text):
    (sample,) = read_folders(lay_out(tmp_path, {"a.png": None, "a.csv": text}), None).samples
    assert sample.positives_um.tolist() == [[6, 6.25], [16, 15]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,,4,,6,7,8,9,10,11,12", "not a coordinate"),
        ("10,20\n30,40", "no header"),
        ("1,2,3,4,5,6,7,8,9,10,11", "line 1: is not the outline"),
    ],
)
def test_other_headerless_rows_are_not_guessed_at(tmp_path, text, message):
    with pytest.raises(MitorayError, match=message):
        read_folders(lay_out(tmp_path, {"a.png": None, "a.csv": text}), None)


def test_fields_and_patches_are_types_that_keep_their_labels(tmp_path):
    table = "x,y,label\n2,4,Prophase\n26,28,debris"
    settings = "mpp: 0.5\npositive: [prophase]\nnegative: [debris]"
    lay_out(tmp_path / "a", {"a.png": None, "a.csv": table, "dataset.yaml": settings})
    lay_out(tmp_path / "b", {"debris/b.png": None, "dataset.yaml": settings})
    field, patch = read_folders([tmp_path / "a", tmp_path / "b"], None).samples
    assert (type(field), type(patch)) == (Field, Patch)
    assert field.cells == (
        LabelledCell(1, 2, "Prophase", True),
        LabelledCell(13, 14, "debris", False),
    )
    assert patch.cells == (LabelledCell(20, 15, "debris", False),)
