"""One set of marks reads back the same from every format, and no damage crashes a reader."""

import io
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image as Pillow

from mitoray import MitorayError
from mitoray.data.discovery import read_folders
from tests.io.writers import HEIGHT, MPP, WIDTH, WRITERS

Pillow.new("RGB", (WIDTH, HEIGHT), "pink").save(IMAGE := io.BytesIO(), "PNG")
PLACES = st.tuples(st.integers(1, WIDTH // 30 - 1), st.integers(1, HEIGHT // 30 - 1))
MARKS = st.dictionaries(PLACES, st.sampled_from(["mitosis", "look-alike"]), min_size=1, max_size=5)


def read_back(files):
    with tempfile.TemporaryDirectory() as folder:
        for name, content in ({"a.png": IMAGE.getvalue()} | files).items():
            Path(folder, name).write_bytes(
                content.encode() if isinstance(content, str) else content
            )
        (sample,) = read_folders(folder, MPP, decode=False).samples
    return sorted(
        (c.positive, round(c.x_um / MPP, 2), round(c.y_um / MPP, 2)) for c in sample.cells
    )


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=12)
@given(MARKS)
def test_marks_read_back_the_same(name, grid):
    marks = [(label, 30 * x, 30 * y) for (x, y), label in grid.items()]
    assert read_back(WRITERS[name](marks)) == sorted((c == "mitosis", x, y) for c, x, y in marks)


SCRAPS = [b"", b"-", b"null", b"NaN", b"1e999", b"[]", b'"', b",", b"\n", b"\0", b"<a>", b"9" * 400]


@pytest.mark.parametrize("name", WRITERS)
def test_a_mangled_file_gives_marks_inside_the_image_or_a_message(name):
    files = WRITERS[name]([("mitosis", 300, 200), ("look-alike", 700, 500)])
    file, whole = next(iter(files.items()))
    whole = whole.encode() if isinstance(whole, str) else whole
    rng = np.random.default_rng(0)
    for _ in range(40):
        content = whole
        for at in rng.integers(len(whole), size=rng.integers(1, 3)):
            scrap = SCRAPS[rng.integers(len(SCRAPS))] if rng.random() < 0.7 else rng.bytes(1)
            content = content[:at] + scrap + content[at + rng.integers(4) :]
        with suppress(MitorayError):
            marks = read_back(files | {file: content})
            assert all(0 <= x <= WIDTH and 0 <= y <= HEIGHT for _, x, y in marks)
