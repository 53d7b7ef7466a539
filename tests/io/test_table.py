import pytest
from hypothesis import given
from hypothesis import strategies as st

from mitoray import MitorayError
from mitoray.io.classing import Classer
from mitoray.io.folder_settings import FolderSettings
from mitoray.io.formats.registry import read_listing
from mitoray.io.labels import Vocabulary
from mitoray.io.marks import Mark


def read(folder, text):
    path = folder / "marks.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    listing = read_listing(
        path, FolderSettings(), has_image=not path.read_bytes().startswith(b"image")
    )
    classer = Classer(Vocabulary(), list(listing.values()))
    return {image: list(map(classer.label, own.marks)) for image, own in listing.items()}


@pytest.mark.parametrize(
    "text",
    [
        "x,y,label\n10.5,20,mitosis\n",
        "\ufeffX;Y;Label\r\n10,5;20;mitosis\r\n",
        "Marks of 3 May\n\nlabel\ty\tx\n\nmitosis\t20\t10.5\n\t\t\n",
        'sep=,\n"x", "y", "class",,\n"10,5", 20, mitosis,,\n',
        ",X (px),Y (px),Type,note\r0,1.05e1,20,mitosis,sure\r",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, text):
    assert read(tmp_path, text) == {None: [Mark(10.5, 20, "mitosis")]}


@pytest.mark.parametrize(
    ("row", "x"),
    [
        ("1,234;5,5", 1.234),
        ("1.234;5,5", 1234),
        ("1,234;5.5", 1234),
        ("1.234,25;5,5", 1234.25),
        ("1,234.25;5.5", 1234.25),
        ("1\xa0234,25;5,5", 1234.25),
    ],
)
def test_other_cells_settle_the_decimal_mark(tmp_path, row, x):
    assert read(tmp_path, f"x;y\n{row}\n")[None] == [Mark(x, 5.5, None)]


def test_a_row_without_coordinates_marks_an_image_as_empty(tmp_path):
    assert read(tmp_path, "image,x,y\na,1,2\nb,,\n") == {"a": [Mark(1, 2, None)], "b": []}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("10,20\n", "no header"),
        ("x,y\n10,5,20,5\n", "line 2: has more cells"),
        ("x,y,\n10,5,20\n", "line 2: has more cells"),
        ("x;y\n1.234;20\n", "decimals or thousands"),
        ('x,y\n"1,234",20\n', "decimals or thousands"),
        ("x,y\nnan,2\n", "not a coordinate"),
        ("x,y\n1\n", "not a coordinate"),
        ("x,y,x\n1,2,3\n", "could both be"),
        ("image,x,y\n,1,2\n", "names no image"),
        ("x,y,probability\n1,2,0.9\n", "a model's detections"),
        ("x,y\n1,2\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(MitorayError, match=rf"marks\.csv.*{cause}"):
        read(tmp_path, text)


@given(st.text('xy,;\t\n"01.e- ', max_size=30))
def test_any_text_gives_marks_or_our_error(tmp_path_factory, text):
    try:
        marks = read(tmp_path_factory.getbasetemp(), "x,y\n" + text)
    except MitorayError as error:
        assert "marks.csv" in str(error)
    else:
        assert len(marks[None]) <= text.count("\n") + 1
