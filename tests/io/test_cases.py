import pytest

from mitoray.data.discovery import read_folders
from mitoray.errors import MitorayError
from mitoray.evaluation.groups import assign_groups
from tests.helpers import lay_out

FIELDS = {"p1/a.png": None, "p1/a.csv": "x,y\n5,5", "p2/b.png": None, "p2/b.csv": "x,y"}


def groups(*folders, by="tumour"):
    samples = read_folders(folders, None).samples
    return list(assign_groups(samples, folders, by).values())


@pytest.mark.parametrize(
    "table",
    [
        "case,tumour\np1,breast\np2,lung\n",
        "\ufeffcase,tumour\r\np1,breast\r\np2,lung\r\n",
        "Tumour;CASE;note\nbreast;P1;a, b\nlung;P2\n",
        "case\ttumour\t\t\n\t\t\t\np1\t breast \t\t\n\np2\tlung\n",
        "Case\nOur study, by case\n\n,case,tumour\n,p1,breast\n,p2,lung\n,p3,\n",
        'case,note,tumour\np1,"one,\ntwo",breast\ncase,note,tumour\np2,,lung\np1,,Breast\n',
    ],
)
def test_a_table_is_read_as_people_save_it(tmp_path, table):
    assert groups(lay_out(tmp_path, FIELDS | {"Cases.CSV": table})) == ["breast", "lung"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (None, "is not there.*header 'case,tumour'"),
        ("", "no header that names the column 'case'"),
        ("patient,tumour\np1,a\np2,b", "no header that names the column 'case'"),
        ("case;tumor;scanner\np1;a;b", "no column 'tumour'.*'case', 'tumor', 'scanner'"),
        ("case,tumour,Tumour\np1,a,b", "2 columns named 'tumour'"),
        ("case,tumour\np1,a", "no row for the case 'p2'. Add one"),
        ("case,tumour\np1,a\np2", "'p2' has nothing under 'tumour'"),
        ("case,tumour\np1,a\np2,b\np1,c", "line 4: the case 'p1' has 'c'.*'a' in an earlier"),
        ("case,tumour\np1,breast, ductal\np2,b", "line 2: has more cells.*quotes"),
    ],
)
def test_a_fault_names_the_file_and_the_cause(tmp_path, table, message):
    lay_out(tmp_path, FIELDS | ({} if table is None else {"cases.csv": table}))
    with pytest.raises(MitorayError, match=rf"cases\.csv.*{message}"):
        groups(tmp_path)


def test_zeros_that_a_spreadsheet_dropped_are_named(tmp_path):
    lay_out(tmp_path, {"007/a.png": None, "007/a.csv": "x,y", "cases.csv": "case,tumour\n7,a"})
    with pytest.raises(MitorayError, match="If '7' is that case, restore the zeros"):
        groups(tmp_path)


def test_images_without_a_case_go_by_their_names(tmp_path):
    files = {"a.png": None, "a.csv": "x,y", "b.png": None, "b.csv": "x,y"}
    lay_out(tmp_path, files | {"cases.csv": "case,tumour\na,breast\nB.png,lung"})
    assert groups(tmp_path) == ["breast", "lung"]


def test_each_folder_has_its_own_table_and_spellings_are_joined(tmp_path):
    first = lay_out(tmp_path / "a", FIELDS | {"cases.csv": "case,tumour\np1,Lung\np2,skin"})
    second = lay_out(tmp_path / "b", FIELDS | {"cases.csv": "case,tumour\np1,bone\np2,lung"})
    assert groups(first, second) == ["Lung", "skin", "bone", "Lung"]


@pytest.mark.parametrize("table", [b"case,image,x,y\np1,a.png,9,9\n", b"case,lab\np1,K\xf6ln\n"])
def test_the_table_is_not_taken_for_annotations(tmp_path, table):
    (lay_out(tmp_path, FIELDS) / "cases.csv").write_bytes(table)
    assert [len(field.cells) for field in read_folders(tmp_path, None).samples] == [1, 0]


def test_the_table_is_not_blamed_for_missing_annotations(tmp_path):
    lay_out(tmp_path, {"a.png": None, "cases.csv": "case,tumour\na,lung"})
    with pytest.raises(MitorayError, match=r"a\.png: has no annotations"):
        read_folders(tmp_path, None)


def test_an_image_named_cases_keeps_its_annotations(tmp_path):
    lay_out(tmp_path, {"cases.png": None, "cases.csv": "x,y\n5,5"})
    assert len(read_folders(tmp_path, None).samples[0].cells) == 1
