import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image as Pillow

import mitoray
from mitoray import MitorayError
from mitoray.inference.pipeline import Pipeline
from tests.helpers import cli, edit_bundle, geojson, rectangle, write_leica, write_slide
from tests.synthetic import draw_field

WINDOW = {"hotspot_mm2": 0.2}


@pytest.fixture(scope="module")
def detected(run, tmp_path_factory):
    """0.26 mm² of a slide whose bounds do not start at its corner."""
    folder = tmp_path_factory.mktemp("detected")
    pixels = np.tile(draw_field(np.random.default_rng(50), 512, 4)[0], (4, 4, 1))
    write_leica(folder / "a.scn", pixels, (3000, 800), (9000, 4000))
    mitoray.detect(run, folder / "a.scn", out=folder / "out", **WINDOW)
    return folder


@pytest.fixture
def out(detected, tmp_path):
    return shutil.copytree(detected, tmp_path / "moved") / "out"


def read_summary(out):
    (row,) = csv.DictReader((out / "summary.csv").read_text().splitlines())
    return row


def test_corrected_marks_give_a_reviewed_result_and_are_never_touched(run, out):
    features = json.loads((out / "a.geojson").read_text())["features"]
    first, second, third, *_, hotspot = features
    second["properties"]["classification"]["name"] = "look-alike"
    third["properties"]["classification"]["name"] = "doubtful"
    marks = json.dumps([own | {"id": "a"} for own in (first, first, second, third, hotspot)])
    (out / "a.geojson").write_text(marks)
    picture, place = (out / "a.overview.jpg").read_bytes(), (out / "a.csv").read_text().split()[1]
    assert (read_summary(out)["mitotic_score"], read_summary(out)["reviewed"]) == ("3", "False")

    assert cli("recount", out).stdout.split()[-1] == "1"
    summary, row = json.loads((out / "a.json").read_text()), read_summary(out)
    assert (summary["reviewed"], summary["hotspot"]["count"]) == (True, 1)
    assert (summary["score_range"], row["score_range"], row["count"]) == ([2, 2], "2", "1")
    assert "1 cells are still classed doubtful" in row["notes"]
    (found,) = np.loadtxt(out / "a.csv", delimiter=",", skiprows=1, ndmin=2)
    assert found[:2] == pytest.approx(np.array(place.split(",")[:2], float), abs=8)
    assert (out / "a.overview.jpg").read_bytes() != picture
    assert len(json.loads((out / "recounted/a.geojson").read_text())["features"]) == 2

    slide = out.parent / "a.scn"
    assert mitoray.detect(run, slide, out=out, **WINDOW).results[slide].reviewed
    assert (out / "a.geojson").read_text() == marks
    (out / "a.geojson").unlink()
    assert not mitoray.detect(run, slide, out=out, **WINDOW).results[slide].reviewed
    assert not (out / "recounted/a.geojson").exists()


def test_marks_may_lie_apart_and_need_no_image(out):
    with pytest.raises(MitorayError, match="holds no corrected marks"):
        mitoray.recount(out)
    (out / "reviewed").mkdir()
    (out / "reviewed/a.geojson").write_text(geojson(("Mitosis", "MultiPoint", [[5, 5], [99, 9]])))
    (out.parent / "a.scn").unlink()
    (result,) = mitoray.recount(out).results.values()
    assert [(cell.x, cell.y) for cell in result.detections] == [(3005, 805), (3099, 809)]
    assert Pillow.open(out / "a.overview.jpg").width == 1600
    assert list(mitoray.recount(out).results.values()) == [result]


def test_a_review_may_be_json_and_none_is_passed_over(out):
    (out / "reviewed").mkdir()
    pair = [rectangle(None, x, 5, x + 20, 25)[2] for x in (5, 305)]
    (out / "reviewed/a.scn.json").write_text(geojson(("Tumor: Mitosis", "MultiPolygon", pair)))
    assert [result.count for result in mitoray.recount(out).results.values()] == [2]
    (out / "reviewed/b.geojson").write_text(geojson())
    with pytest.raises(MitorayError, match=r"b\.geojson: is not the GeoJSON of an image"):
        mitoray.recount(out)


@pytest.mark.parametrize(
    ("mark", "cause"),
    [
        (("apoptosis", "Point", [5, 5]), "the unknown class 'apoptosis'"),
        ((None, "Point", [5, 5]), "has no class"),
        (("mitosis", "Point", [5000, 5]), "lies outside the image"),
        (rectangle("mitosis", 0, 0, 900, 900), "is no single cell"),
    ],
)
def test_a_mark_that_could_mean_anything_is_refused_and_changes_nothing(out, mark, cause):
    before = (out / "a.json").read_bytes()
    (out / "a.geojson").write_text(geojson(mark))
    (failure,) = mitoray.recount(out).failures.values()
    assert cause in failure and (out / "a.json").read_bytes() == before


def test_an_open_range_names_the_cells_that_would_settle_it(run, tmp_path):
    pixels = np.tile(draw_field(np.random.default_rng(50), 512, 4)[0], (4, 4, 1))
    unsure = {"ensemble.slope": 1e-3, "ensemble.intercept": 0, "threshold": 0.5}
    unsure["errors"] = {"false_per_mitosis": 40}
    model = Pipeline(edit_bundle(run, unsure))
    result = model.detect(write_slide(tmp_path / "a.svs", pixels), **WINDOW)
    assert result.score_range[0] < result.score_range[1]
    assert len(result.deciding) == 12 and "mitoray recount" in " ".join(result.notes)
